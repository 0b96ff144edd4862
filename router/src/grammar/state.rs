//! Follows a grammar's options side by side. A token is allowed if any of them allows it.

use std::slice;
use std::sync::Arc;

use super::parser::{CompiledParser, ParserState};

/// A grammar that is ready for any number of generations.
#[derive(Clone)]
pub struct CompiledGrammar {
    options: Arc<[CompiledParser]>,
}

impl CompiledGrammar {
    pub(super) fn new(options: Arc<[CompiledParser]>) -> Result<Self, String> {
        match options.is_empty() {
            true => Err("it has no options".to_owned()),
            false => Ok(Self { options }),
        }
    }

    /// An estimate of the bytes that it keeps allocated.
    pub(super) fn memory(&self) -> usize {
        self.options.iter().map(CompiledParser::memory).sum()
    }

    /// This is cheap: the state copies a parser only when it computes its first mask.
    pub fn start(&self) -> GrammarState {
        let start = |option: &CompiledParser| (option.start(), Arc::clone(&option.first_mask));
        GrammarState {
            options: self.options.iter().map(start).collect(),
        }
    }
}

/// How far one generation has come in its grammar.
pub struct GrammarState {
    /// The options that fit the output so far, each with its mask for the next token.
    options: Vec<(ParserState, Arc<[u8]>)>,
}

impl GrammarState {
    /// Consumes `new_tokens` and returns the next token's bitmask. The mask allows every EOS id at
    /// a full match, and only those once no more text can follow.
    pub fn allowed_after(&mut self, mut new_tokens: &[u32]) -> Result<Vec<u8>, String> {
        // While several options remain, each token needs their masks, to tell which drop out.
        while let ([_, _, ..], [id, rest @ ..]) = (&self.options[..], new_tokens) {
            self.options.retain(|(_, mask)| allows(mask, *id));
            for (parser, mask) in &mut self.options {
                *mask = parser.allowed_after(slice::from_ref(id))?.into();
            }
            new_tokens = rest;
        }
        if let ([(parser, mask)], [_, ..]) = (&mut self.options[..], new_tokens) {
            *mask = parser.allowed_after(new_tokens)?.into();
        }
        let mut masks = self.options.iter().map(|(_, mask)| mask);
        let first = masks.next();
        let mut union =
            (first.ok_or("the grammar cannot be followed: a token is outside its mask")?).to_vec();
        for mask in masks {
            (union.iter_mut().zip(mask.iter())).for_each(|(union, byte)| *union |= byte);
        }
        Ok(union)
    }
}

fn allows(mask: &[u8], id: u32) -> bool {
    (mask.get(id as usize / 8)).is_some_and(|byte| byte >> (id % 8) & 1 == 1)
}
