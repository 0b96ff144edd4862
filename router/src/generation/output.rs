//! What a generation gives to the routes.

use serde::Serialize;
use utoipa::ToSchema;

use crate::scheduler::FinishReason;
use crate::usage::Usage;

#[derive(Serialize, ToSchema)]
pub struct Token {
    pub id: u32,
    /// Whole characters only: empty if the token ends inside one.
    pub text: String,
    /// What the token itself stands for, which may be part of a character.
    #[serde(skip)]
    pub bytes: Vec<u8>,
    /// Taken after all logit processors. `null` if it is not finite.
    #[schema(value_type = Option<f32>, required)]
    pub logprob: f32,
    pub special: bool,
}

#[derive(Serialize, ToSchema)]
pub struct PromptToken {
    pub id: u32,
    /// The token decoded alone.
    pub text: String,
    #[serde(skip)]
    pub bytes: Vec<u8>,
    /// Taken before any logit processor. Nothing predicts the first token, so it has none.
    #[schema(required)]
    pub logprob: Option<f32>,
    /// The likeliest tokens at this place, best first.
    #[serde(skip)]
    pub top_tokens: Vec<Token>,
}

/// One step of a generation.
pub struct Output {
    /// Only the first output has this, if [`Parameters::echo`](super::Parameters::echo) is set.
    pub prompt: Vec<PromptToken>,
    /// This is `None` only if `max_new_tokens` is 0, when the generation has a single output.
    pub token: Option<Token>,
    pub top_tokens: Vec<Token>,
    /// The new text. It has no special tokens, and no part of a stop string.
    pub text: String,
    /// Only the last output has this.
    pub summary: Option<Summary>,
}

pub struct Summary {
    pub reason: FinishReason,
    /// The stop string that ended the generation, or an empty string.
    pub stop_text: String,
    pub seed: Option<u64>,
    pub usage: Usage,
}
