//! Turns a generation's tokens into its answer, one at a time.

use super::stop::Scanned;
use super::{Detokenizer, StopScanner, Tokenizer};

pub struct Transcriber {
    detokenizer: Detokenizer,
    stops: StopScanner,
}

impl Transcriber {
    pub fn after(prompt: &[u32], stops: &[String], tokenizer: &Tokenizer) -> Self {
        Self {
            detokenizer: Detokenizer::after(prompt, tokenizer),
            stops: StopScanner::new(stops),
        }
    }

    /// The token's own text, and what it adds to the answer.
    pub fn push(&mut self, id: u32, is_last: bool, tokenizer: &Tokenizer) -> (String, Scanned) {
        let text = self.detokenizer.push(id, is_last, tokenizer);
        let scanned = self.stops.push(&text, tokenizer.is_special(id), is_last);
        (text, scanned)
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

        let mut transcriber = Transcriber::after(&[BOS], stops, tokenizer);
        let (mut token_texts, mut answer, mut stop) = (String::new(), String::new(), None);
        for (&id, count) in ids.iter().zip(1..) {
            let (text, scanned) = transcriber.push(id, count == ids.len(), tokenizer);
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
