//! Sizes prefill chunks by measured time, on devices where a full step would stall the decodes.

use std::time::Duration;

/// A step with fewer tokens is bound by memory bandwidth, so it would be little quicker.
const MIN_PROMPT_TOKENS: usize = 64;

pub struct ChunkSizer {
    step_time: Option<Duration>,
    prompt_tokens: usize,
}

impl ChunkSizer {
    pub fn new(step_time: Option<Duration>) -> Self {
        Self {
            step_time,
            prompt_tokens: step_time.map_or(usize::MAX, |_| MIN_PROMPT_TOKENS),
        }
    }

    /// How many prompt tokens the next step may have.
    pub fn prompt_tokens(&self) -> usize {
        self.prompt_tokens
    }

    /// Whether a step with this many prompt tokens is long enough to time. No step is queued behind
    /// a slow one: that would save only a round trip, and double a new request's wait.
    pub fn is_slow(&self, prompt_tokens: usize) -> bool {
        self.step_time.is_some() && prompt_tokens >= MIN_PROMPT_TOKENS / 2
    }

    pub fn record(&mut self, prompt_tokens: usize, took: Duration) {
        if let Some(step_time) = self.step_time
            && self.is_slow(prompt_tokens)
        {
            let would_fit = prompt_tokens as f64 * step_time.div_duration_f64(took);
            self.prompt_tokens = (would_fit as usize).max(MIN_PROMPT_TOKENS);
        }
    }
}
