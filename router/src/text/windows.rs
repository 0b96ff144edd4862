//! Tokenizes a long text a window at a time. The library takes 300 bytes of memory for each byte
//! of text, and cannot stop early.
//!
//! Tokens near a window's edges may be wrong, so windows overlap. One hands over to the next only
//! where both have found the same run of tokens, well away from the first one's end.

use std::ops::Range;

use super::escaping::Input;
use super::tokenizer::{TokenSpan, Tokenizer};

pub const WINDOW_BYTES: usize = 16 << 10;
/// Tokens this close to a window's end are left to the next window.
const MARGIN_BYTES: usize = 1 << 10;
/// The next window starts this many tokens before the handover, and must agree on the last ones.
const OVERLAP_TOKENS: usize = 64;
const AGREEING_TOKENS: usize = 16;
/// How many later starts the next window may try, if it disagrees at the first.
const MAX_SHIFT_BYTES: usize = 64;
/// A window that cannot hand over is doubled, up to this size.
const MAX_WINDOW_BYTES: usize = 512 << 10;

/// How far a text has been tokenized.
#[derive(Default)]
pub struct Windows {
    /// The current window. It is empty before the first call.
    bytes: Range<usize>,
    spans: Vec<TokenSpan>,
    /// How many of `spans` have been returned to the caller.
    num_returned: usize,
    is_done: bool,
}

impl Windows {
    pub fn is_done(&self) -> bool {
        self.is_done
    }

    pub fn has_started(&self) -> bool {
        !self.bytes.is_empty()
    }

    /// The next tokens of `input`, which may be none. BOS and EOS are not added.
    pub fn next(
        &mut self,
        input: &Input,
        tokenizer: &Tokenizer,
    ) -> tokenizers::Result<&[TokenSpan]> {
        if !self.hand_over(input, tokenizer)? {
            // This is the first window, or the text has no place nearby where windows agree.
            let length = (2 * self.bytes.len()).max(WINDOW_BYTES);
            if self.bytes.len() >= MAX_WINDOW_BYTES {
                let cause =
                    format!("it has over {MAX_WINDOW_BYTES} bytes in one word; break it up");
                return Err(cause.into());
            }
            self.bytes = window(&input.text, self.bytes.start, length);
            self.spans = tokenizer.spans_in(input, self.bytes.clone())?;
        }
        self.is_done = self.bytes.end == input.text.len();
        let first = self.num_returned.min(self.spans.len());
        self.num_returned = self.num_final(&input.text).max(first);
        Ok(&self.spans[first..self.num_returned])
    }

    /// Moves on to a window that overlaps this one, if the two agree.
    fn hand_over(&mut self, input: &Input, tokenizer: &Tokenizer) -> tokenizers::Result<bool> {
        if self.num_returned < 2 * OVERLAP_TOKENS {
            return Ok(false);
        }
        let last_returned = &self.spans[self.num_returned - AGREEING_TOKENS..self.num_returned];
        let agreeing = |start: usize, end: usize| -> tokenizers::Result<_> {
            let bytes = window(&input.text, start, end.saturating_sub(start));
            let spans = tokenizer.spans_in(input, bytes.clone())?;
            let found = spans
                .windows(AGREEING_TOKENS)
                .position(|run| run == last_returned);
            Ok(found.map(|found| (bytes, spans, found + AGREEING_TOKENS)))
        };
        // SentencePiece puts a space before each window, which shifts how a run of one character
        // merges. A start a few bytes later undoes that, and a short trial finds it.
        let first = self.spans[self.num_returned - OVERLAP_TOKENS].start;
        let trial_end = self.spans[self.num_returned - 1].stop + MARGIN_BYTES;
        for start in first..first + MAX_SHIFT_BYTES {
            if (start == first || agreeing(start, trial_end)?.is_some())
                && let Some(next) = agreeing(start, self.bytes.end + WINDOW_BYTES)?
            {
                (self.bytes, self.spans, self.num_returned) = next;
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// How many of `spans` the rest of the text cannot change.
    fn num_final(&self, text: &str) -> usize {
        if self.is_done {
            return self.spans.len();
        }
        let count = (self.spans).partition_point(|span| span.stop + MARGIN_BYTES <= self.bytes.end);
        // How a run of whitespace or digits is split can depend on its far end, so the handover
        // comes before such a run if it can.
        let has_letter = |span: &TokenSpan| {
            (text.get(span.start..span.stop)).is_some_and(|of| of.contains(char::is_alphabetic))
        };
        let last_letter = self.spans[self.num_returned.min(count)..count]
            .iter()
            .rposition(has_letter);
        last_letter.map_or(count, |index| self.num_returned + index + 1)
    }
}

/// About `length` bytes from about `start`, as whole characters.
fn window(text: &str, start: usize, length: usize) -> Range<usize> {
    let boundary = |offset: usize| {
        let mut earlier = (0..=offset.min(text.len())).rev();
        earlier.find(|&at| text.is_char_boundary(at)).unwrap_or(0)
    };
    boundary(start)..boundary(start + length)
}
