//! One request's tokens, and how far the shards have got with them.

use std::sync::Arc;

use crate::pb;

pub type RequestId = u64;

/// A validated request. Its prompt is not empty, and prompt plus output fit in the cache.
#[derive(Clone, Debug, Default)]
pub struct Request {
    pub prompt: Vec<u32>,
    pub max_new_tokens: usize,
    pub eos_ids: Arc<[u32]>,
    pub sampling: pb::Sampling,
    pub top_n_tokens: u32,
    pub prompt_logprobs: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, utoipa::ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum FinishReason {
    Length,
    EosToken,
    /// Found in the text, which the scheduler never sees: to it, this is a cancellation.
    StopSequence,
}

/// A generated token.
#[derive(Debug)]
pub struct Sample {
    pub id: u32,
    pub logprob: f32,
    /// The likeliest ids and their log-probabilities, best first.
    pub top: Vec<(u32, f32)>,
    /// For each prompt token after the first. Comes with the first sample, if asked for.
    pub prompt_logprobs: Vec<f32>,
    pub finish: Option<FinishReason>,
}

/// The part of a request that survives preemption.
pub struct Sequence {
    pub id: RequestId,
    /// The prompt, then the output so far.
    pub tokens: Vec<u32>,
    prompt_length: usize,
    max_length: usize,
    eos_ids: Arc<[u32]>,
    sampling: pb::Sampling,
    top_n_tokens: u32,
    prompt_logprobs: bool,
}

impl Sequence {
    pub fn new(id: RequestId, request: Request) -> Self {
        Self {
            id,
            prompt_length: request.prompt.len(),
            max_length: request.prompt.len() + request.max_new_tokens,
            tokens: request.prompt,
            eos_ids: request.eos_ids,
            sampling: request.sampling,
            top_n_tokens: request.top_n_tokens,
            prompt_logprobs: request.prompt_logprobs,
        }
    }

    pub fn admission(&self, slot: u32) -> pb::Admission {
        pb::Admission {
            slot,
            token_ids: self.tokens.clone(),
            prompt_length: self.prompt_length as u32,
            sampling: Some(self.sampling.clone()),
            prompt_top_n_tokens: 0,
            top_n_tokens: self.top_n_tokens,
            // Once there is output, they have been reported.
            prompt_logprobs: self.prompt_logprobs && self.tokens.len() == self.prompt_length,
        }
    }

    /// Appends a generated token, and says whether it is the last.
    pub fn push(&mut self, token: u32) -> Option<FinishReason> {
        self.tokens.push(token);
        if self.tokens.len() == self.max_length {
            Some(FinishReason::Length)
        } else {
            self.eos_ids
                .contains(&token)
                .then_some(FinishReason::EosToken)
        }
    }
}

/// A sequence that holds a slot on the shards.
///
/// Invariant: `num_scheduled <= self.target() <= self.length()`.
pub struct Running {
    pub sequence: Sequence,
    pub slot: u32,
    pub blocks: Vec<u32>,
    /// Positions that are computed, or will be by the steps in flight.
    pub num_scheduled: usize,
    /// Tokens that the steps in flight will sample.
    pub num_unseen: usize,
    pub rows_in_flight: usize,
    /// It has finished, failed or been cancelled, and stays only until its rows have returned.
    pub ended: bool,
    pub prompt_logprobs: Vec<f32>,
}

impl Running {
    pub fn new(sequence: Sequence, slot: u32) -> Self {
        Self {
            sequence,
            slot,
            blocks: Vec::new(),
            num_scheduled: 0,
            num_unseen: 0,
            rows_in_flight: 0,
            ended: false,
            prompt_logprobs: Vec::new(),
        }
    }

    /// The tokens in the slot once the steps in flight have run.
    pub fn length(&self) -> usize {
        self.sequence.tokens.len() + self.num_unseen
    }

    /// The positions that are ready to be scheduled.
    pub fn gap(&self) -> usize {
        self.target() - self.num_scheduled
    }

    /// The blocks that it takes to close the gap.
    pub fn blocks_short(&self, block_size: usize) -> usize {
        self.target().div_ceil(block_size) - self.blocks.len()
    }

    fn target(&self) -> usize {
        if self.ended {
            return self.num_scheduled;
        }
        // The last token of the output is sampled, but never fed back.
        self.length().min(self.sequence.max_length - 1)
    }
}
