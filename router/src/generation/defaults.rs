//! How the routes under `/v1` read sampling parameters, and what they use for those left out.

use super::{Decoding, SamplingParams};
use crate::text::SamplingDefaults;

impl SamplingParams {
    /// Fills in the fields that the client left out.
    pub fn apply_defaults(&mut self, defaults: &SamplingDefaults) {
        self.temperature = self.temperature.or(defaults.temperature);
        self.top_k = self.top_k.or(defaults.top_k);
        self.top_p = self.top_p.or(defaults.top_p);
        self.min_p = self.min_p.or(defaults.min_p);
        self.repetition_penalty = self.repetition_penalty.or(defaults.repetition_penalty);
    }

    /// Translates the values that have a special meaning to OpenAI's and vLLM's clients.
    pub(super) fn translate_openai(&mut self) {
        let is_greedy = self.temperature.take_if(|value| *value == 0.0).is_some();
        self.decoding = match (is_greedy, self.decoding) {
            (true, _) | (_, Decoding::Greedy) => Decoding::Greedy,
            _ => Decoding::Sample,
        };
        self.top_k.take_if(|k| matches!(k, 0 | -1));
        // The smallest nucleus is the likeliest token.
        if self.top_p.take_if(|p| *p == 0.0).is_some() {
            self.decoding = Decoding::Greedy;
        }
    }
}
