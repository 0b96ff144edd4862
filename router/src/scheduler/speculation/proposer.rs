//! When the shards' proposer runs: a draft model, or a head of the model itself.
//!
//! A draft model computes nothing, not even the prompt, until a request is expected to gain more
//! than it costs to catch up. Where drafts stop paying, probes find out whether they would again.

use std::iter::successors;
use std::time::Duration;

use metrics::counter;

use super::acceptance::Acceptance;
use super::cost::CostCurve;
use super::{DraftBudget, DraftCache};
use crate::pb;
use crate::scheduler::Capacity;
use crate::scheduler::row::{Row, RowOutput};
use crate::scheduler::running::RunningRequest;
use crate::scheduler::sequence::Sequence;

/// A probe is made only where drafts would pay at this rate of acceptance, so never under load.
const BEST_ACCEPTANCE: f64 = 0.9;
/// Each step earns this share of a one-token step for probes, and no more than the cap is saved up.
const PROBE_SHARE: f64 = 0.01;
const MAX_PROBE_CREDIT: f64 = 16.0;
/// The tokens between a request's probes. Each probe doubles this, and a hit restores it.
const PROBE_INTERVAL: usize = 2;
const MAX_PROBE_INTERVAL: usize = 64;

/// The expected length of an answer at first, and how many answers that expectation follows.
const USUAL_OUTPUT_TOKENS: f64 = 200.0;
const OUTPUTS_REMEMBERED: f64 = 16.0;
/// However slow the proposer is, a pass may catch up this many tokens.
const MIN_PASS_TOKENS: usize = 32;

#[derive(Clone, Copy, Debug)]
pub struct ProposerInfo {
    pub max_positions: usize,
    /// An estimate of a one-token pass, as a share of the model's.
    pub relative_cost: f64,
    /// Whether its KV cache lags, and is filled only on demand.
    pub catches_up: bool,
}

/// How the proposer has done on one request.
pub struct RequestHistory {
    acceptance: Acceptance,
    probe_interval: usize,
    /// The request's length at its last draft.
    drafted_at: usize,
}

/// A pass that would pay, or would be a probe.
pub struct Plan {
    start: usize,
    length: usize,
    /// Whether the pass gets to the request's last token, and so can draft.
    pub reaches_end: bool,
    /// What a token of the request costs once the proposer has caught up.
    pub token_cost: f64,
    is_probe: bool,
}

pub struct ModelProposer {
    info: ProposerInfo,
    step_tokens: usize,
    step_time: Option<Duration>,
    always_draft: bool,
    /// In one-token steps, so that it stays true while the machine's speed drifts.
    pass_cost: CostCurve,
    /// Of greedy requests, and of sampled ones.
    acceptance: [Acceptance; 2],
    output_tokens: f64,
    probe_credit: f64,
}

impl ModelProposer {
    pub fn new(info: ProposerInfo, capacity: &Capacity, ridge_point: f64) -> Self {
        Self {
            info,
            step_tokens: capacity.step_tokens,
            step_time: capacity.step_time,
            always_draft: capacity.always_draft,
            pass_cost: CostCurve::new(Some(info.relative_cost), 2.0 * ridge_point),
            acceptance: std::array::from_fn(|_| Acceptance::of_all_requests()),
            output_tokens: USUAL_OUTPUT_TOKENS,
            probe_credit: MAX_PROBE_CREDIT,
        }
    }

    /// One row's share of each pass of a draft. About half of the `rows` stop after each pass.
    pub fn pass_shares(&self, rows: usize, longest: usize) -> Vec<f64> {
        let sizes = successors(Some(rows.max(1)), |rows| Some(rows.div_ceil(2)));
        let shares = sizes.map(|rows| self.pass_cost.of(rows) / rows as f64);
        shares.take(longest).collect()
    }

    /// The most tokens in a pass. Catching up stalls the streams no longer than a prefill does.
    pub fn pass_tokens(&self, step_seconds: Option<f64>) -> usize {
        if self.always_draft {
            return self.step_tokens;
        }
        let Some(step_seconds) = step_seconds else {
            return self.step_tokens.min(MIN_PASS_TOKENS);
        };
        let longest = self.step_time.map_or(f64::MAX, |time| time.as_secs_f64());
        let mut tokens = self.step_tokens;
        while tokens / 2 >= MIN_PASS_TOKENS && self.pass_cost.of(tokens) * step_seconds > longest {
            tokens /= 2;
        }
        tokens
    }

    pub fn acceptance(&self, sequence: &Sequence) -> f64 {
        self.acceptance_of(sequence).overall()
    }

