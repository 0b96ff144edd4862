//! The part of a request's state that survives preemption and a crash of the shards.

use std::borrow::Cow;
use std::sync::Arc;

use super::Capacity;
use super::branch_points::BranchPoints;
use super::embedded::{EmbeddedRun, block_key};
use super::prefix::PrefixId;
use super::speculation::Speculation;
use crate::pb;

pub type RequestId = u64;

/// A request that was in flight during this many crashes may be a poison request, one that crashes
/// the shards. It then runs alone, and one more crash fails it.
pub const CRASHES_BEFORE_ISOLATION: u32 = 2;
/// A request's crashes are forgotten once it has generated this many more tokens.
const TOKENS_TO_FORGET_CRASHES: usize = 8;

/// A validated request. Its prompt is not empty, and prompt plus output fit in the cache.
#[derive(Clone, Debug, Default)]
pub struct Request {
    pub prompt: Vec<u32>,
    /// Where the prompt has control tokens, in order. A chat's messages end at these.
    pub control_positions: Arc<[usize]>,
    pub embedded: Arc<[EmbeddedRun]>,
    /// Its LoRA adapter, from 1, or 0 for the base model.
    pub adapter: u32,
    pub max_new_tokens: usize,
    pub eos_ids: Arc<[u32]>,
    pub sampling: pb::Sampling,
    pub top_n_tokens: u32,
    pub prompt_logprobs: bool,
    pub prompt_top_n_tokens: u32,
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
#[derive(Debug, Default)]
pub struct Sample {
    pub id: u32,
    pub logprob: f32,
    /// The likeliest ids and their log-probabilities, best first.
    pub top: Vec<(u32, f32)>,
    /// If asked for, the first sample has an entry for each prompt token after the first.
    pub prompt_logprobs: Vec<f32>,
    /// The likeliest tokens at each of those positions, if asked for.
    pub prompt_top: Vec<Vec<(u32, f32)>>,
    /// How many prompt tokens the prefix cache had. Only the first sample has this.
    pub cached_tokens: usize,
    /// Whether an accepted draft token let this one be sampled in the same step as the one before.
    pub is_speculative: bool,
    pub finish: Option<FinishReason>,
}

pub struct Sequence {
    pub id: RequestId,
    /// The prompt, then the output so far.
    pub tokens: Vec<u32>,
    pub max_length: usize,
    /// Whether each sampled token needs a grammar's mask.
    pub masked: bool,
    /// If set, the number of masks computed so far, which limits the output's length.
    pub masks_ready: Option<usize>,
    pub speculation: Speculation,
    prompt_length: usize,
    /// The request, whose prompt has been moved to `tokens`.
    request: Request,
    num_crashes: u32,
    length_at_crash: usize,
}

impl Sequence {
    pub fn new(id: RequestId, mut request: Request, masked: bool) -> Self {
        let tokens = std::mem::take(&mut request.prompt);
        Self {
            id,
            prompt_length: tokens.len(),
            max_length: tokens.len() + request.max_new_tokens,
            tokens,
            masked,
            masks_ready: None,
            speculation: Speculation::default(),
            request,
            num_crashes: 0,
            length_at_crash: 0,
        }
    }

    pub fn admission(&self, slot: u32) -> pb::Admission {
        let scored = self.needs_prompt_logprobs();
        pb::Admission {
            slot,
            adapter: self.request.adapter,
            masked: self.masked,
            embedded_runs: self.embedded().iter().map(EmbeddedRun::message).collect(),
            token_ids: self.tokens.clone(),
            prompt_length: self.prompt_length as u32,
            sampling: Some(self.request.sampling.clone()),
            top_n_tokens: self.request.top_n_tokens,
            prompt_logprobs: scored,
            prompt_top_n_tokens: if scored {
                self.request.prompt_top_n_tokens
            } else {
                0
            },
        }
    }

    pub fn adapter(&self) -> u32 {
        self.request.adapter
    }

    pub fn embedded(&self) -> &[EmbeddedRun] {
        &self.request.embedded
    }

    /// The root of the prefix cache's tree for this request's adapter.
    pub fn root(&self) -> PrefixId {
        let adapter = self.request.adapter;
        PrefixId::Empty { adapter }
    }

    pub fn branch_points(&self, capacity: &Capacity) -> BranchPoints {
        BranchPoints {
            block_size: capacity.block_size,
            grid_tokens: capacity.grid_tokens,
            prompt_length: self.prompt_length,
            control_positions: Arc::clone(&self.request.control_positions),
            fork: None,
        }
    }

    pub fn output_length(&self) -> usize {
        self.tokens.len() - self.prompt_length
    }

    pub fn is_sampled(&self) -> bool {
        self.request.sampling.seed.is_some()
    }

    pub fn has_output(&self) -> bool {
        self.output_length() > 0
    }

    /// The tokens that need not be computed if the prefix cache has them. The cache holds no
    /// logits, so these exclude the last token, and all of a prompt that is to be scored.
    pub fn reusable_tokens(&self) -> &[u32] {
        if self.needs_prompt_logprobs() {
            return &[];
        }
        &self.tokens[..self.tokens.len() - 1]
    }

    /// The prefix cache's keys for the whole blocks before position `end`, from block `first` on.
    pub fn block_keys(
        &self,
        end: usize,
        block_size: usize,
        first: usize,
    ) -> impl Iterator<Item = Cow<'_, [u32]>> {
        let blocks = self.tokens[..end].chunks_exact(block_size).enumerate();
        (blocks.skip(first))
            .map(move |(index, tokens)| block_key(self.embedded(), index * block_size, tokens))
    }

    /// How many first blocks the prefix cache on disk may have. It knows them by token ids alone.
    pub fn max_disk_blocks(&self, block_size: usize) -> usize {
        (self.embedded().first()).map_or(usize::MAX, |run| run.positions.start / block_size)
    }

    /// Appends a generated token, and says whether it is the last.
    pub fn push(&mut self, token: u32) -> Option<FinishReason> {
        self.tokens.push(token);
        if self.tokens.len() >= self.length_at_crash + TOKENS_TO_FORGET_CRASHES {
            self.num_crashes = 0;
        }
        if self.tokens.len() == self.max_length {
            Some(FinishReason::Length)
        } else {
            (self.request.eos_ids.contains(&token)).then_some(FinishReason::EosToken)
        }
    }

    pub fn may_be_poison(&self) -> bool {
        self.num_crashes >= CRASHES_BEFORE_ISOLATION
    }

    pub fn record_crash(&mut self) {
        self.num_crashes += 1;
        self.length_at_crash = self.tokens.len();
    }

    fn needs_prompt_logprobs(&self) -> bool {
        // The first sample has reported them, so a preempted request does not need them again.
        self.request.prompt_logprobs && !self.has_output()
    }
}
