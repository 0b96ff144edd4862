//! Decides what each step computes. It does no I/O and reads no clock.
//!
//! There is no prefill phase and no decode phase. A request has tokens, some of them computed,
//! and each step spends a token budget on the rest. KV cache blocks are allocated as positions are
//! scheduled, or shared through the prefix cache. When they run out, the newest request is
//! preempted: it frees its blocks and is recomputed later.
//!
//! Layers with a sliding window have blocks of their own, and a recurrent state comes with the slot.
//! A slot, its blocks and its checkpoints belong to their request until every step that uses them
//! has returned.

mod branch_points;
mod budget;
mod cache;
mod checkpoints;
mod chunk_size;
mod disk;
mod embedded;
mod masking;
mod pool;
mod prefix;
mod row;
mod running;
mod sequence;
mod speculation;
mod step;
#[cfg(test)]
mod tests;
mod window;

use std::collections::VecDeque;
use std::mem::take;
use std::time::Duration;

use crate::pb;
use cache::Cache;
use chunk_size::ChunkSizer;
pub use disk::DiskPolicy;
use disk::{LoadStage, Transfers};
pub use embedded::{Digest, EmbeddedRun};
pub use pool::{PoolSize, Usage};
use row::{Row, RowOutput};
use running::RunningRequest;
use sequence::Sequence;
pub use sequence::{CRASHES_BEFORE_ISOLATION, FinishReason, Request, RequestId, Sample};
pub use speculation::ProposerInfo;
use speculation::Speculator;
pub use step::Step;
pub use window::Window;

/// What the shards can hold and compute.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    pub step_tokens: usize,
    /// The target duration of a step with prompt tokens, on a device where a full step is slow.
    pub step_time: Option<Duration>,
    pub steps_in_flight: usize,
    /// The most draft tokens that one request may have in a step, and that a step may have in all.
    pub row_draft_tokens: usize,
    pub step_draft_tokens: usize,
    /// Whether drafts have fixed prices, so that no measured time decides on them.
    pub always_draft: bool,
    /// The model in the shards that can propose draft tokens, if there is one.
    pub proposer: Option<ProposerInfo>,
    pub num_slots: usize,
    pub num_blocks: usize,
    pub block_size: usize,
    pub prefix_caching: bool,
    pub max_idle_blocks: usize,
    /// The pool of the layers with a sliding window, if they have their own.
    pub window: Option<(Window, PoolSize)>,
    /// Whether that pool is the whole KV cache, and the other blocks only name prefixes.
    pub all_layers_slide: bool,
    /// If the model has recurrent states, those that are no slot's own.
    pub checkpoints: Option<PoolSize>,
    /// Checkpoints are at most this far apart, while there is room for them.
    pub grid_tokens: usize,
    /// If the shards have a prefix cache on disk, what is worth keeping there.
    pub disk: Option<DiskPolicy>,
}

impl Capacity {
    /// How many tokens the KV cache has memory for.
    pub fn cache_tokens(&self) -> usize {
        let only_pool = self.window.filter(|_| self.all_layers_slide);
        only_pool.map_or(self.num_blocks, |(_, pool)| pool.size) * self.block_size
    }
}

/// What the scheduler holds at one moment.
pub struct Load {
    pub queued_requests: usize,
    pub running_requests: usize,
    /// The sum of the running requests' maximum lengths.
    pub max_running_tokens: usize,
    pub blocks: Usage,
    pub window_blocks: Usage,
    pub checkpoints: Usage,
}

/// A request's next token, or the shard's reason why it cannot go on.
pub type Update = (RequestId, Result<Sample, String>);

#[derive(Debug, thiserror::Error)]
#[error("answered with tokens that do not match the steps it was sent")]
pub struct UnexpectedResponse;

struct InFlight {
    rows: Vec<Row>,
    prompt_tokens: usize,
}

pub struct Scheduler {
    capacity: Capacity,
    /// `running` followed by `waiting` is in order of arrival, which is also the order of ids.
    running: Vec<RunningRequest>,
    waiting: VecDeque<Sequence>,
    in_flight: VecDeque<InFlight>,
    cache: Cache,
    chunk_sizer: ChunkSizer,
    speculator: Speculator,
    free_slots: Vec<u32>,
    /// The slots freed since the last step was sent. The next step reports them to the shards.
    released_slots: Vec<u32>,
    transfers: Transfers,
}