    pub fn plan(
        &self,
        running: &RunningRequest,
        budget: &DraftBudget,
        cache: &DraftCache,
    ) -> Option<Plan> {
        let (sequence, end, prices) = (&running.sequence, running.length(), &budget.prices);
        let best_cost = prices.token_cost(BEST_ACCEPTANCE.max(self.acceptance(sequence)));
        if best_cost >= prices.plain || end > self.info.max_positions || budget.room == 0 {
            return None;
        }
        let start = match self.info.catches_up {
            true => cache.first_missing(&running.block_table),
            false => end - 1,
        };
        let length = budget.room.min(end - start);
        let whole_cost = self.pass_cost.of(length) * (end - start) as f64 / length as f64;
        let catch_up_cost = whole_cost - self.pass_cost.of(1);
        let pays = |cost: f64| (prices.plain - cost) * self.tokens_left(running) > catch_up_cost;

        let token_cost = prices.token_cost(self.acceptance(sequence));
        let is_probe = !(self.always_draft || token_cost < prices.plain && pays(token_cost));
        let history = sequence.speculation.history.as_ref();
        let is_due = history.is_none_or(|of| end - of.drafted_at >= of.probe_interval);
        if is_probe && !(is_due && whole_cost <= self.probe_credit && pays(best_cost)) {
            return None;
        }
        Some(Plan {
            start,
            length,
            reaches_end: start + length == end,
            token_cost,
            is_probe,
        })
    }

    /// Carries out a plan, with at most `limit` draft tokens.
    pub fn propose(
        &mut self,
        plan: Plan,
        running: &mut RunningRequest,
        limit: usize,
        budget: &mut DraftBudget,
    ) -> pb::Proposal {
        budget.room -= plan.length;
        if plan.is_probe {
            self.probe_credit -= self.pass_cost.of(plan.length);
            if let Some(history) = &mut running.sequence.speculation.history {
                history.probe_interval = MAX_PROBE_INTERVAL.min(2 * history.probe_interval);
            }
        }
        let limit = match (plan.reaches_end, plan.is_probe) {
            (false, _) => 0,
            (true, true) => 1,
            (true, false) => limit.min(self.info.max_positions + 1 - running.length()),
        };
        let acceptance = self.acceptance_of(&running.sequence);
        let (min_chance_to_draft, min_chance_to_verify) =
            budget.prices.thresholds(acceptance.overall(), limit);
        pb::Proposal {
            slot: running.slot,
            start: plan.start as u32,
            length: plan.length as u32,
            acceptance: acceptance.by_probability(),
            min_chance_to_draft,
            min_chance_to_verify,
        }
    }

    pub fn record_step(
        &mut self,
        rows: &[Row],
        response: &pb::StepResponse,
        step_seconds: Option<f64>,
    ) {
        self.probe_credit = MAX_PROBE_CREDIT.min(self.probe_credit + PROBE_SHARE);
        let num_read: usize = rows.iter().map(|row| row.num_proposer_tokens).sum();
        count("read", num_read);
        let Some(step_seconds) = step_seconds.filter(|_| num_read > 0) else {
            self.acceptance.iter_mut().for_each(Acceptance::age);
            return self.pass_cost.age();
        };
        for (depth, &seconds) in response.proposer_seconds.iter().enumerate() {
            let deep = (response.drafts.iter()).filter(|draft| draft.token_ids.len() > depth);
            let tokens = if depth == 0 { num_read } else { deep.count() };
            (self.pass_cost).record(tokens, f64::from(seconds) / step_seconds);
        }
    }

    /// A token that was not verified still counts, since the model has sampled its position.
    pub fn record_draft(&mut self, sequence: &mut Sequence, draft: &pb::Draft, output: &RowOutput) {
        let shared = &mut self.acceptance[usize::from(sequence.is_sampled())];
        let history = (sequence.speculation.history).get_or_insert_with(|| RequestHistory {
            acceptance: shared.for_one_request(),
            probe_interval: PROBE_INTERVAL,
            drafted_at: 0,
        });
        history.drafted_at = sequence.tokens.len();
        let drafted = draft.token_ids.iter().zip(&draft.probabilities);
        for ((token, &probability), (sampled, ..)) in drafted.zip(&output.tokens) {
            shared.record(probability, token == sampled);
            history.acceptance.record(probability, token == sampled);
            if token == sampled {
                history.probe_interval = PROBE_INTERVAL;
            }
        }
        count("drafted", draft.token_ids.len());
        count("accepted", output.num_accepted());
    }

    pub fn record_end(&mut self, sequence: &Sequence) {
        // An answer that was cut off does not tell how long it would have been.
        let length = sequence.output_length() as f64;
        if sequence.tokens.len() < sequence.max_length || length > self.output_tokens {
            self.output_tokens += (length - self.output_tokens) / OUTPUTS_REMEMBERED;
        }
    }

    fn acceptance_of<'a>(&'a self, sequence: &'a Sequence) -> &'a Acceptance {
        let shared = &self.acceptance[usize::from(sequence.is_sampled())];
        (sequence.speculation.history.as_ref()).map_or(shared, |history| &history.acceptance)
    }

    /// How many more tokens the proposer is likely to help with. An answer that has outgrown the
    /// usual length is expected to double.
    fn tokens_left(&self, running: &RunningRequest) -> f64 {
        let sequence = &running.sequence;
        let most = sequence.max_length.min(self.info.max_positions) - running.length();
        let expected = self.output_tokens.max(sequence.output_length() as f64);
        expected.min(most as f64)
    }
}

fn count(kind: &'static str, tokens: usize) {
    if tokens > 0 {
        counter!("shardline_proposer_tokens", "kind" => kind).increment(tokens as u64);
    }
}
