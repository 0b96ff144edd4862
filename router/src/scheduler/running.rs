//! A request that holds a slot, and how far the shards have got with it.

use std::mem::take;

use super::blocks::BlockPool;
use super::prefix::PrefixId;
use super::sequence::{Sample, Sequence};
use super::step::{Outcome, Row};

/// Invariant: `num_published * block_size <= num_computed <= num_scheduled <= self.length()`.
pub struct Running {
    pub sequence: Sequence,
    pub slot: u32,
    pub blocks: Vec<u32>,
    /// How many of `blocks` the shards know. They learn of the request with its first row.
    pub num_blocks_sent: usize,
    /// Positions that are computed, or will be by the steps in flight.
    pub num_scheduled: usize,
    /// Tokens that the steps in flight will sample, without those that guesses may add.
    pub num_unseen: usize,
    pub rows_in_flight: usize,
    /// It has finished, failed or been cancelled, and stays only until its rows have returned.
    pub ended: bool,
    block_size: usize,
    num_computed: usize,
    /// How many of `blocks` the prefix cache has, and the prefix that they make.
    num_published: usize,
    prefix: PrefixId,
    /// What is known about the prompt so far, to go out with the next sample.
    next_sample: Sample,
}

impl Running {
    pub fn new(sequence: Sequence, slot: u32, block_size: usize) -> Self {
        Self {
            prefix: sequence.root(),
            sequence,
            slot,
            blocks: Vec::new(),
            num_blocks_sent: 0,
            num_scheduled: 0,
            num_unseen: 0,
            rows_in_flight: 0,
            ended: false,
            block_size,
            num_computed: 0,
            num_published: 0,
            next_sample: Sample::default(),
        }
    }

    pub fn has_started(&self) -> bool {
        self.num_blocks_sent > 0
    }

    /// Whether it is past its prompt, and waits for one token at a time.
    pub fn is_streaming(&self) -> bool {
        self.has_started() && self.gap() == 1
    }

    /// Whether it has used all of its masks, counting the steps in flight.
    pub fn awaits_mask(&self) -> bool {
        let output_length = self.sequence.output_length() + self.num_unseen;
        (self.sequence.masks_ready).is_some_and(|count| output_length >= count)
    }

    /// The tokens in the slot once the steps in flight have run.
    pub fn length(&self) -> usize {
        self.sequence.tokens.len() + self.num_unseen
    }

    /// The positions that are ready to be scheduled.
    pub fn gap(&self) -> usize {
        if self.ended {
            return 0;
        }
        // The last token of the output is sampled, but never fed back.
        self.length().min(self.sequence.max_length - 1) - self.num_scheduled
    }

    /// The blocks that it lacks for `length` more positions.
    pub fn blocks_short(&self, length: usize) -> usize {
        let needed = (self.num_scheduled + length).div_ceil(self.block_size);
        needed.saturating_sub(self.blocks.len())
    }

    /// Takes over the computed blocks that hold its next tokens.
    pub fn skip_cached(&mut self, pool: &mut BlockPool) {
        if self.ended || self.num_published < self.blocks.len() {
            return;
        }
        let ahead = self.sequence.skippable().chunks_exact(self.block_size);
        let hits: Vec<_> = (pool.find(self.prefix, ahead.skip(self.num_published))).collect();
        for hit in hits {
            pool.share(hit.block);
            self.blocks.push(hit.block);
            self.prefix = hit.prefix;
            self.num_published += 1;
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
            && self.num_published == self.blocks.len()
            && self.sequence.root() == leader.sequence.root()
            && (self.sequence.skippable().get(..end))
                .is_some_and(|tokens| leader.sequence.tokens.starts_with(tokens))
    }

    /// Takes in what the shards made of one of its rows, and returns the new tokens.
    pub fn advance(&mut self, row: &Row, outcome: Outcome) -> Vec<Sample> {
        let num_right = outcome.tokens.len().saturating_sub(1);
        if row.num_guesses > 0 {
            self.sequence.guesser.learn(num_right);
            self.num_scheduled += num_right;
            let guessed =
                |outcome| metrics::counter!("shardline_guessed_tokens", "outcome" => outcome);
            guessed("right").increment(num_right as u64);
            guessed("wrong").increment((row.num_guesses - num_right) as u64);
        }
        self.next_sample
            .prompt_logprobs
            .extend(outcome.prompt_logprobs);
        self.next_sample.prompt_top.extend(outcome.prompt_top);

        let mut samples = Vec::with_capacity(outcome.tokens.len());
        for (id, logprob, top) in outcome.tokens {
            let finish = self.sequence.push(id);
            samples.push(Sample {
                id,
                logprob,
                top,
                guessed: !samples.is_empty(),
                finish,
                ..take(&mut self.next_sample)
            });
            if finish.is_some() {
                self.ended = true;
                break;
            }
        }
        if outcome.failure.is_none() {
            // Right guesses may go on past the end.
            self.num_computed = (row.end + num_right).min(self.sequence.tokens.len());
        }
        samples
    }

    /// Offers its newly computed blocks to the prefix cache.
    pub fn publish(&mut self, pool: &mut BlockPool) {
        let computed = self.sequence.tokens[..self.num_computed].chunks_exact(self.block_size);
        for (tokens, &block) in computed.zip(&self.blocks).skip(self.num_published) {
            self.prefix = pool.publish(self.prefix, tokens, block);
            self.num_published += 1;
        }
    }
}
