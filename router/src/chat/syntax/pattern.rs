//! Fixed text with holes in it, such as `<tool_call>{"name": "NAME", "arguments":`.
//!
//! A pattern is a list of whole words, tags and tokens, so that comparing two of them never cuts a
//! tag in half. Whitespace is kept beside them: models vary in it, so it is never compared.

use std::fmt::{self, Display};
use std::ops::Deref;

use strum::VariantArray;

/// A unit of a model's output. A special token is not its text, so quoting one has no effect.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Symbol {
    Char(char),
    Token(u32),
}

impl Symbol {
    pub fn as_char(&self) -> Option<char> {
        match *self {
            Self::Char(character) => Some(character),
            Self::Token(_) => None,
        }
    }

    pub fn is_space(&self) -> bool {
        matches!(self, Self::Char(' ' | '\t' | '\r' | '\n'))
    }
}

/// The characters among `symbols`. Special tokens are left out, as in every reply.
pub fn text_of(symbols: &[Symbol]) -> String {
    symbols.iter().filter_map(Symbol::as_char).collect()
}

/// What [`Hole::Id`] and [`Hole::Word`] are made of, as a regular expression and as a test.
pub const WORD: &str = "[A-Za-z0-9_]{1,64}";

pub fn is_word_character(character: char) -> bool {
    character.is_ascii_alphanumeric() || character == '_'
}

/// The same for a key that a tool's schema does not list.
pub const KEY: &str = r"[^\x00-\x20\x22'(),:<=>\[\]{}]+";

pub fn is_key_character(character: char) -> bool {
    character > ' ' && !"\"'(),:<=>[]{}".contains(character)
}

/// What varies in a turn. Only the first four remain in a finished [`Syntax`](super::Syntax).
#[derive(Clone, Copy, Debug, PartialEq, VariantArray)]
pub enum Hole {
    Name,
    Key,
    Id,
    /// A call's index, or a value's type.
    Word,
    Thought,
    Text,
    Value,
    Arguments,
}

impl Hole {
    /// The text that stands for this hole in a made-up message.
    pub const fn placeholder(self) -> &'static str {
        match self {
            Self::Name => "zqname",
            Self::Key => "zqkey",
            // Mistral's templates insist on nine characters.
            Self::Id => "zqcallid0",
            Self::Word => "zqword",
            Self::Thought => "zqthought",
            Self::Text => "zqtext",
            // Digits can be a string's text or a number.
            Self::Value => "31415926",
            Self::Arguments => "zqarguments",
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Atom {
    /// A word, or one other character.
    Text(String),
    /// `<think>`, `[ARGS]`, or an added token that is not special.
    Tag(String),
    Token(u32, String),
    Hole(Hole),
}

#[derive(Clone, Debug)]
pub struct Piece {
    /// The whitespace that the template writes before the atom.
    pub space: String,
    pub atom: Atom,
}

impl PartialEq for Piece {
    fn eq(&self, other: &Self) -> bool {
        self.atom == other.atom
    }
}

impl Piece {
    pub fn is_marker(&self) -> bool {
        matches!(self.atom, Atom::Tag(_) | Atom::Token(..))
    }

    pub fn is(&self, hole: Hole) -> bool {
        self.atom == Atom::Hole(hole)
    }

    pub fn text(&self) -> &str {
        match &self.atom {
            Atom::Text(text) | Atom::Tag(text) | Atom::Token(_, text) => text,
            Atom::Hole(hole) => hole.placeholder(),
        }
    }

    pub fn symbols(&self) -> impl Iterator<Item = Symbol> {
        let (token, text) = match self.atom {
            Atom::Token(id, _) => (Some(Symbol::Token(id)), ""),
            _ => (None, self.text()),
        };
        token.into_iter().chain(text.chars().map(Symbol::Char))
    }
}

#[derive(Clone, Default, PartialEq)]
pub struct Pattern(pub Vec<Piece>);

impl Deref for Pattern {
    type Target = [Piece];

    fn deref(&self) -> &[Piece] {
        &self.0
    }
}

impl From<&[Piece]> for Pattern {
    fn from(pieces: &[Piece]) -> Self {
        Self(pieces.to_vec())
    }
}

impl Display for Pattern {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        (self.iter()).try_for_each(|piece| write!(formatter, "{}{}", piece.space, piece.text()))
    }
}

impl fmt::Debug for Pattern {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{:?}", self.to_string())
    }
}

impl Pattern {
    /// The most whitespace that a model may write before the piece at `index`.
    pub fn gap(&self, index: usize) -> usize {
        let is_beside_marker = self[index.saturating_sub(1)..=index]
            .iter()
            .any(Piece::is_marker);
        self[index].space.len() + usize::from(is_beside_marker)
    }

    /// How a name is written in the hole at `index`. Inside quotes it has JSON's escapes.
    pub fn spell(&self, index: usize, name: &str) -> String {
        if index > 0 && self[index - 1].text() == "\"" {
            let quoted = serde_json::Value::from(name).to_string();
            return quoted[1..quoted.len() - 1].to_owned();
        }
        name.to_owned()
    }

    /// Whether the pattern starts in a way that ordinary text does not.
    pub fn starts_with_marker(&self) -> bool {
        match &self[..] {
            [first, ..] if first.is_marker() => true,
            [first, second, ..] => first.text() == "<" && !matches!(second.atom, Atom::Hole(_)),
            _ => false,
        }
    }

    pub fn starts_with_token(&self) -> bool {
        (self.first()).is_some_and(|first| matches!(first.atom, Atom::Token(..)))
    }

    pub fn then(&self, next: &[Piece]) -> Self {
        Self([self, next].concat())
    }

    /// The pattern after `prefix`, or all of it if it does not start so.
    pub fn after(&self, prefix: &[Piece]) -> Self {
        self.strip_prefix(prefix).unwrap_or(self).into()
    }

    /// The pieces on either side of the first such hole.
    pub fn split_once(&self, hole: Hole) -> Option<(Self, Self)> {
        let at = self.iter().position(|piece| piece.is(hole))?;
        Some((self[..at].into(), self[at + 1..].into()))
    }

    pub fn common_prefix(&self, other: &[Piece]) -> Self {
        let same = self.iter().zip(other).take_while(|(a, b)| a == b);
        self[..same.count()].into()
    }

    pub fn common_suffix(&self, other: &[Piece]) -> Self {
        let pairs = self.iter().rev().zip(other.iter().rev());
        self[self.len() - pairs.take_while(|(a, b)| a == b).count()..].into()
    }
}
