//! Tokenizes a prompt, with work and memory bounded by the token limit and not the text's length.
//!
//! These methods are CPU-bound, so they belong on a worker thread.

use std::collections::VecDeque;

use super::escaping::Input;
use super::tokenizer::{TokenSpan, Tokenizer};
use super::windows::{WINDOW_BYTES, Windows};

/// What to do with a text that has too many tokens, counting an added BOS.
#[derive(Clone, Copy)]
pub enum Overflow {
    /// Drops tokens from the front until this many are left. An added BOS stays.
    KeepLast(usize),
    /// Stops soon after this many.
    StopAfter(usize),
}

pub struct Encoded {
    pub ids: Vec<u32>,
    /// Tokenizing stopped before the end of the text, so `ids` are only its first tokens.
    pub is_partial: bool,
}

impl Tokenizer {
    pub fn encode_prompt(&self, input: &Input, overflow: Overflow) -> tokenizers::Result<Encoded> {
        let (before, after) = self.added_ids(input);
        let num_added = before.len() + after.len();
        let mut ids = VecDeque::new();
        let mut windows = Windows::default();
        let is_partial = loop {
            // Most prompts are one window, and need no offsets.
            let is_short = input.text.len() <= WINDOW_BYTES && input.escaped.is_empty();
            if is_short {
                ids.extend(self.encode_bare(&input.text)?);
            } else {
                ids.extend(windows.next(input, self)?.iter().map(|span| span.id));
            }
            if let Overflow::KeepLast(count) = overflow {
                let excess = ids.len().saturating_sub(count.saturating_sub(num_added));
                ids.drain(..excess);
            }
            if is_short || windows.is_done() {
                break false;
            }
            if matches!(overflow, Overflow::StopAfter(count) if ids.len() + num_added > count) {
                break true;
            }
        };
        let ids = before.iter().chain(&ids).chain(after).copied().collect();
        Ok(Encoded { ids, is_partial })
    }

    /// The tokens of the next window, with any BOS before the first and EOS after the last. These
    /// two cover no text.
    pub fn next_spans(
        &self,
        input: &Input,
        windows: &mut Windows,
    ) -> tokenizers::Result<Vec<TokenSpan>> {
        let (before, after) = self.added_ids(input);
        let added = |&id| TokenSpan {
            id,
            start: 0,
            stop: 0,
        };
        let mut spans = Vec::new();
        if !windows.has_started() {
            spans.extend(before.iter().map(added));
        }
        spans.extend(windows.next(input, self)?);
        if windows.is_done() {
            spans.extend(after.iter().map(added));
        }
        Ok(spans)
    }

    /// All the tokens of a text, with their offsets.
    pub fn spans(&self, input: &Input) -> tokenizers::Result<Vec<TokenSpan>> {
        let (mut spans, mut windows) = (Vec::new(), Windows::default());
        while !windows.is_done() {
            spans.extend(self.next_spans(input, &mut windows)?);
        }
        Ok(spans)
    }
}
