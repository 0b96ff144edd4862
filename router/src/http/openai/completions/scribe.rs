//! Writes one choice of a completion: the echoed prompt, the text, and log-probabilities.

use std::iter::once;
use std::mem::take;
use std::sync::Arc;

use serde::{Serialize, Serializer};
use utoipa::ToSchema;

use crate::error::ValidationError;
use crate::generation::{Output, Prompt, Token};
use crate::http::openai::answer::{Ending, Scribe, is_held_back};
use crate::http::openai::token_name;
use crate::text::{Detokenizer, Tokenizer};

#[derive(Default, Serialize, ToSchema)]
pub struct CompletionChoice {
    index: usize,
    text: String,
    #[schema(required)]
    logprobs: Option<CompletionLogprobs>,
    #[schema(required)]
    finish_reason: Option<Ending>,
}

/// Lists with an entry for each token. Nothing predicts the prompt's first, which has `null`s.
#[derive(Default, Serialize, ToSchema)]
struct CompletionLogprobs {
    tokens: Vec<String>,
    token_logprobs: Vec<Option<f32>>,
    /// The likeliest tokens, best first, and the token itself.
    #[schema(value_type = Vec<Option<std::collections::HashMap<String, Option<f32>>>>)]
    top_logprobs: Vec<Option<ByName>>,
    /// In characters, from the start of the prompt.
    text_offset: Vec<usize>,
}

/// A map whose numbers print as those of `token_logprobs`, with which clients compare them.
struct ByName(Vec<(String, f32)>);

impl Serialize for ByName {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(name, logprob)| (name, logprob)))
    }
}

impl CompletionLogprobs {
    fn push(&mut self, bytes: &[u8], logprob: Option<f32>, top: &[Token], offset: usize) {
        self.top_logprobs.push(logprob.map(|logprob| {
            let mut entries: Vec<(String, f32)> = Vec::new();
            let top = top.iter().map(|token| (&token.bytes[..], token.logprob));
            for (bytes, logprob) in top.chain([(bytes, logprob)]) {
                let name = token_name(bytes);
                if entries.iter().all(|(other, _)| *other != name) {
                    entries.push((name, logprob));
                }
            }
            ByName(entries)
        }));
        self.tokens.push(token_name(bytes));
        self.token_logprobs.push(logprob);
        self.text_offset.push(offset);
    }
}

impl FromIterator<Self> for CompletionChoice {
    fn from_iter<I: IntoIterator<Item = Self>>(parts: I) -> Self {
        let mut whole = Self::default();
        for part in parts {
            (whole.index, whole.finish_reason) = (part.index, part.finish_reason);
            whole.text += &part.text;
            if let Some(more) = part.logprobs {
                let all = whole.logprobs.get_or_insert_default();
                all.tokens.extend(more.tokens);
                all.token_logprobs.extend(more.token_logprobs);
                all.top_logprobs.extend(more.top_logprobs);
                all.text_offset.extend(more.text_offset);
            }
        }
        whole
    }
}

/// A prompt as it is echoed, and the character at which each of its tokens starts.
#[derive(Default)]
pub struct PromptText {
    text: String,
    offsets: Vec<usize>,
}

impl PromptText {
    /// Blocks.
    pub fn of(prompt: Prompt, tokenizer: &Tokenizer) -> Result<Self, ValidationError> {
        let (text, starts) = match prompt {
            Prompt::Text(input) => {
                let spans = tokenizer.spans(&input)?;
                // Some tokenizers leave a token's leading space out of its span.
                let previous_ends = once(0).chain(spans.iter().map(|span| span.stop));
                let starts =
                    (spans.iter().zip(previous_ends)).map(|(span, end)| span.start.min(end));
                (input.text, starts.collect())
            }
            Prompt::TokenIds(ids) => decode(&ids, tokenizer),
        };
        let characters: Vec<_> = text.char_indices().map(|(at, _)| at).collect();
        let offsets = (starts.iter()).map(|start| characters.partition_point(|at| at < start));
        Ok(Self {
            offsets: offsets.collect(),
            text,
        })
    }
}

/// The text, and the byte at which each token starts.
fn decode(ids: &[u32], tokenizer: &Tokenizer) -> (String, Vec<usize>) {
    let mut detokenizer = Detokenizer::default();
    let (mut text, mut starts) = (String::new(), Vec::new());
    for &id in ids {
        starts.push(text.len());
        if !tokenizer.is_special(id) {
            text += &detokenizer.push(id, true, tokenizer);
        }
    }
    (text, starts)
}

pub struct CompletionScribe {
    index: usize,
    /// `None` once it has been written, or without `echo`.
    echo: Option<Arc<PromptText>>,
    /// Where the next token starts.
    offset: usize,
    /// Of the tokens since the last part.
    logprobs: Option<CompletionLogprobs>,
}

impl CompletionScribe {
    pub fn new(index: usize, prompt: &Arc<PromptText>, echo: bool, has_logprobs: bool) -> Self {
        Self {
            index,
            offset: prompt.text.chars().count(),
            echo: echo.then(|| Arc::clone(prompt)),
            logprobs: has_logprobs.then(CompletionLogprobs::default),
        }
    }
}

impl Scribe for CompletionScribe {
    type Part = CompletionChoice;

    const REPORTS_USAGE: bool = true;

    fn write(&mut self, output: Output) -> Option<CompletionChoice> {
        let (echo, nothing) = (self.echo.take(), PromptText::default());
        let echo = echo.as_deref().unwrap_or(&nothing);
        if let Some(logprobs) = &mut self.logprobs {
            for (token, &offset) in output.prompt.iter().zip(&echo.offsets) {
                logprobs.push(&token.bytes, token.logprob, &token.top_tokens, offset);
            }
            if let Some(token) = &output.token {
                logprobs.push(
                    &token.bytes,
                    Some(token.logprob),
                    &output.top_tokens,
                    self.offset,
                );
                if !token.special {
                    self.offset += token.text.chars().count();
                }
            }
        }
        if is_held_back(&output) && echo.text.is_empty() {
            return None;
        }
        Some(CompletionChoice {
            index: self.index,
            text: echo.text.clone() + &output.text,
            logprobs: self.logprobs.as_mut().map(take),
            finish_reason: output.summary.map(|summary| summary.reason.into()),
        })
    }
}
