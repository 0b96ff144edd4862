//! A request that holds a slot, and how far the shards have got with it.

use std::mem::take;

use super::Capacity;
use super::branch_points::{BranchPoints, Worth};
use super::cache::Cache;
use super::checkpoints::{Checkpointer, RowCheckpoints};
use super::disk::LoadStage;
use super::embedded;
use super::prefix::PrefixId;
use super::row::{Row, RowOutput};
use super::sequence::{Sample, Sequence};
use super::window::WindowTable;

/// Invariant: `prefixes.len() * block_size <= num_computed <= num_scheduled <= self.length()`.
pub struct RunningRequest {
    pub sequence: Sequence,
    pub slot: u32,
    pub block_table: Vec<u32>,
    pub window_table: Option<WindowTable>,
    /// How much of `block_table` the shards have. They learn of the request with its first row.
    pub num_blocks_sent: usize,
    /// Positions that are computed, or will be by the steps in flight.
    pub num_scheduled: usize,
    /// Tokens that the steps in flight will sample, not counting accepted draft tokens.
    pub num_placeholders: usize,
    pub rows_in_flight: usize,
    /// It has finished, failed or been cancelled, and stays only until its rows have returned.
    pub ended: bool,
    /// The prefix that each of `block_table`'s blocks ends, as far as the prefix cache has them.
    pub prefixes: Vec<PrefixId>,
    pub branch_points: BranchPoints,
    pub load_stage: LoadStage,
    /// How many of `prefixes` have been queued for the disk.
    pub num_blocks_queued: usize,
    block_size: usize,
    num_computed: usize,
    checkpointer: Option<Checkpointer>,
    /// Collects the prompt's log-probabilities and cache hits, which the next sample reports.
    next_sample: Sample,
}

