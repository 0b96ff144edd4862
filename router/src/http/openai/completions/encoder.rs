//! Encodes one choice of a completion: the echoed prompt, the text, and log-probabilities.

use std::iter::once;
use std::mem::take;
use std::sync::Arc;

use serde::{Serialize, Serializer};
use utoipa::ToSchema;

use crate::error::ValidationError;
use crate::generation::{Output, Prompt, Token, Usage};
use crate::http::openai::response::{ChunkEncoder, FinishReason};
use crate::http::openai::token_name;
use crate::scheduler;
use crate::text::{TokenDecoder, Tokenizer};

#[derive(Default, Serialize, ToSchema)]
pub struct CompletionChoice {
    index: usize,
    text: String,
    #[schema(required)]
    logprobs: Option<CompletionLogprobs>,
    #[schema(required)]
    finish_reason: Option<FinishReason>,
}

/// Lists with an entry for each token. Nothing predicts the prompt's first, which has `null`s.
#[derive(Default, Serialize, ToSchema)]
struct CompletionLogprobs {
    tokens: Vec<String>,
    token_logprobs: Vec<Option<f32>>,
    /// The likeliest tokens, best first, and the token itself.
    #[schema(value_type = Vec<Option<std::collections::HashMap<String, Option<f32>>>>)]
    top_logprobs: Vec<Option<TopLogprobs>>,
    /// In characters, from the start of the prompt.
    text_offset: Vec<usize>,
}

/// A map from token to log-probability. Its numbers stay `f32` so that they print like those of
/// `token_logprobs`, with which clients compare them.
struct TopLogprobs(Vec<(String, f32)>);

impl Serialize for TopLogprobs {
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
            TopLogprobs(entries)
        }));
        self.tokens.push(token_name(bytes));
        self.token_logprobs.push(logprob);
        self.text_offset.push(offset);
    }
}

impl FromIterator<Self> for CompletionChoice {
    fn from_iter<I: IntoIterator<Item = Self>>(chunks: I) -> Self {
        let mut whole = Self::default();
        for chunk in chunks {
            (whole.index, whole.finish_reason) = (chunk.index, chunk.finish_reason);
            whole.text += &chunk.text;
            if let Some(more) = chunk.logprobs {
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
    /// Call this on a worker thread.
    pub fn of(prompt: Prompt, tokenizer: &Tokenizer) -> Result<Self, ValidationError> {
        let (text, starts) = match prompt {
            Prompt::Text(input) | Prompt::WithImages(input, _) => {
                let spans = tokenizer.spans(&input)?;
                // Some tokenizers leave a token's leading space out of its span.
                let previous_ends = once(0).chain(spans.iter().map(|span| span.stop));
                let starts =
                    (spans.iter().zip(previous_ends)).map(|(span, end)| span.start.min(end));
                (input.text, starts.collect())
            }
            Prompt::TokenIds(ids) => decode(&ids, tokenizer),
            Prompt::Embeddings(_) => Default::default(),
        };
        let characters: Vec<_> = text.char_indices().map(|(at, _)| at).collect();
        let offsets = (starts.iter()).map(|start| characters.partition_point(|at| at < start));
        Ok(Self {
            offsets: offsets.collect(),
            text,
        })
    }
}

/// Returns the text of `ids`, and the byte at which each token starts.
fn decode(ids: &[u32], tokenizer: &Tokenizer) -> (String, Vec<usize>) {
    let mut decoder = TokenDecoder::default();
    let (mut text, mut starts) = (String::new(), Vec::new());
    for &id in ids {
        starts.push(text.len());
        if !tokenizer.is_special(id) {
            text += &decoder.push(id, true, tokenizer);
        }
    }
    (text, starts)
}

pub struct CompletionEncoder {
    index: usize,
    /// The prompt to echo, until the first chunk has it.
    echo: Option<Arc<PromptText>>,
    /// The character offset of the next token.
    offset: usize,
    /// The log-probabilities of the tokens since the last chunk.
    logprobs: Option<CompletionLogprobs>,
}

impl CompletionEncoder {
    pub fn new(index: usize, prompt: &Arc<PromptText>, echo: bool, has_logprobs: bool) -> Self {
        Self {
            index,
            offset: prompt.text.chars().count(),
            echo: echo.then(|| Arc::clone(prompt)),
            logprobs: has_logprobs.then(CompletionLogprobs::default),
        }
    }
}

impl ChunkEncoder for CompletionEncoder {
    type Input = Output;
    type Choice = CompletionChoice;

    const REPORTS_USAGE: bool = true;

    fn encode(&mut self, output: Output) -> Option<(CompletionChoice, Option<Usage>)> {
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
        // A token gets no chunk while its text may begin a stop string or a character.
        let (text, summary) = (echo.text.clone() + &output.text, output.summary);
        if text.is_empty() && summary.is_none() && !output.token.is_some_and(|token| token.special)
        {
            return None;
        }
        let choice = CompletionChoice {
            index: self.index,
            text,
            logprobs: self.logprobs.as_mut().map(take),
            finish_reason: summary.as_ref().map(|summary| match summary.reason {
                scheduler::FinishReason::Length => FinishReason::Length,
                scheduler::FinishReason::EosToken | scheduler::FinishReason::StopSequence => {
                    FinishReason::Stop
                }
            }),
        };
        Some((choice, summary.map(|summary| summary.usage)))
    }
}
