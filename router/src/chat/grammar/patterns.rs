//! Writes patterns in Lark.
//!
//! llguidance's lexer is greedy and never backtracks. So all the text between two special tokens is
//! one lexeme, and whitespace belongs to the lexeme after it.

use crate::chat::syntax::{Atom, Hole, Pattern, WORD};
use crate::grammar::{LarkBuilder, literal};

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

/// A terminal's expression for `text` that does not start with the terminal `excluded`.
pub fn excluding(text: &str, excluded: Option<&str>) -> String {
    match excluded {
        Some(excluded) => format!("{text} & ~({excluded} {ANY_TEXT})"),
        None => text.to_owned(),
    }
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
    pattern: &'a Pattern,
    name: Name<'a>,
    from: usize,
    /// The most whitespace before the phrase, in place of what the pattern allows.
    before: Option<usize>,
    /// This ends the phrase's last lexeme.
    after: Padding<'a>,
    /// Whether the only whitespace between the pieces is the template's own, or none.
    is_exact: bool,
}

/// Whitespace that a model may write.
#[derive(Clone, Copy)]
pub enum Padding<'a> {
    UpTo(usize),
    Exactly(&'a str),
}

impl Padding<'_> {
    fn expression(self) -> Option<String> {
        match self {
            Self::UpTo(0) | Self::Exactly("") => None,
            Self::UpTo(max) => Some(spaces(0, max)),
            Self::Exactly(text) => Some(format!("{}?", literal(text))),
        }
    }
}

impl<'a> Phrase<'a> {
    pub fn new(pattern: &'a Pattern) -> Self {
        Self {
            pattern,
            name: Name::None,
            from: 0,
            before: None,
            after: Padding::UpTo(0),
            is_exact: false,
        }
    }

    pub fn named(self, name: Name<'a>) -> Self {
        Self { name, ..self }
    }

    pub fn after_space(self, max: usize) -> Self {
        let before = Some(max);
        Self { before, ..self }
    }

    pub fn exact(self) -> Self {
        Self {
            is_exact: true,
            ..self
        }
    }

    pub fn padded(self, after: Padding<'a>) -> Self {
        Self { after, ..self }
    }

    /// The runs of the pieces up to `end`.
    fn runs(self, end: usize) -> Vec<Run> {
        let mut runs = Vec::new();
        let add = |runs: &mut Vec<Run>, part: String, is_visible: bool| match runs.last_mut() {
            Some(Run::Text(parts, has_visible)) => {
                parts.push(part);
                *has_visible |= is_visible;
            }
            _ => runs.push(Run::Text(vec![part], is_visible)),
        };
        for at in self.from..end {
            let gap = match self.before.filter(|_| at == self.from) {
                Some(max) => Padding::UpTo(max),
                None if self.is_exact => Padding::Exactly(&self.pattern[at].space),
                None => Padding::UpTo(self.pattern.gap(at)),
            };
            gap.expression()
                .into_iter()
                .for_each(|gap| add(&mut runs, gap, false));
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
        (self.after.expression().into_iter()).for_each(|gap| add(&mut runs, gap, false));
        runs
    }

    /// An expression for use in a rule.
    pub fn expression(self, lark: &mut LarkBuilder) -> String {
        // Each mention of a terminal or a token is a symbol of the grammar, but equal rules are one.
        let write = |run| {
            let body = match run {
                Run::Token(id) => format!("<[{id}]>"),
                Run::Text(parts, true) => lark.terminal(parts.join(" ")),
                // A lexeme cannot be empty.
                Run::Text(parts, false) => {
                    lark.terminal(format!("{} & {SOME_TEXT}", parts.join(" "))) + "?"
                }
            };
            lark.rule(body)
        };
        let runs = self.runs(self.pattern.len());
        match runs.is_empty() {
            true => literal(""),
            false => Vec::from_iter(runs.into_iter().map(write)).join(" "),
        }
    }

    /// An expression for use in a terminal, unless the phrase has a special token.
    pub fn as_text(self) -> Option<String> {
        match &self.runs(self.pattern.len())[..] {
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
        match &Self::new(self.pattern).after_space(0).runs(count)[..] {
            [Run::Text(parts, _)] => (parts.join(" "), count),
            _ => (literal(""), 0),
        }
    }

    /// Returns an expression for `text` up to the end of the phrase's trigger, and the rest of the
    /// phrase. `text` is a terminal's expression. For `<call>{"name"`, that is a lexeme which ends
    /// at the first `<call>`, and the rest is `{"name"`.
    pub fn after_text(
        self,
        text: &str,
        excluded: Option<&str>,
        lark: &mut LarkBuilder,
    ) -> (String, Self) {
        let (trigger, from) = self.trigger();
        let lexeme = lark.terminal(excluding(
            &format!("({text} {trigger}) & {SOME_TEXT}"),
            excluded,
        ));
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
                before: None,
                ..self
            },
        )
    }
}
