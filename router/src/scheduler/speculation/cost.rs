//! Learns what a forward pass costs, by its number of tokens.
//!
//! A few tokens cost little more than one, since the weights are read once for all. Where that ends
//! depends on the model and the device, and the speed of both drifts from second to second. So the
//! logarithm of the cost is a level, which may move quickly, plus a slope for each doubling of the
//! tokens, which moves slowly. A Kalman filter tells the two apart.

use std::array::from_fn;
use std::iter::zip;

/// The level, then the slopes. The last slope goes on for ever.
const TERMS: usize = 10;
type Terms = [f64; TERMS];

// These are standard deviations, as shares of a cost.
const NOISE: f64 = 0.15;
const LEVEL_DRIFT: f64 = 0.04;
const SLOPE_PRIOR_STD: f64 = 0.15;

/// A larger error counts as this one, since the pass may have been interrupted. Two in a row mean
/// that the machine's speed has jumped, and go mostly to the level.
const MAX_ERROR: f64 = 0.4;
/// Estimates move this share of the way back to the first ones in each step, so that what once
/// seemed too costly is tried again.
pub const FORGETTING: f64 = 0.001;

pub struct CostCurve {
    terms: Terms,
    initial: Terms,
    covariance: [Terms; TERMS],
    has_level: bool,
    last_error: f64,
}

impl CostCurve {
    /// At `ridge_point` tokens, arithmetic is first assumed to take as long as reading the weights.
    pub fn new(one_token: Option<f64>, ridge_point: f64) -> Self {
        let assumed = |doublings: usize| ridge_point.hypot(f64::from(1 << doublings)).log2();
        let terms = from_fn(|term| match term {
            0 => one_token.map_or(0.0, f64::ln),
            _ => assumed(term) - assumed(term - 1),
        });
        Self {
            terms,
            initial: terms,
            covariance: from_fn(|i| from_fn(|j| f64::from(i == j) * SLOPE_PRIOR_STD.powi(2))),
            has_level: one_token.is_some(),
            last_error: 0.0,
        }
    }

    pub fn of(&self, tokens: usize) -> f64 {
        dot(&self.terms, &features(tokens)).exp()
    }

    pub fn record(&mut self, tokens: usize, cost: f64) {
        let error = (cost / self.of(tokens)).ln();
        if !error.is_finite() {
            return;
        }
        if !std::mem::replace(&mut self.has_level, true) {
            self.terms[0] += error;
            return;
        }
        self.drift();
        let last_error = std::mem::replace(&mut self.last_error, error);
        if error.min(last_error) > MAX_ERROR || error.max(last_error) < -MAX_ERROR {
            self.covariance[0][0] += MAX_ERROR.powi(2);
        }
        let features = features(tokens);
        let spread: Terms = from_fn(|i| dot(&self.covariance[i], &features));
        let variance = dot(&spread, &features) + NOISE.powi(2);
        for (i, gain) in spread.map(|each| each / variance).into_iter().enumerate() {
            self.terms[i] += gain * error.clamp(-MAX_ERROR, MAX_ERROR);
            zip(&mut self.covariance[i], spread).for_each(|(entry, each)| *entry -= gain * each);
        }
        // More tokens are never cheaper than fewer, nor dearer than a pass for each.
        (self.terms[1..].iter_mut()).for_each(|slope| *slope = slope.clamp(0.0, 1.0));
    }

    /// The cost of one token, unless there has been neither an estimate nor a pass.
    pub fn level(&self) -> Option<f64> {
        self.has_level.then(|| self.of(1))
    }

    /// Notes a step without a pass, for a curve that began with an estimate.
    pub fn age(&mut self) {
        self.terms[0] += FORGETTING * (self.initial[0] - self.terms[0]);
    }

    fn drift(&mut self) {
        self.covariance[0][0] += LEVEL_DRIFT.powi(2);
        for i in 1..TERMS {
            self.terms[i] += FORGETTING * (self.initial[i] - self.terms[i]);
            let variance = &mut self.covariance[i][i];
            *variance += FORGETTING * (SLOPE_PRIOR_STD.powi(2) - *variance).max(0.0);
        }
    }
}

/// 1 for the level, then how much of each doubling lies below `tokens`, as a natural logarithm.
fn features(tokens: usize) -> Terms {
    let doublings = (tokens.max(1) as f64).log2();
    from_fn(|term| {
        let most = if term == TERMS - 1 { f64::MAX } else { 1.0 };
        match term {
            0 => 1.0,
            _ => (doublings + 1.0 - term as f64).clamp(0.0, most) * std::f64::consts::LN_2,
        }
    })
}

fn dot(left: &Terms, right: &Terms) -> f64 {
    zip(left, right).map(|(a, b)| a * b).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_learns_a_shape_while_the_speed_swings_and_some_passes_stall() {
        let flat = |_: f64| 1.0;
        let experts = |tokens: f64| tokens.powf(0.7);
        let knee = |tokens: f64| (tokens / 4.0).max(1.0);
        for shape in [flat, experts, knee] {
            let mut curve = CostCurve::new(None, 4.0);
            for pass in 0..595_usize {
                let tokens = [1, 4, 2, 8, 3, 1, 5][pass % 7];
                let speed = if pass / 130 % 2 == 0 { 0.02 } else { 0.05 };
                let stall = if pass % 23 == 22 { 20.0 } else { 1.0 };
                curve.record(tokens, speed * stall * shape(tokens as f64));
            }
            for tokens in [1, 2, 4, 8] {
                let ratio = curve.of(tokens) / (0.02 * shape(tokens as f64));
                assert!((0.9..1.15).contains(&ratio), "{tokens} tokens: {ratio}");
            }
        }
    }
}
