//! Estimates of how often the model accepts a draft token.

use std::array::from_fn;

use super::cost::FORGETTING;

/// A proposer's probabilities are told apart in this many even ranges.
const BINS: usize = 8;
/// The overall rate of a good proposer, which is assumed until one is measured.
const USUAL_RATE: f64 = 0.65;

/// How often something has happened lately.
#[derive(Clone, Copy)]
pub struct Rate {
    pub mean: f64,
    /// How many trials the mean stands for.
    weight: f64,
}

impl Rate {
    pub fn assumed(mean: f64, weight: f64) -> Self {
        Self { mean, weight }
    }

    /// Trials fade once there are more than `memory` of them.
    pub fn record(&mut self, is_hit: bool, memory: f64) {
        self.weight = memory.min(self.weight + 1.0);
        self.mean += (f64::from(is_hit) - self.mean) / self.weight;
    }
}

/// The chance that a proposer's token is accepted, if those before it are.
#[derive(Clone)]
pub struct Acceptance {
    overall: Rate,
    /// By the proposer's own probability for the token, which is the best sign that there is.
    by_probability: [Rate; BINS],
    memory: f64,
}

impl Acceptance {
    /// An estimate over many requests. At first, it takes the proposer almost at its word.
    pub fn of_all_requests() -> Self {
        let weight = 32.0;
        let assumed = |bin| 0.15 + 0.85 * (bin as f64 + 0.5) / BINS as f64;
        Self {
            overall: Rate::assumed(USUAL_RATE, weight),
            by_probability: from_fn(|bin| Rate::assumed(assumed(bin), weight)),
            memory: 256.0,
        }
    }

    /// An estimate that starts from this one, and soon follows one request's own text.
    pub fn for_one_request(&self) -> Self {
        let loosened = |rate: Rate| Rate::assumed(rate.mean, 6.0);
        Self {
            overall: loosened(self.overall),
            by_probability: self.by_probability.map(loosened),
            memory: 32.0,
        }
    }

    /// Notes a step without drafts, so that a spell of misses is not held against them for ever.
    pub fn age(&mut self) {
        self.overall.mean += FORGETTING * (USUAL_RATE - self.overall.mean);
    }

    pub fn overall(&self) -> f64 {
        self.overall.mean
    }

    pub fn by_probability(&self) -> Vec<f32> {
        Vec::from(self.by_probability.map(|rate| rate.mean as f32))
    }

    pub fn record(&mut self, probability: f32, is_hit: bool) {
        let bin = ((probability * BINS as f32) as usize).min(BINS - 1);
        self.by_probability[bin].record(is_hit, self.memory);
        self.overall.record(is_hit, self.memory);
    }
}
