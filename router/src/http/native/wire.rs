//! The JSON of the native routes. Every optional field is an `Option`, so `null` means absent.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::generation::{PromptToken, Token};
use crate::http::error::ApiError;
use crate::http::grammar::Format;
use crate::scheduler::FinishReason;

#[derive(Deserialize, ToSchema)]
#[schema(examples(json!({
    "inputs": "The capital of France is", "parameters": {"max_new_tokens": 20},
})))]
pub struct GenerateRequest {
    pub inputs: String,
    /// If absent altogether, the request samples.
    pub parameters: Option<GenerateParameters>,
    /// Only `POST /` and `POST /invocations` read this.
    pub stream: Option<bool>,
}

impl GenerateRequest {
    pub fn num_generations(&self) -> usize {
        (self.parameters.as_ref().and_then(|of| of.best_of)).unwrap_or(1)
    }
}

#[derive(Default, Deserialize, ToSchema)]
pub struct GenerateParameters {
    /// By default, the rest of the context.
    #[schema(minimum = 1)]
    pub max_new_tokens: Option<u32>,
    /// Keeps this many tokens from the end of the prompt.
    #[schema(minimum = 1)]
    pub truncate: Option<usize>,
    /// The answer ends with the first of these strings that it contains.
    pub stop: Option<Vec<String>>,

    /// A temperature or a filter that has an effect implies it.
    pub do_sample: Option<bool>,
    #[schema(exclusive_minimum = 0)]
    pub temperature: Option<f32>,
    #[schema(minimum = 1)]
    pub top_k: Option<i32>,
    #[schema(exclusive_minimum = 0, maximum = 1)]
    pub top_p: Option<f32>,
    #[schema(exclusive_minimum = 0, maximum = 1)]
    pub typical_p: Option<f32>,
    #[schema(exclusive_minimum = 0)]
    pub repetition_penalty: Option<f32>,
    #[schema(minimum = -2, maximum = 2)]
    pub frequency_penalty: Option<f32>,
    /// Favours a part of the vocabulary that the previous token selects.
    pub watermark: Option<bool>,
    pub grammar: Option<Format>,
    #[schema(format = "uint64")]
    pub seed: Option<u64>,
    /// Samples this many answers, and returns the one with the highest mean log-probability.
    #[schema(minimum = 1)]
    pub best_of: Option<usize>,
    /// A LoRA adapter that the server has loaded. By default the base model answers.
    pub adapter_id: Option<String>,

    /// Puts `inputs` in front of `generated_text`.
    pub return_full_text: Option<bool>,
    pub details: Option<bool>,
    /// Adds `details`, with the prompt's tokens in `prefill`. Not in streams.
    pub decoder_input_details: Option<bool>,
    /// How many of the likeliest tokens to report at each step.
    pub top_n_tokens: Option<u32>,
}

#[derive(Serialize, ToSchema)]
pub struct GenerateResponse {
    pub generated_text: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub details: Option<Details>,
}

#[derive(Serialize, ToSchema)]
pub struct Details {
    #[serde(flatten)]
    pub sequence: Sequence,
    /// The answers that `best_of` did not choose, best first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub best_of_sequences: Vec<OtherSequence>,
}

#[derive(Serialize, ToSchema)]
pub struct OtherSequence {
    pub generated_text: String,
    #[serde(flatten)]
    pub sequence: Sequence,
}

#[derive(Serialize, ToSchema)]
pub struct Sequence {
    pub finish_reason: FinishReason,
    pub generated_tokens: usize,
    /// `null` unless the request sampled.
    #[schema(required, format = "uint64")]
    pub seed: Option<u64>,
    pub prefill: Vec<PromptToken>,
    pub tokens: Vec<Token>,
    #[serde(skip_serializing_if = "lists_are_empty")]
    pub top_tokens: Vec<Vec<Token>>,
}

fn lists_are_empty(lists: &[Vec<Token>]) -> bool {
    lists.iter().all(Vec::is_empty)
}

/// The data of one server-sent event.
#[derive(Serialize, ToSchema)]
#[serde(untagged)]
pub enum StreamItem {
    Token(StreamEvent),
    Error(ApiError),
}

#[derive(Serialize, ToSchema)]
pub struct StreamEvent {
    /// Counts from 1.
    pub index: usize,
    pub token: Token,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub top_tokens: Vec<Token>,
    /// `null` until the last event.
    #[schema(required)]
    pub generated_text: Option<String>,
    #[schema(required)]
    pub details: Option<StreamDetails>,
}

#[derive(Serialize, ToSchema)]
pub struct StreamDetails {
    pub finish_reason: FinishReason,
    pub generated_tokens: usize,
    #[schema(required, format = "uint64")]
    pub seed: Option<u64>,
    pub input_length: usize,
}
