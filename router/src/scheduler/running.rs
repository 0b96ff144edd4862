//! A request that holds a slot, and how far the shards have got with it.

use std::mem::take;

use super::blocks::BlockPool;
use super::prefix::PrefixId;
use super::row::{Row, RowOutput};
use super::sequence::{Sample, Sequence};

/// Invariant: `num_cached_blocks * block_size <= num_computed <= num_scheduled <= self.length()`.
pub struct RunningRequest {
    pub sequence: Sequence,
    pub slot: u32,
    pub block_table: Vec<u32>,
    /// How much of `block_table` the shards have. They learn of the request with its first row.
    pub num_blocks_sent: usize,
    /// Positions that are computed, or will be by the steps in flight.
    pub num_scheduled: usize,
    /// Tokens that the steps in flight will sample, not counting accepted draft tokens.
    pub num_placeholders: usize,
    pub rows_in_flight: usize,
    /// It has finished, failed or been cancelled, and stays only until its rows have returned.
    pub ended: bool,
    block_size: usize,
    num_computed: usize,
    /// How many of `block_table`'s blocks the prefix cache has, and the prefix that they make.
    num_cached_blocks: usize,
    prefix: PrefixId,
    /// Collects the prompt's log-probabilities and cache hits, which the next sample reports.
    next_sample: Sample,
}

impl RunningRequest {
    pub fn new(sequence: Sequence, slot: u32, block_size: usize) -> Self {
        Self {
            prefix: sequence.root(),
            sequence,
            slot,
            block_table: Vec::new(),
            num_blocks_sent: 0,
            num_scheduled: 0,
            num_placeholders: 0,
            rows_in_flight: 0,
            ended: false,
            block_size,
            num_computed: 0,
            num_cached_blocks: 0,
            next_sample: Sample::default(),
        }
    }

    pub fn has_started(&self) -> bool {
        self.num_blocks_sent > 0
    }

    /// Whether the request has only its latest token left to compute.
    pub fn is_decoding(&self) -> bool {
        self.has_started() && self.num_pending() == 1
    }

    /// Whether the request has used every grammar mask that is ready, counting the steps in flight.
    pub fn awaits_mask(&self) -> bool {
        let output_length = self.sequence.output_length() + self.num_placeholders;
        (self.sequence.masks_ready).is_some_and(|count| output_length >= count)
    }

    /// The tokens in the slot once the steps in flight have run.
    pub fn length(&self) -> usize {
        self.sequence.tokens.len() + self.num_placeholders
    }

    /// How many positions are ready to be scheduled.
    pub fn num_pending(&self) -> usize {
        if self.ended {
            return 0;
        }
        // The last token of the output is sampled, but never fed back.
        self.length().min(self.sequence.max_length - 1) - self.num_scheduled
    }

    /// How many more blocks the request needs for `length` more positions.
    pub fn blocks_needed(&self, length: usize) -> usize {
        let needed = (self.num_scheduled + length).div_ceil(self.block_size);
        needed.saturating_sub(self.block_table.len())
    }

    /// Skips the request's next tokens as far as the prefix cache has their blocks.
    pub fn skip_cached(&mut self, pool: &mut BlockPool) {
        if self.ended || self.num_cached_blocks < self.block_table.len() {
            return;
        }
        let ahead = (self.sequence.reusable_tokens()).chunks_exact(self.block_size);
        let hits: Vec<_> = (pool.find(self.prefix, ahead.skip(self.num_cached_blocks))).collect();
        for hit in hits {
            pool.share(hit.block);
            self.block_table.push(hit.block);
            self.prefix = hit.prefix;
            self.num_cached_blocks += 1;
            self.num_computed += self.block_size;
            self.num_scheduled += self.block_size;
            if !self.sequence.has_output() {
                self.next_sample.cached_tokens += self.block_size;
            }
        }
    }

    /// Whether `leader` is computing the very block that this request needs next.
    pub fn follows(&self, leader: &Self) -> bool {
        let end = self.num_scheduled + self.block_size;
        (leader.num_computed < end && end <= leader.num_scheduled && !leader.ended)
            && self.num_cached_blocks == self.block_table.len()
            && self.sequence.root() == leader.sequence.root()
            && (self.sequence.reusable_tokens().get(..end))
                .is_some_and(|tokens| leader.sequence.tokens.starts_with(tokens))
    }

    /// Applies the shards' output for one of the request's rows, and returns the new tokens.
    pub fn advance(&mut self, row: &Row, output: RowOutput) -> Vec<Sample> {
        let num_accepted = output.tokens.len().saturating_sub(1);
        if row.num_draft_tokens > 0 {
            self.sequence.proposer.record_accepted(num_accepted);
            self.num_scheduled += num_accepted;
            let counter =
                |outcome| metrics::counter!("shardline_guessed_tokens", "outcome" => outcome);
            counter("right").increment(num_accepted as u64);
            counter("wrong").increment((row.num_draft_tokens - num_accepted) as u64);
        }
        self.next_sample
            .prompt_logprobs
            .extend(output.prompt_logprobs);
        self.next_sample.prompt_top.extend(output.prompt_top);

        let mut samples = Vec::with_capacity(output.tokens.len());
        for (id, logprob, top) in output.tokens {
            let finish = self.sequence.push(id);
            samples.push(Sample {
                id,
                logprob,
                top,
                is_speculative: !samples.is_empty(),
                finish,
                ..take(&mut self.next_sample)
            });
            if finish.is_some() {
                self.ended = true;
                break;
            }
        }
        if output.failure.is_none() {
            // Accepted draft tokens may run past the token that ended the request.
            self.num_computed = (row.end + num_accepted).min(self.sequence.tokens.len());
        }
        samples
    }

    /// Adds the request's newly computed blocks to the prefix cache.
    pub fn cache_full_blocks(&mut self, pool: &mut BlockPool) {
        let computed = self.sequence.tokens[..self.num_computed].chunks_exact(self.block_size);
        for (tokens, &block) in computed.zip(&self.block_table).skip(self.num_cached_blocks) {
            self.prefix = pool.cache(self.prefix, tokens, block);
            self.num_cached_blocks += 1;
        }
    }
}