impl Scheduler {
    pub fn new(capacity: Capacity) -> Self {
        Self {
            capacity,
            running: Vec::new(),
            waiting: VecDeque::new(),
            in_flight: VecDeque::new(),
            cache: Cache::new(&capacity),
            chunk_sizer: ChunkSizer::new(capacity.step_time),
            speculator: Speculator::new(&capacity),
            free_slots: (0..capacity.num_slots as u32).rev().collect(),
            released_slots: Vec::new(),
            transfers: Transfers::default(),
        }
    }

    /// Queues a request. Ids must increase from call to call.
    pub fn add(&mut self, id: RequestId, request: Request, masked: bool) {
        self.waiting.push_back(Sequence::new(id, request, masked));
    }

    /// Drops a request, queued or running. Does nothing if it has ended already.
    pub fn cancel(&mut self, id: RequestId) {
        if let Some(index) = self.index_of(id) {
            self.running[index].ended = true;
            self.release_ended();
        } else {
            self.waiting.retain(|sequence| sequence.id != id);
        }
    }

    /// Plans the next step, if there is work and the shards may be sent one.
    pub fn schedule(&mut self) -> Option<Step> {
        if !self.may_send() {
            return None;
        }
        for running in &mut self.running {
            running.skip_cached(&mut self.cache);
        }
        while self.blocks_needed() > self.cache.blocks.num_free()
            || self.window_blocks_needed() > self.cache.window_blocks.num_free()
        {
            // Steps in flight may free blocks, and may be using those of the newest request.
            if !self.in_flight.is_empty() {
                return None;
            }
            self.preempt_newest();
        }
        while self.admit_oldest() {}
        self.cache.set_num_running(self.running.len());

        let mut step = Step::default();
        match (self.running.iter()).position(|of| of.sequence.may_be_poison()) {
            // A possible poison request runs alone, so that another crash can only be its fault.
            Some(index) if self.in_flight.is_empty() => self.fill(&mut step, index..=index),
            Some(_) => {}
            None => self.fill(&mut step, 0..self.running.len()),
        }
        if step.rows.is_empty() {
            return None;
        }
        if step.message.draft_tokens.is_empty() {
            step.message.draft_counts.clear();
        }
        step.message.released_slots = take(&mut self.released_slots);
        self.in_flight.push_back(InFlight {
            rows: take(&mut step.rows),
            prompt_tokens: step.prompt_tokens,
        });
        Some(step)
    }

    /// Applies the response to the oldest step in flight, whose duration was `took`. An error
    /// leaves the scheduler unchanged, and means that the shards cannot be trusted.
    pub fn complete(
        &mut self,
        response: &pb::StepResponse,
        took: Duration,
    ) -> Result<Vec<Update>, UnexpectedResponse> {
        let oldest = self.in_flight.front().ok_or(UnexpectedResponse)?;
        let outputs = RowOutput::split(response, &oldest.rows);
        let is_expected = |(row, output): (&Row, &RowOutput)| {
            output.fits(row) || self.running[self.owner(row)].ended
        };
        if !oldest.rows.iter().zip(&outputs).all(is_expected) {
            return Err(UnexpectedResponse);
        }

        let step = self.in_flight.pop_front().ok_or(UnexpectedResponse)?;
        self.chunk_sizer.record(step.prompt_tokens, took);
        (self.speculator).record_step(&step.rows, step.prompt_tokens > 0, response, took);
        let mut updates = Vec::with_capacity(step.rows.len());
        for (row, output) in step.rows.iter().zip(outputs) {
            let index = self.owner(row);
            let running = &mut self.running[index];
            running.rows_in_flight -= 1;
            running.num_placeholders -= usize::from(row.samples);
            // A row may have been sent before its request was known to have ended.
            if !running.ended {
                self.apply(index, row, output, &mut updates);
            }
            row.checkpoints.release(&mut self.cache.checkpoints);
        }
        self.release_ended();
        Ok(updates)
    }

    /// Forgets the shards' slots and cache, and queues every request again. Poison requests, which
    /// have crashed the shards while running alone, are dropped instead and returned.
    pub fn crash(&mut self) -> Vec<RequestId> {
        let lost = std::mem::replace(self, Self::new(self.capacity));
        let mut poison_requests = Vec::new();
        for mut running in lost.running.into_iter().filter(|running| !running.ended) {
            if running.rows_in_flight > 0 && running.sequence.may_be_poison() {
                poison_requests.push(running.sequence.id);
                continue;
            }
            if running.rows_in_flight > 0 {
                running.sequence.record_crash();
            }
            self.waiting.push_back(running.sequence);
        }
        self.waiting.extend(lost.waiting);
        poison_requests
    }

