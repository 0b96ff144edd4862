//! One request's part of a step, and of the step's response.

use std::iter::{from_fn, zip};

use super::checkpoints::RowCheckpoints;
use super::sequence::RequestId;
use crate::pb;

pub struct Row {
    pub request: RequestId,
    pub slot: u32,
    /// One past the row's last position, not counting draft tokens.
    pub end: usize,
    pub samples: bool,
    /// The most draft tokens that it may have, and how many of them the router has sent.
    pub max_draft_tokens: usize,
    pub num_ngram_tokens: usize,
    /// How many of the request's tokens the shards' proposer computes before it drafts.
    pub num_proposer_tokens: usize,
    pub checkpoints: RowCheckpoints,
}

type TopTokens = Vec<(u32, f32)>;

/// One row's part of a response.
pub struct RowOutput {
    /// Each id, its log-probability and the likeliest alternatives.
    pub tokens: Vec<(u32, f32, TopTokens)>,
    pub prompt_logprobs: Vec<f32>,
    pub prompt_top: Vec<TopTokens>,
    pub failure: Option<String>,
    /// What the shards' proposer drafted.
    pub draft: Option<pb::Draft>,
}

impl RowOutput {
    /// Splits a response into an output for each of `rows`.
    pub fn split(response: &pb::StepResponse, rows: &[Row]) -> Vec<Self> {
        let mut sampled = zip(
            &response.slots,
            zip(&response.token_ids, &response.logprobs),
        )
        .peekable();
        let mut tops = response.top_tokens.iter().peekable();
        let output = |&Row { slot, .. }| {
            let tokens = from_fn(|| {
                let (_, (&id, &logprob)) = sampled.next_if(|&(&owner, _)| owner == slot)?;
                let top = tops.next_if(|top| top.slot == slot);
                Some((id, logprob, top.map(pairs).unwrap_or_default()))
            });
            let scores = || response.prompt_logprobs.iter().filter(|of| of.slot == slot);
            let failure = response.failures.iter().find(|of| of.slot == slot);
            Self {
                tokens: tokens.collect(),
                prompt_logprobs: scores().flat_map(|of| &of.logprobs).copied().collect(),
                prompt_top: scores().flat_map(|of| &of.top_tokens).map(pairs).collect(),
                failure: failure.map(|failure| failure.message.clone()),
                draft: response.drafts.iter().find(|of| of.slot == slot).cloned(),
            }
        };
        rows.iter().map(output).collect()
    }

    /// Whether `row` could have produced this number of tokens.
    pub fn fits(&self, row: &Row) -> bool {
        let fewest = usize::from(row.samples && self.failure.is_none());
        let most = usize::from(row.samples) + self.num_verified(row);
        self.num_verified(row) <= row.max_draft_tokens
            && (fewest..=most).contains(&self.tokens.len())
    }

    /// How many draft tokens were computed with `row`.
    pub fn num_verified(&self, row: &Row) -> usize {
        row.num_ngram_tokens + self.draft.as_ref().map_or(0, |of| of.num_verified as usize)
    }

    pub fn num_accepted(&self) -> usize {
        self.tokens.len().saturating_sub(1)
    }
}

fn pairs(top: &pb::TopTokens) -> TopTokens {
    zip(top.token_ids.iter().copied(), top.logprobs.iter().copied()).collect()
}
