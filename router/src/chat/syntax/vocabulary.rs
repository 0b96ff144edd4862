//! Cuts text into the pieces of a pattern.

use strum::VariantArray;

use super::pattern::{Atom, Hole, Pattern, Piece, is_word_character};
use crate::text::Tokenizer;

const MAX_TAG_BYTES: usize = 64;

/// Reads patterns in terms of one tokenizer's added tokens.
#[derive(Clone, Copy)]
pub struct Vocabulary<'a>(pub &'a Tokenizer);

impl Vocabulary<'_> {
    /// The id of a piece that is a single added token.
    pub fn id(self, piece: &Piece) -> Option<u32> {
        match &piece.atom {
            Atom::Token(id, _) => Some(*id),
            Atom::Tag(text) => self.0.control_tokens.id(text),
            Atom::Text(_) | Atom::Hole(_) => None,
        }
    }

    /// Placeholders become holes, and whitespace at the end is dropped.
    pub fn parse(self, mut text: &str) -> Pattern {
        let mut pieces = Vec::new();
        loop {
            let rest = text.trim_ascii_start();
            let space = text[..text.len() - rest.len()].to_owned();
            let Some(atom) = self.atom_at(rest) else {
                return Pattern(pieces);
            };
            let piece = Piece { space, atom };
            text = &rest[piece.text().len()..];
            pieces.push(piece);
        }
    }

    fn atom_at(self, text: &str) -> Option<Atom> {
        let first = text.chars().next()?;
        if let Some(atom) = self.indivisible_at(text) {
            return Some(atom);
        }
        // A tag or a word ends before any hole or special token inside it.
        let is_cut = |&at: &usize| {
            matches!(
                self.indivisible_at(&text[at..]),
                Some(Atom::Hole(_) | Atom::Token(..))
            )
        };
        let cut = |length: usize| text[..length].char_indices().map(|(at, _)| at).find(is_cut);
        if let Some(length) = tag_length(text).filter(|&length| cut(length).is_none()) {
            return Some(Atom::Tag(text[..length].to_owned()));
        }
        let word = text.len() - text.trim_start_matches(is_word_character).len();
        let length = cut(word).unwrap_or(word).max(first.len_utf8());
        Some(Atom::Text(text[..length].to_owned()))
    }

    fn indivisible_at(self, text: &str) -> Option<Atom> {
        let is_next = |hole: &&Hole| text.starts_with(hole.placeholder());
        if let Some(&hole) = Hole::VARIANTS.iter().find(is_next) {
            return Some(Atom::Hole(hole));
        }
        let token = self.0.control_tokens.at_start(text)?.to_owned();
        match self.0.special_id(&token) {
            Some(id) => Some(Atom::Token(id, token)),
            // Some vocabularies add plain words and punctuation.
            None if token.len() <= 2 || token.starts_with(is_word_character) => None,
            None => Some(Atom::Tag(token)),
        }
    }
}

/// The length of a tag at the start of `text`: anything in `<>`, or capitals in `[]`.
fn tag_length(text: &str) -> Option<usize> {
    let (inside, end) = match text.split_at_checked(1)? {
        ("<", rest) => (rest.find(['<', '>', '\n'])?, '>'),
        ("[", rest) => (
            rest.find(|c| !matches!(c, 'A'..='Z' | '_' | '/' | ' '))?,
            ']',
        ),
        _ => return None,
    };
    let is_tag = (1..MAX_TAG_BYTES).contains(&inside) && text[1 + inside..].starts_with(end);
    is_tag.then_some(inside + 2)
}
