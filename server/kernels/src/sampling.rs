//! Sampling with temperature, top-k, top-p, min-p and typical-p.
//!
//! Nothing is sorted: each filter finds its threshold by bisection. A token's *weight* is its
//! unnormalized probability, and its *key* is what a filter ranks it by.

use crate::ops::with_scratch;
use crate::simd::{Isa, Simd, math, vectors, with_simd};

/// The search for the sampled token first finds its chunk of this many logits.
const SEARCH_STRIDE: usize = 256;

/// Distances below the largest key that are tried in order, to narrow the search for a threshold.
const SEARCH_DISTANCES: [f32; 6] = [4.0, 6.0, 9.0, 14.0, 24.0, 48.0];

/// A chunk of this many keys is skipped at once if all are below the cutoff.
const GATHER_STRIDE: usize = 64;

/// How to choose one token. The filters apply in the order of the fields.
#[derive(Clone, Copy, Default)]
pub struct SamplingParams {
    pub temperature: Option<f32>,
    pub top_k: Option<u32>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub typical_p: Option<f32>,
    /// A uniform number from 0 to 1, for inverse-CDF sampling. `None` is greedy.
    pub noise: Option<f64>,
}

impl SamplingParams {
    /// Plain greedy sampling needs only the weights' total, and so leaves their memory cold.
    fn reads_weights(self) -> bool {
        let filters = [self.top_p, self.min_p, self.typical_p];
        self.noise.is_some() || self.top_k.is_some() || filters.iter().any(Option::is_some)
    }
}

/// Returns the token and its log-probability, which is NaN if the logits have a NaN or no finite
/// maximum.
///
/// `logits` is left as filtered, up to a constant: a token that is ruled out has minus infinity.
pub fn sample(isa: Isa, logits: &mut [f32], params: SamplingParams) -> (usize, f32) {
    with_scratch(4 * logits.len(), |scratch| {
        let (weights, scratch) = scratch.split_at_mut(logits.len());
        let (keys, spare) = scratch.split_at_mut(logits.len());
        with_simd!(isa, |s| {
            let mut total = exp_logits(s, logits, params, weights);
            if !total.is_finite() {
                return (0, f32::NAN);
            }
            if let Some(k) = params.top_k.filter(|&k| (k as usize) < logits.len()) {
                keys.fill(1.0);
                let least = threshold(s, logits, keys, k as f32, spare);
                total = mask_below(s, logits, weights, None, least);
            }
            if let Some(p) = params.top_p {
                let least = threshold(s, logits, weights, p * total, spare);
                total = mask_below(s, logits, weights, None, least);
            }
            if let Some(p) = params.min_p {
                // The likeliest token's logit is 0, so a logit is the logarithm of a share of it.
                total = mask_below(s, logits, weights, None, p.ln());
            }
            if let Some(p) = params.typical_p {
                typicality(s, logits, weights, total, keys);
                let least = threshold(s, keys, weights, p * total, spare);
                total = mask_below(s, logits, weights, Some(keys), least);
            }
            let token = match params.noise {
                Some(noise) => inverse_cdf(s, weights, noise * f64::from(total)),
                None => argmax(s, logits),
            };
            (token, logits[token] - total.ln())
        })
    })
}

/// Moves the largest logit to 0, applies the temperature and exponentiates. Returns the total.
#[inline(always)]
fn exp_logits<S: Simd>(
    s: S,
    logits: &mut [f32],
    params: SamplingParams,
    weights: &mut [f32],
) -> f32 {
    let max = s.splat(math::largest(s, logits));
    let gain = s.splat(params.temperature.map_or(1.0, |t| t.recip().min(f32::MAX)));
    let (mut total, keeps_weights) = (s.splat(0.0), params.reads_weights());
    for at in vectors::<S>(logits.len()) {
        let logit = s.mul(s.sub(s.load_at(logits, at, f32::NEG_INFINITY), max), gain);
        let weight = math::exp(s, logit);
        s.store_at(logits, at, logit);
        if keeps_weights {
            s.store_at(weights, at, weight);
        }
        total = s.add(total, weight);
    }
    s.sum_lanes(total)
}

/// The largest value such that the keys at or above it have a total weight of `needed` or more.
/// No key may be positive.
///
/// It is nearly always among the few keys close to 0, so those are gathered in `spare` first.
#[inline(always)]
fn threshold<S: Simd>(s: S, keys: &[f32], weights: &[f32], needed: f32, spare: &mut [f32]) -> f32 {
    let needed = needed.max(f32::MIN_POSITIVE);
    let mut distance = f32::INFINITY;
    for trial in SEARCH_DISTANCES {
        if mass_from(s, keys, weights, -trial) >= needed {
            distance = trial;
            break;
        }
    }
    let (keys, weights) = gather(s, keys, weights, -distance, spare);
    // Non-negative floats are ordered as their bits are, so the bisection is over integers.
    let (mut low, mut high) = (0, distance.to_bits());
    while low < high {
        let middle = low.midpoint(high);
        if mass_from(s, keys, weights, -f32::from_bits(middle)) >= needed {
            high = middle;
        } else {
            low = middle + 1;
        }
    }
    -f32::from_bits(low)
}