impl RunningRequest {
    pub fn new(sequence: Sequence, slot: u32, capacity: &Capacity) -> Self {
        Self {
            branch_points: sequence.branch_points(capacity),
            sequence,
            slot,
            block_table: Vec::new(),
            window_table: capacity.window.map(|(window, _)| WindowTable::new(window)),
            num_blocks_sent: 0,
            num_scheduled: 0,
            num_placeholders: 0,
            rows_in_flight: 0,
            ended: false,
            load_stage: LoadStage::Done,
            num_blocks_queued: 0,
            block_size: capacity.block_size,
            num_computed: 0,
            prefixes: Vec::new(),
            checkpointer: capacity.checkpoints.map(|_| Checkpointer::default()),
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

    /// The fewest positions that its next row may have, if it has one.
    pub fn least_row_length(&self) -> usize {
        let run = embedded::indivisible_at(self.sequence.embedded(), self.num_scheduled + 1);
        run.map_or(1, |run| run.end - self.num_scheduled)
    }

    /// How many more blocks the request needs for `length` more positions.
    pub fn blocks_needed(&self, length: usize) -> usize {
        let needed = (self.num_scheduled + length).div_ceil(self.block_size);
        needed.saturating_sub(self.block_table.len() + self.load_stage.num_blocks())
    }

    /// Takes the blocks for `length` more positions. The pools must have them.
    pub fn allocate(&mut self, length: usize, cache: &mut Cache) {
        for _ in 0..self.blocks_needed(length) {
            self.block_table.push(cache.allocate_block());
            if let Some(table) = &mut self.window_table {
                table.blocks.push_back(cache.window_blocks.allocate().0);
            }
        }
    }

    /// Chooses the checkpoints of the row that has just been scheduled.
    pub fn plan_checkpoints(&mut self, awaits_mask: bool, cache: &mut Cache) -> RowCheckpoints {
        // If its mask is late, the last token is computed again.
        let last = (self.num_scheduled - usize::from(awaits_mask)) / self.block_size;
        (self.checkpointer.as_mut()).map_or_else(RowCheckpoints::default, |checkpointer| {
            checkpointer.plan(last, &self.branch_points, &mut cache.checkpoints)
        })
    }

    /// Skips the request's next tokens as far as the prefix cache lets it resume.
    pub fn skip_cached(&mut self, cache: &mut Cache) {
        let point = self.prefixes.len();
        if self.ended || point < self.block_table.len() {
            return;
        }
        let end = self.sequence.reusable_tokens().len();
        let ahead = self.sequence.block_keys(end, self.block_size, point);
        let hit = cache.find(self.prefix(), point, ahead);
        if hit.num_matched > hit.prefixes.len() {
            self.branch_points.fork = Some(point + hit.num_matched);
        }
        let Some(&last) = hit.prefixes.last() else {
            return;
        };
        let num_skipped = hit.prefixes.len() * self.block_size;
        self.num_computed += num_skipped;
        self.num_scheduled += num_skipped;
        if !self.sequence.has_output() {
            self.next_sample.cached_tokens += num_skipped;
        }
        let blocks = hit.prefixes.iter().map(|&of| cache.blocks.share(of));
        self.block_table.extend(blocks);
        self.prefixes.extend(hit.prefixes);
        if let Some(table) = &mut self.window_table {
            table.resume(&self.prefixes, &mut cache.window_blocks);
        }
        if let Some(checkpointer) = &mut self.checkpointer {
            checkpointer.resume(self.prefixes.len(), last, &mut cache.checkpoints);
        }
        self.keep_last_point(cache);
        self.keep_lasting_points(cache);
    }

    /// Whether `leader` is computing the very block that this request needs next.
    pub fn follows(&self, leader: &Self) -> bool {
        let end = self.num_scheduled + self.block_size;
        (leader.num_computed < end && end <= leader.num_scheduled && !leader.ended)
            && self.prefixes.len() == self.block_table.len()
            && self.sequence.root() == leader.sequence.root()
            && (self.sequence.reusable_tokens().get(..end))
                .is_some_and(|tokens| leader.sequence.tokens.starts_with(tokens))
            && embedded::agree(self.sequence.embedded(), leader.sequence.embedded(), end)
    }

    /// Applies the shards' output for one of the request's rows, and returns the new tokens.
    pub fn advance(&mut self, row: &Row, output: RowOutput) -> Vec<Sample> {
        let num_accepted = output.num_accepted();
        self.num_scheduled += num_accepted;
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

    /// Adds the blocks and checkpoints that `row` has completed to the prefix cache.
    pub fn cache_computed(&mut self, row: &Row, cache: &mut Cache) {
        let num_cached = self.prefixes.len();
        let keys = (self.sequence).block_keys(self.num_computed, self.block_size, num_cached);
        for (key, &block) in keys.zip(&self.block_table[num_cached..]) {
            let prefix = cache.cache_block(self.prefix(), &key, block);
            self.prefixes.push(prefix);
            if let Some(table) = &self.window_table {
                table.cache(&self.prefixes, &mut cache.window_blocks);
                self.keep_last_point(cache);
            }
        }
        if let Some(checkpointer) = &mut self.checkpointer {
            checkpointer.cache(
                &row.checkpoints,
                &self.prefixes,
                self.block_size,
                &mut cache.checkpoints,
            );
        }
        if self.prefixes.len() > num_cached {
            self.keep_lasting_points(cache);
        }
    }

    /// Gives up the blocks behind the window. No row starts before `num_computed`, whether it is in
    /// flight or follows rejected draft tokens or a late mask.
    pub fn slide_window(&mut self, cache: &mut Cache) {
        if let Some(table) = &mut self.window_table {
            table.slide_to(self.num_computed, &mut cache.window_blocks);
        }
    }

    /// Gives up all that the request holds. It must have no row in flight.
    pub fn release(mut self, cache: &mut Cache) -> Sequence {
        cache.release_blocks(&self.block_table);
        cache.keep(&self.prefixes, Worth::Latest);
        if let Some(table) = self.window_table {
            (table.blocks.into_iter().rev()).for_each(|block| cache.window_blocks.release(block));
        }
        if let Some(checkpointer) = &mut self.checkpointer {
            checkpointer.release(&mut cache.checkpoints);
        }
        self.sequence
    }

    fn keep_last_point(&self, cache: &mut Cache) {
        if let Some(worth) = self.branch_points.worth(self.prefixes.len()) {
            cache.keep(&self.prefixes, worth);
        }
    }

    fn keep_lasting_points(&self, cache: &mut Cache) {
        for (point, worth) in self.branch_points.lasting() {
            cache.keep(self.prefixes.get(..point).unwrap_or_default(), worth);
        }
    }

    pub fn prefix(&self) -> PrefixId {
        (self.prefixes.last().copied()).unwrap_or_else(|| self.sequence.root())
    }
}
