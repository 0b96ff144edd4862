//! Decides which requests get draft tokens, from which proposer, and how many.
//!
//! A draft token is worth its cost if its chance of being accepted, times what a token costs
//! otherwise, is greater. Both sides are measured as the steps return. The shards are sent the
//! result as thresholds, so no decision of theirs depends on a clock.

mod acceptance;
mod cost;
mod draft_cache;
mod exploration;
mod ngram;
mod prices;
mod proposer;

use std::mem::take;
use std::time::Duration;

use metrics::counter;

use super::Capacity;
use super::row::{Row, RowOutput};
use super::running::RunningRequest;
use super::sequence::Sequence;
use crate::pb;
use cost::CostCurve;
pub use draft_cache::DraftCache;
use exploration::Exploration;
use ngram::NgramProposer;
use prices::Prices;
pub use prices::StepSize;
pub use proposer::ProposerInfo;
use proposer::{ModelProposer, RequestHistory};

/// The number of tokens at which arithmetic is assumed to overtake memory, until that is measured.
const CPU_RIDGE_POINT: f64 = 4.0;
const GPU_RIDGE_POINT: f64 = 64.0;

/// A step with drafts is in flight alone, so the shards then wait about this long for the next.
const STALL: Duration = Duration::from_micros(500);

/// The most steps with the proposer's drafts before one has none. The first runs are shorter.
const LONGEST_RUN: usize = 32;

/// What has been learnt of one request's text.
#[derive(Default)]
pub struct Speculation {
    ngram: NgramProposer,
    history: Option<RequestHistory>,
}

/// What a row computes beyond its own token.
#[derive(Default)]
pub struct Draft {
    /// Tokens from the n-gram proposer.
    pub tokens: Vec<u32>,
    /// Work for the shards' proposer. It drafts nothing if there are `tokens`.
    pub proposal: Option<pb::Proposal>,
}

impl Draft {
    /// The most draft tokens that the row may turn out to have.
    pub fn max_tokens(&self) -> usize {
        let proposal = self.proposal.as_ref();
        self.tokens.len() + proposal.map_or(0, |proposal| proposal.min_chance_to_draft.len())
    }
}

/// What draft tokens cost in one step, and how much room is left for them.
pub struct DraftBudget {
    prices: Prices,
    /// What one row's n-gram draft must save: [`STALL`], divided among the rows that are expected
    /// to draft. Their number is taken from the step before.
    stall: f64,
    /// How many more tokens fit in the proposer's first pass.
    room: usize,
    /// Whether each row gets one draft token at any price, to measure what such a step costs.
    explores: bool,
}

pub struct Speculator {
    longest: usize,
    always_draft: bool,
    exploration: Exploration,
    /// In seconds, without the proposer's passes.
    step_cost: CostCurve,
    proposer: Option<ModelProposer>,
    /// The rows of the latest step whose n-gram drafts would have paid but for the stall.
    num_matches: usize,
    /// The steps with the proposer's drafts since the last without, and how many there may be.
    run: usize,
    max_run: usize,
}

impl Speculator {
    pub fn new(capacity: &Capacity) -> Self {
        let ridge_point = capacity
            .step_time
            .map_or(GPU_RIDGE_POINT, |_| CPU_RIDGE_POINT);
        Self {
            longest: capacity.row_draft_tokens.min(capacity.step_draft_tokens),
            always_draft: capacity.always_draft,
            exploration: Exploration::default(),
            step_cost: CostCurve::new(None, ridge_point),
            proposer: (capacity.proposer)
                .map(|info| ModelProposer::new(info, capacity, ridge_point)),
            num_matches: 0,
            run: 0,
            max_run: 2,
        }
    }

    /// Whether the next step must go without drafts. Only such a step can show that they lose time.
    pub fn take_plain_turn(&mut self) -> bool {
        let is_due = !self.always_draft && self.run >= self.max_run;
        if is_due {
            (self.run, self.max_run) = (0, LONGEST_RUN.min(self.max_run + 2));
        }
        is_due
    }

