//! Writes patterns in Lark.
//!
//! llguidance's lexer is greedy and never backtracks. So all the text between two special tokens is
//! one lexeme, and whitespace belongs to the lexeme after it.

use serde_json::Value;

use crate::chat::syntax::{Atom, Hole, Pattern, WORD};
use crate::grammar::LarkBuilder;

pub const ANY_TEXT: &str = "/(?s:.*)/";
pub const SOME_TEXT: &str = "/(?s:.+)/";

/// What a pattern's name or key is.
#[derive(Clone, Copy)]
pub enum Name<'a> {
    None,
    Literal(&'a str),
    /// A terminal's expression.
    Matching(&'a str),
}

/// The part of a pattern between two special tokens, or one such token.
enum Run {
    /// The expressions of one lexeme, and whether any of them is more than whitespace.
    Text(Vec<String>, bool),
    Token(u32),
}

pub fn literal(text: &str) -> String {
    Value::from(text).to_string()
}

/// From `min` to `max` characters of whitespace. `usize::MAX` stands for no limit.
pub fn spaces(min: usize, max: usize) -> String {
    let max = if max == usize::MAX {
        String::new()
    } else {
        max.to_string()
    };
    format!(r"/[ \t\r\n]{{{min},{max}}}/")
}

/// A pattern, or its pieces from `from` on, with its name filled in.
#[derive(Clone, Copy)]
pub struct Phrase<'a> {
    pub pattern: &'a Pattern,
    pub name: Name<'a>,
    pub from: usize,
    /// The most whitespace before the phrase, if that is more than the pattern allows.
    pub before: usize,
    pub after: usize,
}

impl<'a> Phrase<'a> {
    pub fn new(pattern: &'a Pattern) -> Self {
        Self {
            pattern,
            name: Name::None,
            from: 0,
            before: 0,
            after: 0,
        }
    }

    pub fn named(self, name: Name<'a>) -> Self {
        Self { name, ..self }
    }

    pub fn spaced(self, before: usize, after: usize) -> Self {
        Self {
            before,
            after,
            ..self
        }
    }

    /// The runs of the pieces up to `end`. The space before the first one is left out if `is_bare`.
    fn runs(self, end: usize, is_bare: bool) -> Vec<Run> {
        let mut runs = Vec::new();
        let add = |runs: &mut Vec<Run>, part: String, is_visible: bool| match runs.last_mut() {
            Some(Run::Text(parts, has_visible)) => {
                parts.push(part);
                *has_visible |= is_visible;
            }
            _ => runs.push(Run::Text(vec![part], is_visible)),
        };
        for at in self.from..end {
            let gap = match at == self.from {
                true if is_bare => 0,
                true => self.pattern.gap(at).max(self.before),
                false => self.pattern.gap(at),
            };
            if gap > 0 {
                add(&mut runs, spaces(0, gap), false);
            }
            let part = match (&self.pattern[at].atom, self.name) {
                (&Atom::Token(id, _), _) => {
                    runs.push(Run::Token(id));
                    continue;
                }
                (Atom::Text(text) | Atom::Tag(text), _) => literal(text),
                (Atom::Hole(Hole::Name | Hole::Key), Name::Literal(name)) => {
                    literal(&self.pattern.spell(at, name))
                }
                (Atom::Hole(Hole::Key), Name::Matching(terminal)) => terminal.to_owned(),
                (Atom::Hole(_), _) => format!("/{WORD}/"),
            };
            add(&mut runs, part, true);
        }
        if self.after > 0 && end == self.pattern.len() {
            add(&mut runs, spaces(0, self.after), false);
        }
        runs
    }

    /// An expression for use in a rule.
    pub fn expression(self, lark: &mut LarkBuilder) -> String {
        let write = |run| match run {
            Run::Token(id) => format!("<[{id}]>"),
            Run::Text(parts, true) => lark.terminal(parts.join(" ")),
            // A lexeme cannot be empty.
            Run::Text(parts, false) => {
                format!(
                    "{}?",
                    lark.terminal(format!("{} & {SOME_TEXT}", parts.join(" ")))
                )
            }
        };
        let runs = self.runs(self.pattern.len(), false);
        match runs.is_empty() {
            true => literal(""),
            false => Vec::from_iter(runs.into_iter().map(write)).join(" "),
        }
    }

    /// An expression for use in a terminal, unless the phrase has a special token.
    pub fn as_text(self) -> Option<String> {
        match &self.runs(self.pattern.len(), false)[..] {
            [Run::Text(parts, true)] => Some(parts.join(" ")),
            _ => None,
        }
    }

    /// The text by which the phrase is recognized inside other text: up to its first tag, or else up
    /// to its first hole or special token. Also returns how many pieces that is.
    pub fn trigger(self) -> (String, usize) {
        let is_text = |at: &usize| matches!(self.pattern[*at].atom, Atom::Text(_));
        let words = (0..self.pattern.len()).take_while(is_text).count();
        let is_tag = (self.pattern.get(words)).is_some_and(|of| matches!(of.atom, Atom::Tag(_)));
        let count = words + usize::from(is_tag);
        match &self.runs(count, true)[..] {
            [Run::Text(parts, _)] => (parts.join(" "), count),
            _ => (literal(""), 0),
        }
    }

    /// An expression for `text` and then the phrase's trigger, and the phrase's remainder. `text` is
    /// a terminal's expression, and `limit` a condition on the whole lexeme, such as `& ~A`.
    pub fn after_text(self, text: &str, limit: &str, lark: &mut LarkBuilder) -> (String, Self) {
        let (trigger, from) = self.trigger();
        let lexeme = lark.terminal(format!("({text} {trigger}) & {SOME_TEXT} {limit}"));
        let ends_in_tag = from > 0 && self.pattern[from - 1].is_marker();
        let (expression, from) = match self.pattern.get(from).map(|piece| &piece.atom) {
            // A special token ends any lexeme, so the text before it commits the model to nothing.
            Some(Atom::Token(id, _)) if from == 0 => (format!("{lexeme}? <[{id}]>"), 1),
            Some(Atom::Token(id, _)) if !ends_in_tag => (format!("{lexeme} <[{id}]>"), from + 1),
            _ => (lark.lazy_rule(lexeme), from),
        };
        (
            expression,
            Self {
                from,
                before: 0,
                ..self
            },
        )
    }
}
