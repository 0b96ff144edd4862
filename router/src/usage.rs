//! What a generation has used, as responses, metrics and the request's log line report it.

use std::time::Duration;

#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub prompt_characters: usize,
    pub prompt_tokens: usize,
    /// How many of `prompt_tokens` the prefix cache held.
    pub cached_tokens: usize,
    pub generated_tokens: usize,
    /// How many of `generated_tokens` were thoughts. Only a chat's encoder knows this.
    pub reasoning_tokens: usize,
    pub validation: Duration,
    pub queue: Duration,
    pub inference: Duration,
}

impl Usage {
    pub fn total(&self) -> Duration {
        self.validation + self.queue + self.inference
    }

    pub fn time_per_token(&self) -> Duration {
        self.inference / self.generated_tokens.max(1) as u32
    }
}
