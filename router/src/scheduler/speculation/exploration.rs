//! When to try drafts that seem too costly.
//!
//! Under a steady load every step has the same size, so the cost of a larger one stays at its prior.
//! Where that is too high, as on a CPU with many cores, nothing would ever be drafted.

/// An exploring step has at most twice the tokens, so this interval costs under 1% of the time.
const INTERVAL: usize = 160;
/// A step that took less than this share of its predicted time is soon followed by another.
const SURPRISE: f64 = 0.8;
const SHORT_INTERVAL: usize = 4;

pub struct Exploration {
    steps_left: usize,
}

impl Default for Exploration {
    fn default() -> Self {
        Self {
            steps_left: INTERVAL,
        }
    }
}

impl Exploration {
    /// Whether the next step should explore.
    pub fn take_turn(&mut self) -> bool {
        let is_due = self.steps_left == 0;
        if is_due {
            self.steps_left = INTERVAL;
        }
        is_due
    }

    /// Notes a decode step. One with a draft token for every second row is as good as exploring.
    pub fn record(&mut self, rows: usize, tokens: usize, share_of_prediction: f64) {
        self.steps_left = match 2 * tokens >= 3 * rows {
            true if share_of_prediction < SURPRISE => SHORT_INTERVAL,
            true => INTERVAL,
            false => self.steps_left.saturating_sub(1),
        };
    }
}
