//! Turns generated tokens into text one at a time, with work that does not grow with the output.

use std::mem::take;

use super::Tokenizer;

#[derive(Default)]
pub struct Detokenizer {
    /// The first bytes of a character: three at most.
    partial: Vec<u8>,
    /// The text before `partial` that has not been given out.
    held: String,
}

impl Detokenizer {
    /// Continues `prompt`, which may stop in the middle of a character if it was given as ids.
    pub fn after(prompt: &[u32], tokenizer: &Tokenizer) -> Self {
        let mut detokenizer = Self::default();
        for &id in &prompt[prompt.len().saturating_sub(3)..] {
            detokenizer.append(&tokenizer.bytes(id));
        }
        detokenizer.held.clear();
        detokenizer
    }

    /// The text of the next token. One that ends inside a character has none, and the token that
    /// completes the character carries the text of both. The last token gives up what is whole.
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
