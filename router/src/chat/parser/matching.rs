//! Matches patterns against output that may not be complete yet.

use std::convert::identity;

use super::Signature;
use crate::chat::syntax::{Atom, Hole, Pattern, Symbol, is_key_character, is_word_character};

#[derive(Clone, Debug)]
pub enum Match {
    No,
    /// More output could still match, or match more.
    Undecided,
    Yes(Found),
}

#[derive(Clone, Debug, Default)]
pub struct Found {
    /// Which of the patterns matched.
    pub index: usize,
    pub length: usize,
    /// The tool's name or the argument's key.
    pub name: Option<String>,
}

#[derive(Clone, Copy)]
pub struct Matcher<'a> {
    pub tools: &'a [Signature],
    /// The tool whose keys a key may be, besides any plain word.
    pub tool: Option<&'a Signature>,
    /// Whether the output has ended, so that nothing stays undecided.
    pub is_last: bool,
}

impl Match {
    /// The longer match wins, and of two equal ones the first.
    fn or(self, other: Self) -> Self {
        match (self, other) {
            (Self::Undecided, _) | (_, Self::Undecided) => Self::Undecided,
            (Self::Yes(first), Self::Yes(second)) if second.length > first.length => {
                Self::Yes(second)
            }
            (Self::No, other) => other,
            (first, _) => first,
        }
    }
}

impl Matcher<'_> {
    /// Matches any of `patterns` at the start of `input`, after any whitespace.
    pub fn at_start<'p>(
        self,
        patterns: impl IntoIterator<Item = &'p Pattern>,
        input: &[Symbol],
    ) -> Match {
        self.any_at(patterns, input, count_spaces(input))
    }

    /// Finds the first place where any of `patterns` matches or still could. Empty ones never do.
    pub fn search(self, patterns: &[&Pattern], input: &[Symbol]) -> (usize, Match) {
        for start in 0..input.len() {
            match self.any_at(patterns.iter().copied(), &input[start..], 0) {
                Match::No => {}
                found => return (start, found),
            }
        }
        (input.len(), Match::No)
    }

    fn any_at<'p>(
        self,
        patterns: impl IntoIterator<Item = &'p Pattern>,
        input: &[Symbol],
        length: usize,
    ) -> Match {
        let one = |(index, pattern): (usize, &Pattern)| {
            let name = None;
            self.resume(
                pattern,
                0,
                input,
                Found {
                    index,
                    length,
                    name,
                },
            )
        };
        let patterns = patterns.into_iter().enumerate();
        (patterns.filter(|(_, pattern)| !pattern.is_empty()))
            .map(one)
            .fold(Match::No, Match::or)
    }

    /// Matches the pieces from `from` on, after the `found.length` symbols that have matched.
    fn resume(self, pattern: &Pattern, from: usize, input: &[Symbol], mut found: Found) -> Match {
        for (at, piece) in pattern.iter().enumerate().skip(from) {
            if at > 0 {
                found.length += count_spaces(&input[found.length..]).min(pattern.gap(at));
            }
            let rest = &input[found.length..];
            found.length += match &piece.atom {
                Atom::Hole(Hole::Name | Hole::Key) => {
                    return self.resume_at_name(pattern, at, input, found);
                }
                Atom::Hole(_) => match self.run(is_word_character, rest) {
                    Ok(word) => word.len(),
                    Err(outcome) => return outcome,
                },
                _ => match self.prefix(piece.symbols(), rest) {
                    Ok(length) => length,
                    Err(outcome) => return outcome,
                },
            };
        }
        Match::Yes(found)
    }

    /// Tries each name or key that the hole at `at` may have.
    fn resume_at_name(self, pattern: &Pattern, at: usize, input: &[Symbol], found: Found) -> Match {
        let rest = &input[found.length..];
        let with_name = |name: &str| match self
            .prefix(pattern.spell(at, name).chars().map(Symbol::Char), rest)
        {
            Ok(length) => {
                let (length, name) = (found.length + length, Some(name.to_owned()));
                self.resume(
                    pattern,
                    at + 1,
                    input,
                    Found {
                        length,
                        name,
                        ..found
                    },
                )
            }
            Err(outcome) => outcome,
        };
        if pattern[at].is(Hole::Key) {
            let other = self
                .run(is_key_character, rest)
                .map_or_else(identity, |key| with_name(&key));
            let listed = self.tool.into_iter().flat_map(Signature::keys);
            listed.map(with_name).fold(other, Match::or)
        } else if let Some(name) = &found.name {
            with_name(name)
        } else {
            let names = self.tools.iter().map(|tool| with_name(&tool.name));
            names.fold(Match::No, Match::or)
        }
    }

    fn ran_out(self) -> Match {
        if self.is_last {
            Match::No
        } else {
            Match::Undecided
        }
    }

    /// Returns the length of `expected`, if `input` starts with it.
    fn prefix(
        self,
        expected: impl Iterator<Item = Symbol>,
        input: &[Symbol],
    ) -> Result<usize, Match> {
        let mut length = 0;
        for symbol in expected {
            match input.get(length) {
                Some(&given) if given == symbol => length += 1,
                Some(_) => return Err(Match::No),
                None => return Err(self.ran_out()),
            }
        }
        Ok(length)
    }

    /// Returns the whole run of such characters that `input` starts with.
    fn run(self, is_wanted: fn(char) -> bool, input: &[Symbol]) -> Result<String, Match> {
        let characters = input.iter().map_while(Symbol::as_char);
        let run: String = characters.take_while(|&each| is_wanted(each)).collect();
        match run.chars().count() {
            count if count == input.len() => Err(self.ran_out()),
            0 => Err(Match::No),
            _ => Ok(run),
        }
    }
}

pub fn count_spaces(input: &[Symbol]) -> usize {
    input.iter().take_while(|symbol| symbol.is_space()).count()
}
