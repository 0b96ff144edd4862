//! A step on the wire: how rows are packed into it, and how its response is taken apart.

use std::iter::{from_fn, zip};

use super::blocks::BlockPool;
use super::running::Running;
use super::sequence::RequestId;
use crate::pb;

#[derive(Default)]
pub struct Step {
    pub message: pb::StepRequest,
    /// The requests that start, or start again, in this step.
    pub started: Vec<RequestId>,
    /// The requests whose masks must follow the step, and their slots.
    pub masked: Vec<(RequestId, u32)>,
    /// Tokens of requests that are not yet streaming.
    pub prompt_tokens: usize,
    pub(super) rows: Vec<Row>,
}

pub struct Row {
    pub request: RequestId,
    pub slot: u32,
    /// The position after its last, without its guesses.
    pub end: usize,
    pub samples: bool,
    pub num_guesses: usize,
}

impl Step {
    /// Schedules a request's next `length` positions. The pool must have the blocks for them.
    pub(super) fn add_row(
        &mut self,
        running: &mut Running,
        length: usize,
        draft_tokens: Vec<u32>,
        pool: &mut BlockPool,
    ) {
        let (request, slot) = (running.sequence.id, running.slot);
        let message = &mut self.message;
        if !running.is_streaming() {
            self.prompt_tokens += length;
        }
        if !running.has_started() {
            self.started.push(request);
            message.admissions.push(running.sequence.admission(slot));
        }
        for _ in 0..running.blocks_short(length + draft_tokens.len()) {
            let block = pool.allocate().expect("the free blocks cover every gap");
            running.blocks.push(block);
        }
        let new_blocks = &running.blocks[running.num_blocks_sent..];
        running.num_blocks_sent = running.blocks.len();

        message.slots.push(slot);
        message.starts.push(running.num_scheduled as u32);
        message.lengths.push(length as u32);
        message.new_block_counts.push(new_blocks.len() as u32);
        message.new_blocks.extend(new_blocks);
        message.draft_counts.push(draft_tokens.len() as u32);
        message.draft_tokens.extend(&draft_tokens);

        running.num_scheduled += length;
        let samples = running.num_scheduled == running.length();
        running.num_unseen += usize::from(samples);
        running.rows_in_flight += 1;
        if samples && running.sequence.masked {
            self.masked.push((request, slot));
            message.awaits_masks = true;
        }
        self.rows.push(Row {
            request,
            slot,
            end: running.num_scheduled,
            samples,
            num_guesses: draft_tokens.len(),
        });
    }

    /// The tokens that it computes, guesses included.
    pub(super) fn num_tokens(&self) -> usize {
        self.message.lengths.iter().sum::<u32>() as usize + self.message.draft_tokens.len()
    }
}

type TopTokens = Vec<(u32, f32)>;

/// One row's part of a response.
pub struct Outcome {
    /// Each id, its log-probability and the likeliest alternatives.
    pub tokens: Vec<(u32, f32, TopTokens)>,
    pub prompt_logprobs: Vec<f32>,
    pub prompt_top: Vec<TopTokens>,
    pub failure: Option<String>,
}

impl Outcome {
    /// One for each of `rows`.
    pub fn split(response: &pb::StepResponse, rows: &[Row]) -> Vec<Self> {
        let mut sampled = zip(
            &response.slots,
            zip(&response.token_ids, &response.logprobs),
        )
        .peekable();
        let mut tops = response.top_tokens.iter().peekable();
        let outcome = |&Row { slot, .. }| {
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
            }
        };
        rows.iter().map(outcome).collect()
    }

    /// Whether it has as many tokens as `row` can give.
    pub fn fits(&self, row: &Row) -> bool {
        let fewest = usize::from(row.samples && self.failure.is_none());
        (fewest..=usize::from(row.samples) + row.num_guesses).contains(&self.tokens.len())
    }
}

fn pairs(top: &pb::TopTokens) -> TopTokens {
    zip(top.token_ids.iter().copied(), top.logprobs.iter().copied()).collect()
}
