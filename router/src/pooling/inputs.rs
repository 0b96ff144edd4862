//! Turns texts, token ids and pairs of texts into what the model reads.
//!
//! These methods are CPU-bound, so they belong on a worker thread. As in sentence-transformers, an
//! input that is truncated keeps its first tokens, and the special ones that end it.

use super::Pooler;
use crate::engine::EncoderInput;
use crate::error::ValidationError;
use crate::text::Overflow;

/// How long the inputs of one request may be, special tokens included.
#[derive(Clone, Copy)]
pub struct Length {
    max: usize,
    truncates: bool,
}

impl Length {
    /// How many of `count` tokens to keep. `name` is the input's place in the request.
    fn fit(self, count: usize, name: impl Fn() -> String) -> Result<usize, ValidationError> {
        if count > self.max && !self.truncates {
            let (name, max) = (name(), self.max);
            return Err(ValidationError::InputTooLong { name, max });
        }
        Ok(count.min(self.max))
    }
}

impl Pooler {
    /// `to_tokens` is vLLM's way to ask for truncation, in which -1 stands for the server's limit.
    pub fn length(
        &self,
        truncate: Option<bool>,
        to_tokens: Option<i64>,
    ) -> Result<Length, ValidationError> {
        let limit = self.limits.max_input_tokens;
        let least = self.tokenizer.num_added_ids(self.is_reranker()) + 1;
        let max = match to_tokens {
            None | Some(-1) => limit,
            Some(count) => (usize::try_from(count).ok())
                .filter(|count| (least..=limit).contains(count))
                .ok_or(ValidationError::TruncateTo { least, limit })?,
        };
        let truncates = to_tokens.is_some() || truncate.unwrap_or(self.truncates);
        Ok(Length { max, truncates })
    }

    /// The text that goes before each input of a request that names this prompt, or none.
    pub fn prompt(&self, name: Option<&str>) -> Result<&str, ValidationError> {
        let Some(name) = name else {
            return Ok(&self.model.default_prompt);
        };
        let prompt = self.model.prompts.get(name).ok_or_else(|| {
            let mut names = Vec::from_iter(self.model.prompts.keys().cloned());
            names.sort();
            ValidationError::PromptName(names)
        });
        Ok(prompt?)
    }

    pub fn text(
        &self,
        prompt: &str,
        text: &str,
        length: Length,
        name: impl Fn() -> String,
    ) -> Result<EncoderInput, ValidationError> {
        let (before, after) = self.tokenizer.wrapping_ids();
        let own = self.first_tokens(prompt, text, length.max)?;
        self.token_ids([before, &own, after].concat(), length, name)
    }

    /// Ids that lack the model's special tokens are mostly another tokenizer's, and so are refused.
    pub fn token_ids(
        &self,
        mut token_ids: Vec<u32>,
        length: Length,
        name: impl Fn() -> String,
    ) -> Result<EncoderInput, ValidationError> {
        let (before, after) = self.tokenizer.wrapping_ids();
        if token_ids.is_empty() {
            return Err(ValidationError::NoTokens(name()));
        }
        let is_wrapped = token_ids.starts_with(before) && token_ids.ends_with(after);
        if !is_wrapped || token_ids.len() < before.len() + after.len() {
            let (name, before, after) = (name(), before.to_vec(), after.to_vec());
            return Err(ValidationError::ForeignIds {
                name,
                before,
                after,
            });
        }
        let kept = length.fit(token_ids.len(), name)?;
        token_ids.drain(kept.saturating_sub(after.len())..token_ids.len() - after.len());
        let token_types = vec![0; token_ids.len()];
        self.checked(token_ids, token_types)
    }

    /// `query` comes from [`Self::first_tokens`], so that it is tokenized once for all documents.
    pub fn pair(
        &self,
        query: &[u32],
        document: &[u32],
        length: Length,
        name: impl Fn() -> String,
    ) -> Result<EncoderInput, ValidationError> {
        let num_added = self.tokenizer.num_added_ids(true);
        let kept = length.fit(query.len() + document.len() + num_added, name)?;
        // The longer text is cut first, and then both alike.
        let room = kept.saturating_sub(num_added);
        let shorter = query.len().min(document.len()).min(room / 2);
        let of_query = match query.len() > document.len() {
            true => room - shorter,
            false => shorter,
        };
        let pair = (self.tokenizer).wrap_pair(&query[..of_query], &document[..room - of_query]);
        let (token_ids, token_types) = pair?;
        self.checked(token_ids, token_types)
    }

    /// A text's own tokens. Tokenizing stops soon after there are more than `enough`.
    pub fn first_tokens(
        &self,
        prompt: &str,
        text: &str,
        enough: usize,
    ) -> Result<Vec<u32>, ValidationError> {
        let case = |text: &str| match self.model.lowercases {
            true => text.chars().flat_map(char::to_lowercase).collect(),
            false => text.to_owned(),
        };
        let input = (self.tokenizer.control_tokens).plain_text(case(prompt), &case(text));
        let encoded = (self.tokenizer).encode_prompt(&input, Overflow::StopAfter(enough));
        Ok(encoded?.ids)
    }

    fn checked(
        &self,
        token_ids: Vec<u32>,
        token_types: Vec<u32>,
    ) -> Result<EncoderInput, ValidationError> {
        match token_ids.iter().find(|&&id| !self.tokenizer.has_id(id)) {
            Some(&id) => Err(ValidationError::UnknownToken(id)),
            None => Ok(EncoderInput {
                token_ids,
                token_types,
            }),
        }
    }
}
