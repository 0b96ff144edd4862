//! Sizes steps by time, where a full one would keep streams and newcomers waiting.

use std::time::Duration;

/// Below this a step is bound by reading the weights, so a smaller one would be little quicker.
const MIN_PROMPT_TOKENS: usize = 64;

pub struct Pace {
    step_time: Option<Duration>,
    prompt_tokens: usize,
}

impl Pace {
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

    /// Whether a step with so many prompt tokens is worth timing. No step is queued behind such a
    /// one: that would save a round trip, and double a newcomer's wait.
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
