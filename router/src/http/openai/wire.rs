//! The JSON of `/v1/completions`. Every optional field is an `Option`, so `null` means absent.

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

#[derive(Deserialize)]
pub struct CompletionRequest {
    pub prompt: Prompts,
    pub stream: Option<bool>,
    pub stream_options: Option<StreamOptions>,

    pub max_tokens: Option<u32>,
    pub max_completion_tokens: Option<u32>,
    pub stop: Option<Stops>,
    pub ignore_eos: Option<bool>,

    pub temperature: Option<f32>,
    pub top_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
    pub frequency_penalty: Option<f32>,
    pub presence_penalty: Option<f32>,
    pub seed: Option<u64>,

    pub suffix: Option<IgnoredAny>,
    pub n: Option<u32>,
    pub best_of: Option<u32>,
    pub echo: Option<bool>,
    pub logprobs: Option<u32>,
    pub logit_bias: Option<Map<String, Value>>,
}

#[derive(Deserialize)]
#[serde(
    untagged,
    expecting = "expected a string, a list of token ids, or a list of either"
)]
pub enum Prompts {
    Text(String),
    TokenIds(Vec<u32>),
    Texts(Vec<String>),
    TokenIdLists(Vec<Vec<u32>>),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
pub enum Stops {
    One(String),
    Many(Vec<String>),
}

#[derive(Deserialize)]
pub struct StreamOptions {
    pub include_usage: Option<bool>,
}

/// A whole response, or one chunk of a stream.
#[derive(Serialize)]
pub struct Completion<'a> {
    #[serde(flatten)]
    pub identity: &'a Identity,
    pub choices: &'a [CompletionChoice],
    #[serde(skip_serializing_if = "Option::is_none")]
    pub usage: Option<TokenCounts>,
}

/// The fields that are the same in every chunk of a response.
#[derive(Serialize)]
pub struct Identity {
    pub object: &'static str,
    pub id: String,
    pub created: u64,
    pub model: String,
    pub system_fingerprint: String,
}

#[derive(Serialize)]
pub struct CompletionChoice {
    pub index: usize,
    pub text: String,
    /// Always `null`.
    pub logprobs: (),
    pub finish_reason: Option<&'static str>,
}

#[derive(Serialize)]
pub struct TokenCounts {
    pub prompt_tokens: usize,
    pub completion_tokens: usize,
    pub total_tokens: usize,
}