/// The weight of the keys at or above `least`.
#[inline(always)]
fn mass_from<S: Simd>(s: S, keys: &[f32], weights: &[f32], least: f32) -> f32 {
    let (least, mut mass) = (s.splat(least), s.splat(0.0));
    for at in vectors::<S>(keys.len()) {
        let (key, weight) = (s.load_at(keys, at, 0.0), s.load_at(weights, at, 0.0));
        mass = s.add(mass, s.where_at_least(key, least, weight));
    }
    s.sum_lanes(mass)
}

/// The keys at or above `least` and their weights, in the two halves of `spare`.
#[inline(always)]
fn gather<'a, S: Simd>(
    s: S,
    keys: &[f32],
    weights: &[f32],
    least: f32,
    spare: &'a mut [f32],
) -> (&'a [f32], &'a [f32]) {
    let (near_keys, near_weights) = spare.split_at_mut(keys.len());
    let mut count = 0;
    for (keys, weights) in (keys.chunks(GATHER_STRIDE)).zip(weights.chunks(GATHER_STRIDE)) {
        if math::largest(s, keys) >= least {
            for (&key, &weight) in keys.iter().zip(weights) {
                // The compaction is branchless: every key is written, and only some are counted.
                (near_keys[count], near_weights[count]) = (key, weight);
                count += usize::from(key >= least);
            }
        }
    }
    (&near_keys[..count], &near_weights[..count])
}

/// Masks the tokens whose key (by default the logit) is below `least`. Returns the weight left.
#[inline(always)]
fn mask_below<S: Simd>(
    s: S,
    logits: &mut [f32],
    weights: &mut [f32],
    keys: Option<&[f32]>,
    least: f32,
) -> f32 {
    let (least, ruled_out) = (s.splat(least), s.as_bits(s.splat(f32::NEG_INFINITY)));
    let mut total = s.splat(0.0);
    for at in vectors::<S>(logits.len()) {
        let key = s.load_at(keys.unwrap_or(logits), at, 0.0);
        let weight = s.where_at_least(key, least, s.load_at(weights, at, 0.0));
        // Two exclusive ors cancel where the token is kept.
        let change = s.xor(s.as_bits(s.load_at(logits, at, 0.0)), ruled_out);
        let change = s.as_bits(s.where_at_least(key, least, s.as_floats(change)));
        s.store_at(logits, at, s.as_floats(s.xor(ruled_out, change)));
        s.store_at(weights, at, weight);
        total = s.add(total, weight);
    }
    s.sum_lanes(total)
}

/// Writes typical-p's keys: minus the distance of each token's surprisal from the entropy.
#[inline(always)]
fn typicality<S: Simd>(s: S, logits: &[f32], weights: &[f32], total: f32, keys: &mut [f32]) {
    let mut weighted = s.splat(0.0);
    for at in vectors::<S>(logits.len()) {
        let finite = s.max(s.splat(f32::MIN), s.load_at(logits, at, 0.0));
        weighted = s.mul_add(finite, s.load_at(weights, at, 0.0), weighted);
    }
    let mean = s.splat(s.sum_lanes(weighted) / total);
    for at in vectors::<S>(logits.len()) {
        let distance = math::abs(s, s.sub(s.load_at(logits, at, 0.0), mean));
        s.store_at(keys, at, s.sub(s.splat(0.0), distance));
    }
}

/// The first token with the largest logit. No logit may be positive.
#[inline(always)]
fn argmax<S: Simd>(s: S, logits: &[f32]) -> usize {
    let (mut best, mut start) = (f32::NEG_INFINITY, 0);
    for (index, part) in logits.chunks(SEARCH_STRIDE).enumerate() {
        let largest = math::largest(s, part);
        if largest > best {
            (best, start) = (largest, index * SEARCH_STRIDE);
        }
        if best == 0.0 {
            break;
        }
    }
    start + (logits[start..].iter().position(|&logit| logit == best)).unwrap_or(0)
}

/// The token at which the running sum of `weights` passes `cut`. Its weight is never zero.
#[inline(always)]
fn inverse_cdf<S: Simd>(s: S, weights: &[f32], cut: f64) -> usize {
    let mut totals = Vec::with_capacity(weights.len().div_ceil(SEARCH_STRIDE));
    for part in weights.chunks(SEARCH_STRIDE) {
        let mut lanes = s.splat(0.0);
        for at in vectors::<S>(part.len()) {
            lanes = s.add(lanes, s.load_at(part, at, 0.0));
        }
        totals.push(s.sum_lanes(lanes));
    }
    let (part, cut) = scan_cdf(&totals, cut);
    let start = part * SEARCH_STRIDE;
    let end = weights.len().min(start + SEARCH_STRIDE);
    start + scan_cdf(&weights[start..end], cut).0
}

/// Returns the index at which the running sum passes `cut`, or else the last nonzero weight's, and
/// `cut` minus the weights before it.
fn scan_cdf(weights: &[f32], mut cut: f64) -> (usize, f64) {
    let mut found = (0, cut);
    for (index, &weight) in weights.iter().enumerate() {
        if weight > 0.0 {
            found = (index, cut);
            cut -= f64::from(weight);
            if cut < 0.0 {
                break;
            }
        }
    }
    found
}