    /// `candidates` are the requests of the rows that `size` counts as such.
    pub fn draft_budget<'a>(
        &mut self,
        size: StepSize,
        candidates: impl Iterator<Item = &'a Sequence>,
    ) -> DraftBudget {
        let step_seconds = self.step_cost.level();
        let room = (self.proposer.as_ref()).map_or(0, |of| of.pass_tokens(step_seconds));
        if self.always_draft {
            return DraftBudget {
                prices: Prices::fixed(self.longest),
                stall: 0.0,
                room,
                explores: false,
            };
        }
        let mut prices = Prices::new(&self.step_cost, size, self.longest);
        let sharers = take(&mut self.num_matches).max(1);
        let stall = STALL.as_secs_f64() / self.step_cost.of(1) / sharers as f64;
        if let Some(proposer) = &self.proposer {
            // The proposer's passes are shared by the rows for which they pay, and by no others.
            prices.draft = proposer.pass_shares(size.candidates, self.longest);
            let pays = |of: &&Sequence| prices.token_cost(proposer.acceptance(of)) < prices.plain;
            prices.draft = proposer.pass_shares(candidates.filter(pays).count(), self.longest);
        }
        // A step with prompt tokens teaches nothing about the cost.
        let explores = size.tokens <= size.requests && self.exploration.take_turn();
        DraftBudget {
            prices,
            stall,
            room,
            explores,
        }
    }

    /// Plans up to `limit` draft tokens for a request that is about to get a decode row.
    pub fn plan(
        &mut self,
        running: &mut RunningRequest,
        limit: usize,
        budget: &mut DraftBudget,
        cache: &DraftCache,
    ) -> Draft {
        let sequence = &mut running.sequence;
        let (mut tokens, chances) =
            (sequence.speculation.ngram).propose(&sequence.tokens, running.num_placeholders, limit);
        if budget.explores {
            // Any token measures the cost, and the proposer would first have to catch up.
            if self.proposer.is_some() {
                tokens.extend(sequence.tokens.last());
            }
            tokens.truncate(1);
            let proposal = None;
            return Draft { tokens, proposal };
        }
        let against = |token_cost| budget.prices.best_length(&chances, token_cost);

        let plan = (self.proposer.as_ref()).and_then(|of| of.plan(running, budget, cache));
        let (length, plan) = match plan.map(|plan| (against(plan.token_cost).0, plan)) {
            Some((0, plan)) if plan.reaches_end => (0, Some(plan)),
            // While the proposer only catches up, a weaker match is better than nothing.
            Some((0, plan)) => (against(budget.prices.plain).0, Some(plan)),
            Some((length, _)) => (length, None),
            None => {
                let (length, saving) = against(budget.prices.plain);
                self.num_matches += usize::from(length > 0);
                (if saving > budget.stall { length } else { 0 }, None)
            }
        };
        tokens.truncate(length);
        let proposal = (self.proposer.as_mut().zip(plan))
            .map(|(proposer, plan)| proposer.propose(plan, running, limit, budget));
        Draft { tokens, proposal }
    }

    /// Learns the costs from a step that has returned.
    pub fn record_step(
        &mut self,
        rows: &[Row],
        has_prompts: bool,
        response: &pb::StepResponse,
        took: Duration,
    ) {
        let drafting: f32 = response.proposer_seconds.iter().sum();
        // Prompt tokens cost less than draft tokens: they have no logits, and share their experts.
        if !has_prompts {
            let of_ngrams: usize = rows.iter().map(|row| row.num_ngram_tokens).sum();
            let of_proposer: u32 = response.drafts.iter().map(|of| of.num_verified).sum();
            let tokens = rows.len() + of_ngrams + of_proposer as usize;
            let seconds = took.as_secs_f64() - f64::from(drafting);
            (self.exploration).record(rows.len(), tokens, seconds / self.step_cost.of(tokens));
            self.step_cost.record(tokens, seconds);
            self.run += usize::from(of_proposer > 0);
            if tokens == rows.len() {
                self.run = 0;
            }
        }
        if let Some(proposer) = &mut self.proposer {
            proposer.record_step(rows, response, self.step_cost.level());
        }
    }

    /// Learns from a row's output, before the request takes it in.
    pub fn record_row(
        &mut self,
        running: &mut RunningRequest,
        row: &Row,
        output: &RowOutput,
        cache: &mut DraftCache,
    ) {
        let (num_verified, num_accepted) = (output.num_verified(row), output.num_accepted());
        if num_verified > 0 {
            let counter = |outcome| counter!("shardline_guessed_tokens", "outcome" => outcome);
            counter("right").increment(num_accepted as u64);
            counter("wrong").increment((num_verified - num_accepted) as u64);
        }
        if let Some((proposer, draft)) = self.proposer.as_mut().zip(output.draft.as_ref()) {
            proposer.record_draft(&mut running.sequence, draft, output);
            // The proposer has computed every draft token but its last.
            let computed = num_accepted.min(draft.token_ids.len().saturating_sub(1));
            cache.fill(&running.block_table, row.end + computed);
        }
    }

    pub fn record_end(&mut self, sequence: &Sequence) {
        if let Some(proposer) = &mut self.proposer {
            proposer.record_end(sequence);
        }
    }
}
