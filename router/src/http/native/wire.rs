//! The JSON of the native routes. Every optional field is an `Option`, so `null` means absent.

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use crate::generation::{PromptToken, Token};
use crate::scheduler::FinishReason;

#[derive(Deserialize)]
pub struct GenerateRequest {
    pub inputs: String,
    pub parameters: Option<GenerateParameters>,
    /// Only `POST /` reads this.
    pub stream: Option<bool>,
}

#[derive(Default, Deserialize)]
pub struct GenerateParameters {
    pub max_new_tokens: Option<u32>,
    pub truncate: Option<usize>,
    pub stop: Option<Vec<String>>,

    pub do_sample: Option<bool>,
    pub temperature: Option<f32>,
    pub top_k: Option<i32>,
    pub top_p: Option<f32>,
    pub typical_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
    pub frequency_penalty: Option<f32>,
    pub seed: Option<u64>,

    pub return_full_text: Option<bool>,
    pub details: Option<bool>,
    pub decoder_input_details: Option<bool>,
    pub top_n_tokens: Option<u32>,

    pub best_of: Option<usize>,
    pub watermark: Option<bool>,
    pub grammar: Option<IgnoredAny>,
    pub adapter_id: Option<String>,
}

#[derive(Serialize)]
pub struct GenerateResponse {
    pub generated_text: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub details: Option<Details>,
}

#[derive(Serialize)]
pub struct Details {
    pub finish_reason: FinishReason,
    pub generated_tokens: usize,
    pub seed: Option<u64>,
    pub prefill: Vec<PromptToken>,
    pub tokens: Vec<Token>,
    #[serde(skip_serializing_if = "lists_are_empty")]
    pub top_tokens: Vec<Vec<Token>>,
}

fn lists_are_empty(lists: &[Vec<Token>]) -> bool {
    lists.iter().all(Vec::is_empty)
}

#[derive(Serialize)]
pub struct StreamEvent {
    /// Counts from 1.
    pub index: usize,
    pub token: Token,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub top_tokens: Vec<Token>,
    pub generated_text: Option<String>,
    pub details: Option<StreamDetails>,
}

#[derive(Serialize)]
pub struct StreamDetails {
    pub finish_reason: FinishReason,
    pub generated_tokens: usize,
    pub seed: Option<u64>,
    pub input_length: usize,
}