    /// Takes over the queue of a scheduler that has crashed.
    pub fn take_queue_from(&mut self, crashed: &mut Self) {
        self.waiting.append(&mut crashed.waiting);
    }

    pub fn load(&self) -> Load {
        let started = self.running.iter().filter(|running| running.has_started());
        let running_requests = started.clone().count();
        Load {
            queued_requests: self.waiting.len() + self.running.len() - running_requests,
            running_requests,
            max_running_tokens: started.map(|running| running.sequence.max_length).sum(),
            blocks: match self.capacity.all_layers_slide {
                true => self.cache.window_blocks.usage(),
                false => self.cache.blocks.usage(),
            },
            window_blocks: self.cache.window_blocks.usage(),
            checkpoints: self.cache.checkpoints.usage(),
        }
    }

    fn apply(&mut self, index: usize, row: &Row, output: RowOutput, updates: &mut Vec<Update>) {
        let running = &mut self.running[index];
        let failure = output.failure.clone();
        (self.speculator).record_row(running, row, &output, &mut self.cache.drafts);
        let samples = running.advance(row, output);
        updates.extend(samples.into_iter().map(|sample| (row.request, Ok(sample))));
        match failure {
            Some(failure) if !running.ended => {
                running.ended = true;
                updates.push((row.request, Err(failure)));
            }
            None if self.capacity.prefix_caching => running.cache_computed(row, &mut self.cache),
            _ => {}
        }
        running.slide_window(&mut self.cache);
        self.queue_save(index, false);
    }

    fn may_send(&self) -> bool {
        // A request's next position is unknown until its draft tokens have been verified. The
        // others wait with it, or they would split into two batches that each read all the weights.
        let holds_back_next = |step: &InFlight| {
            self.chunk_sizer.is_slow(step.prompt_tokens)
                || step.rows.iter().any(|row| row.max_draft_tokens > 0)
        };
        self.in_flight.len() < self.capacity.steps_in_flight
            && !self.in_flight.iter().any(holds_back_next)
    }

    /// Gives the head of the queue a slot, if there is room. Strict FIFO order prevents starvation.
    fn admit_oldest(&mut self) -> bool {
        let (Some(oldest), Some(&slot)) = (self.waiting.front(), self.free_slots.last()) else {
            return false;
        };
        let block_size = self.capacity.block_size;
        let keys = oldest.block_keys(oldest.reusable_tokens().len(), block_size, 0);
        let hit = self.cache.find(oldest.root(), 0, keys);
        let shared = (hit.prefixes.into_iter())
            .filter(|&prefix| self.cache.blocks.is_held(prefix))
            .count();
        let needed = oldest.tokens.len().div_ceil(block_size) - shared;
        // A spare block for each running request keeps the newcomer from being preempted at once.
        if self.blocks_needed() + self.running.len() + needed > self.cache.blocks.num_free()
            || !self.has_window_for(oldest)
        {
            return false;
        }
        self.free_slots.pop();
        let oldest = self.waiting.pop_front().expect("it was just looked at");
        let mut admitted = RunningRequest::new(oldest, slot, &self.capacity);
        admitted.skip_cached(&mut self.cache);
        admitted.load_stage = self.first_load_stage(&admitted);
        self.running.push(admitted);
        true
    }

    fn preempt_newest(&mut self) {
        let newest = self.running.len() - 1;
        if self.running[newest].has_started() {
            tracing::debug!("The KV cache is full; preempting the newest request");
            metrics::counter!("shardline_preemptions").increment(1);
        }
        let sequence = self.release(newest);
        self.waiting.push_front(sequence);
    }

    fn release_ended(&mut self) {
        for index in (0..self.running.len()).rev() {
            if self.running[index].ended && self.running[index].rows_in_flight == 0 {
                let sequence = self.release(index);
                self.speculator.record_end(&sequence);
            }
        }
    }

    fn release(&mut self, index: usize) -> Sequence {
        self.queue_save(index, true);
        let running = self.running.remove(index);
        if running.has_started() {
            self.released_slots.push(running.slot);
        }
        self.free_slots.push(running.slot);
        running.release(&mut self.cache)
    }

    /// How many more blocks the pending tokens of all running requests need.
    fn blocks_needed(&self) -> usize {
        (self.running.iter())
            .map(|running| running.blocks_needed(running.num_pending()))
            .sum()
    }

    fn index_of(&self, id: RequestId) -> Option<usize> {
        let found = self.running.binary_search_by_key(&id, |of| of.sequence.id);
        found.ok()
    }

    fn owner(&self, row: &Row) -> usize {
        self.index_of(row.request).expect("a row keeps its slot")
    }
}
