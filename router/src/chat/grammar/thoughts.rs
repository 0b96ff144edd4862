//! The grammar of a thought, which allows any text and any special token but EOS.

use super::Turn;
use super::patterns::{ANY_TEXT, Phrase, SOME_TEXT};
use crate::chat::syntax::{Atom, Marks};

impl Turn<'_> {
    /// A rule for what follows a thought's opening mark, up to the end of its closing mark.
    pub(super) fn rest_of_thought(&mut self, marks: &Marks) -> String {
        let (text, close) = Phrase::new(&marks.close).after_text(ANY_TEXT, None, &mut self.lark);
        let close = close.expression(&mut self.lark);
        let body = format!("{} {text} {close}", self.up_to_last_token(marks));
        self.lark.rule(body)
    }

    /// The same for a thought in which the model ends its turn.
    pub(super) fn unfinished_thought(&mut self, marks: &Marks) -> String {
        let body = format!("{} {SOME_TEXT}?", self.up_to_last_token(marks));
        self.lark.rule(body)
    }

    /// An expression for a thought up to its last special token, such as the marker of a call that
    /// the model is only thinking about. A lexeme cannot have a special token in it.
    fn up_to_last_token(&self, marks: &Marks) -> String {
        let closing = marks.close.iter().find_map(|piece| match piece.atom {
            Atom::Token(id, _) => Some(id),
            _ => None,
        });
        let mut ids = self.tokenizer.special_ids();
        ids.retain(|id| Some(*id) != closing && !self.tokenizer.eos_ids.contains(id));
        let range = |run: &[u32]| format!("{}-{}", run[0], run[run.len() - 1]);
        let ranges = Vec::from_iter(ids.chunk_by(|a, b| a + 1 == *b).map(range));
        match ranges.is_empty() {
            true => String::new(),
            false => format!("({SOME_TEXT}? <[{}]>)*", ranges.join(",")),
        }
    }
}
