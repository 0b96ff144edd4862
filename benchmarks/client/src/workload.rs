//! One row of the benchmark: a concurrency, and the lengths of its requests.

use std::fmt;

use serde::Serialize;

#[derive(Clone, Copy, Serialize)]
pub struct Workload {
    pub concurrency: usize,
    pub input_tokens: usize,
    /// How many of the input tokens are the same in every prompt.
    pub shared_tokens: usize,
    pub output_tokens: usize,
    pub requests_per_client: usize,
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} at once, {} in, {} out",
            self.concurrency, self.input_tokens, self.output_tokens
        )
    }
}
