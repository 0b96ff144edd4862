//! Turns generated tokens into text one at a time, with work that does not grow with the output.

use std::mem::take;

use super::stop::{Scanned, StopScanner};
use super::tokenizer::Tokenizer;

/// Decodes one generation's tokens, and looks for its stop strings.
pub struct IncrementalDetokenizer {
    decoder: TokenDecoder,
    stops: StopScanner,
    /// While this is set, stop strings are not looked for and no text is held back for them.
    pub ignores_stops: bool,
}

impl IncrementalDetokenizer {
    pub fn after(prompt: &[u32], stops: &[String], tokenizer: &Tokenizer) -> Self {
        Self {
            decoder: TokenDecoder::after(prompt, tokenizer),
            stops: StopScanner::new(stops),
            ignores_stops: false,
        }
    }

    /// Returns the token's own text, and the text that the output may now show.
    pub fn push(&mut self, id: u32, is_last: bool, tokenizer: &Tokenizer) -> (String, Scanned) {
        let text = self.decoder.push(id, is_last, tokenizer);
        let scanned = match self.ignores_stops {
            true => self.stops.skip(&text, tokenizer.is_special(id)),
            false => self.stops.push(&text, tokenizer.is_special(id), is_last),
        };
        (text, scanned)
    }

    /// Like [`Self::push`] for a last token that adds no text, whether it is special or not.
    pub fn push_stop_token(&mut self, id: u32, tokenizer: &Tokenizer) -> (String, Scanned) {
        let held = take(&mut self.decoder.held);
        (tokenizer.decode_alone(id), self.stops.skip(&held, false))
    }
}

/// Decodes token bytes as UTF-8, in which a character may span several tokens.
#[derive(Default)]
pub struct TokenDecoder {
    /// The bytes of an unfinished character, three at most.
    partial: Vec<u8>,
    /// The text before `partial` that has not been returned yet.
    held: String,
}

impl TokenDecoder {
    /// Continues `prompt`, which may stop in the middle of a character if it was given as ids.
    pub fn after(prompt: &[u32], tokenizer: &Tokenizer) -> Self {
        let mut decoder = Self::default();
        for &id in &prompt[prompt.len().saturating_sub(3)..] {
            decoder.append(&tokenizer.bytes(id));
        }
        decoder.held.clear();
        decoder
    }

    /// Returns the next token's text. A token that ends inside a character has none, and the one
    /// that completes it carries the text of both. The last token flushes all whole characters.
    pub fn push(&mut self, id: u32, is_last: bool, tokenizer: &Tokenizer) -> String {
        if tokenizer.is_special(id) {
            return tokenizer.decode_alone(id);
        }
        self.append(&tokenizer.bytes(id));
        if self.partial.is_empty() || is_last {
            take(&mut self.held)
        } else {
            String::new()
        }
    }

    fn append(&mut self, bytes: &[u8]) {
        let mut buffer = take(&mut self.partial);
        buffer.extend(bytes);
        let mut chunks = buffer.utf8_chunks().peekable();
        while let Some(chunk) = chunks.next() {
            self.held.push_str(chunk.valid());
            let Err(error) = str::from_utf8(chunk.invalid()) else {
                continue;
            };
            let may_be_completed = error.error_len().is_none() && chunks.peek().is_none();
            if may_be_completed {
                self.partial.extend(chunk.invalid());
            } else {
                self.held.push(char::REPLACEMENT_CHARACTER);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::text::tests::{BOS, BYTE_LEVEL, EOS, SENTENCEPIECE};

    /// Stands for a special token: it is no text, but a stop string cannot match across it.
    const SPECIAL: char = '\u{10FFFF}';

    /// Mostly the tokens of a few characters, in any order, so that stop strings occur.
    fn any_ids(tokenizer: &'static Tokenizer) -> impl Strategy<Value = Vec<u32>> {
        let of_text = |text: String| tokenizer.encode(&text, None).unwrap()[1..].to_vec();
        let run = prop_oneof![
            6 => "[ab é€漢]{1,3}".prop_map(of_text),
            2 => prop::sample::select(of_text(" €漢".to_owned())).prop_map(|id| vec![id]),
            1 => (0..tokenizer.num_ids()).prop_map(|id| vec![id]),
            1 => Just(vec![EOS]),
        ];
        prop::collection::vec(run, 1..12).prop_map(|runs| runs.concat())
    }

    /// How many of the last bytes begin a character that they do not finish.
    fn unfinished(bytes: &[u8]) -> usize {
        let is_unfinished = |&count: &usize| {
            str::from_utf8(&bytes[bytes.len() - count..])
                .is_err_and(|error| error.valid_up_to() == 0 && error.error_len().is_none())
        };
        (1..=bytes.len().min(3)).find(is_unfinished).unwrap_or(0)
    }

    /// The text of all the tokens, by the standard library's decoder.
    fn whole_text(ids: &[u32], tokenizer: &Tokenizer) -> String {
        let (mut text, mut bytes) = (String::new(), Vec::new());
        for (&id, count) in ids.iter().zip(1..) {
            if tokenizer.is_special(id) {
                text.push(SPECIAL);
                continue;
            }
            bytes.extend(tokenizer.bytes(id));
            if count == ids.len() || unfinished(&bytes) == 0 {
                text += &String::from_utf8_lossy(&bytes[..bytes.len() - unfinished(&bytes)]);
                bytes.clear();
            }
        }
        text
    }

    fn check(tokenizer: &Tokenizer, ids: &[u32], stops: &[String]) -> Result<(), TestCaseError> {
        let whole = whole_text(ids, tokenizer);
        let first = (stops.iter())
            .filter_map(|stop| whole.find(stop).map(|start| (start + stop.len(), start)))
            .min();
        let (end, start) = first.unwrap_or((whole.len(), whole.len()));
        let visible = |text: &str| text.replace(SPECIAL, "");

        let mut detokenizer = IncrementalDetokenizer::after(&[BOS], stops, tokenizer);
        let (mut token_texts, mut answer, mut stop) = (String::new(), String::new(), None);
        for (&id, count) in ids.iter().zip(1..) {
            let (text, scanned) = detokenizer.push(id, count == ids.len(), tokenizer);
            if !tokenizer.is_special(id) {
                token_texts += &text;
            }
            (answer, stop) = (answer + &scanned.text, scanned.stop);
            if stop.is_some() {
                break;
            }
        }
        // What OpenAI's routes stream: all of the answer, and no part of a stop string.
        prop_assert_eq!(answer, visible(&whole[..start]));
        prop_assert_eq!(stop.unwrap_or_default(), &whole[start..end]);
        // What the native routes stream: it passes the stop string only by the rest of a token.
        prop_assert!(token_texts.starts_with(&visible(&whole[..end])));
        prop_assert!(visible(&whole).starts_with(&token_texts));
        Ok(())
    }

    proptest! {
        #![proptest_config(crate::seeded_proptest())]

        #[test]
        fn the_joined_stream_is_the_whole_text_up_to_its_first_stop_string(
            byte_level in any_ids(&BYTE_LEVEL),
            sentencepiece in any_ids(&SENTENCEPIECE),
            stops in prop::collection::vec("[ab é€漢\u{FFFD}]{1,3}", 0..4),
        ) {
            check(&BYTE_LEVEL, &byte_level, &stops)?;
            check(&SENTENCEPIECE, &sentencepiece, &stops)?;
        }
    }
}
