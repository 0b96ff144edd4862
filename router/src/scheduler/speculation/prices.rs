//! Whether drafting pays, and how far. The unit of cost is a step of one token.

use std::iter::zip;

use super::cost::CostCurve;

/// The proposer runs only if it is expected to save this share of the time, since estimates err.
const MARGIN: f64 = 0.05;
/// With `--always-draft`, a token is verified if its chance of being accepted is above this.
const FAIR_CHANCE: f64 = 0.1;

/// One request's share of the costs of a step, supposing that the other requests draft as it does.
pub struct Prices {
    /// A token without speculation.
    pub plain: f64,
    /// What each further draft token adds to the model's pass.
    verify: Vec<f64>,
    /// The proposer's pass for each further draft token.
    pub draft: Vec<f64>,
}

/// The size of a step before it has any draft token.
#[derive(Clone, Copy)]
pub struct StepSize {
    /// The running requests. Those that are not decoding yet will be soon.
    pub requests: usize,
    pub tokens: usize,
    /// The rows that may have draft tokens.
    pub candidates: usize,
}

impl Prices {
    pub fn new(model: &CostCurve, size: StepSize, longest: usize) -> Self {
        let share = |tokens: usize, rows: usize| model.of(tokens) / model.of(1) / rows as f64;
        let step = |length: usize| share(size.tokens + length * size.candidates, size.candidates);
        Self {
            plain: share(size.requests, size.requests),
            verify: Vec::from_iter((0..longest).map(|length| step(length + 1) - step(length))),
            draft: Vec::new(),
        }
    }

    /// Prices that depend on neither the load nor the clock.
    pub fn fixed(longest: usize) -> Self {
        Self {
            plain: 1.0,
            verify: vec![FAIR_CHANCE; longest],
            draft: vec![0.0; longest],
        }
    }

    /// What a token costs if the proposer always drafts the best number of tokens, which may be 0.
    pub fn token_cost(&self, acceptance: f64) -> f64 {
        let (mut cost, mut tokens, mut chance) = (self.plain, 1.0, 1.0);
        let costs = zip(&self.draft, &self.verify).map(|(draft, verify)| {
            chance *= acceptance;
            cost += draft + verify;
            tokens += chance;
            cost / tokens
        });
        let least = costs.fold(self.plain, f64::min);
        match least < (1.0 - MARGIN) * self.plain {
            true => least,
            false => self.plain,
        }
    }

    /// How much to verify of an n-gram draft, whose tokens have these `chances`, and what
    /// that saves. Both are 0 unless it beats the `token_cost` that the request has otherwise.
    pub fn best_length(&self, chances: &[f64], token_cost: f64) -> (usize, f64) {
        let mut saving = token_cost - self.plain;
        let mut best = (0, 0.0);
        for (index, (chance, verify)) in zip(chances, &self.verify).enumerate() {
            saving += chance * token_cost - verify;
            if saving > best.1 {
                best = (index + 1, saving);
            }
        }
        best
    }

    /// The chances above which each token is worth drafting, and worth verifying once it is drafted.
    /// They end before the first token that could never be worth it, but there is always one.
    pub fn thresholds(&self, acceptance: f64, limit: usize) -> (Vec<f32>, Vec<f32>) {
        let token_cost = self.token_cost(acceptance);
        let pairs = zip(&self.draft, &self.verify)
            .enumerate()
            .map(|(index, (draft, verify))| {
                let to_draft = (draft + verify) / (token_cost * acceptance);
                let to_draft = if index == 0 { 0.0 } else { to_draft };
                (to_draft as f32, (verify / token_cost) as f32)
            });
        let useful = pairs.take_while(|&(to_draft, _)| to_draft < 1.0);
        useful.take(limit).unzip()
    }
}
