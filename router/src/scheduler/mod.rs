//! Decides what each step computes. It does no I/O and reads no clock.
//!
//! There is no prefill phase and no decode phase. A request has tokens, some of them computed,
//! and each step spends a token budget on closing that gap. Blocks are taken as positions are
//! scheduled, or shared with requests that began alike. When they run out, the newest request
//! gives up its own and is computed again later.
//!
//! A slot and its blocks belong to their request until every step that uses them has returned.

mod blocks;
mod budget;
mod guess;
mod masking;
mod pace;
mod prefix;
mod running;
mod sequence;
mod step;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::mem::take;
use std::time::Duration;

use crate::pb;
use blocks::BlockPool;
use pace::Pace;
use running::Running;
use sequence::Sequence;
pub use sequence::{CRASHES_TO_SUSPECT, FinishReason, Request, RequestId, Sample};
pub use step::Step;
use step::{Outcome, Row};

/// What the shards can hold and compute.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    pub step_tokens: usize,
    /// How long a step with prompts should take, where a full one would be slow.
    pub step_time: Option<Duration>,
    pub steps_in_flight: usize,
    /// The most guesses in a row, and in a step.
    pub row_guesses: usize,
    pub step_guesses: usize,
    pub num_slots: usize,
    pub num_blocks: usize,
    pub block_size: usize,
    pub prefix_caching: bool,
    pub max_idle_blocks: usize,
}

#[cfg(test)]
impl Capacity {
    pub const ROOMY: Self = Self {
        step_tokens: 8,
        step_time: None,
        steps_in_flight: 1,
        row_guesses: 0,
        step_guesses: 0,
        num_slots: 4,
        num_blocks: 64,
        block_size: 4,
        prefix_caching: true,
        max_idle_blocks: 64,
    };
}

/// What the scheduler holds at one moment.
pub struct Load {
    pub queued_requests: usize,
    pub running_requests: usize,
    /// The length that the running requests may grow to, in all.
    pub max_running_tokens: usize,
    pub held_blocks: usize,
    pub idle_blocks: usize,
    pub empty_blocks: usize,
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
    running: Vec<Running>,
    waiting: VecDeque<Sequence>,
    in_flight: VecDeque<InFlight>,
    blocks: BlockPool,
    pace: Pace,
    free_slots: Vec<u32>,
    /// Freed since the last step was sent. The next one tells the shards.
    released_slots: Vec<u32>,
}

impl Scheduler {
    pub fn new(capacity: Capacity) -> Self {
        Self {
            capacity,
            running: Vec::new(),
            waiting: VecDeque::new(),
            in_flight: VecDeque::new(),
            blocks: BlockPool::new(capacity.num_blocks, capacity.max_idle_blocks),
            pace: Pace::new(capacity.step_time),
            free_slots: (0..capacity.num_slots as u32).rev().collect(),
            released_slots: Vec::new(),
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
            running.skip_cached(&mut self.blocks);
        }
        while self.blocks_short() > self.blocks.num_free() {
            // Steps in flight may free blocks, and may be using those of the newest request.
            if !self.in_flight.is_empty() {
                return None;
            }
            self.preempt_newest();
        }
        while self.admit_oldest() {}

        let mut step = Step::default();
        match self.running.iter().position(|of| of.sequence.is_suspect()) {
            // It runs alone, so that another crash can be nobody else's fault.
            Some(suspect) if self.in_flight.is_empty() => self.fill(&mut step, suspect..=suspect),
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

    /// Takes in the response to the oldest step in flight, which the shards `took` so long to
    /// compute. An error changes nothing, and means that the shards cannot be trusted.
    pub fn complete(
        &mut self,
        response: &pb::StepResponse,
        took: Duration,
    ) -> Result<Vec<Update>, UnexpectedResponse> {
        let oldest = self.in_flight.front().ok_or(UnexpectedResponse)?;
        let outcomes = Outcome::split(response, &oldest.rows);
        let is_expected = |(row, outcome): (&Row, &Outcome)| {
            outcome.fits(row) || self.running[self.owner(row)].ended
        };
        if !oldest.rows.iter().zip(&outcomes).all(is_expected) {
            return Err(UnexpectedResponse);
        }

        let step = self.in_flight.pop_front().ok_or(UnexpectedResponse)?;
        self.pace.record(step.prompt_tokens, took);
        let mut updates = Vec::with_capacity(step.rows.len());
        for (row, outcome) in step.rows.iter().zip(outcomes) {
            let index = self.owner(row);
            let running = &mut self.running[index];
            running.rows_in_flight -= 1;
            running.num_unseen -= usize::from(row.samples);
            if running.ended {
                // This row was sent before the end was known.
                continue;
            }
            let failure = outcome.failure.clone();
            let samples = running.advance(row, outcome);
            updates.extend(samples.into_iter().map(|sample| (row.request, Ok(sample))));
            if let Some(failure) = failure.filter(|_| !running.ended) {
                running.ended = true;
                updates.push((row.request, Err(failure)));
            } else if self.capacity.prefix_caching {
                running.publish(&mut self.blocks);
            }
        }
        self.release_ended();
        Ok(updates)
    }

    /// Forgets all that the shards held, and queues every request again. Returns the ones that it
    /// drops instead, because the shards were lost on them once too often.
    pub fn crash(&mut self) -> Vec<RequestId> {
        let lost = std::mem::replace(self, Self::new(self.capacity));
        let mut culprits = Vec::new();
        for mut running in lost.running.into_iter().filter(|running| !running.ended) {
            if running.rows_in_flight > 0 && running.sequence.is_suspect() {
                culprits.push(running.sequence.id);
                continue;
            }
            if running.rows_in_flight > 0 {
                running.sequence.note_crash();
            }
            self.waiting.push_back(running.sequence);
        }
        self.waiting.extend(lost.waiting);
        culprits
    }

    /// Takes over the queue of a scheduler that has crashed.
    pub fn succeed(&mut self, crashed: &mut Self) {
        self.waiting.append(&mut crashed.waiting);
    }

    pub fn load(&self) -> Load {
        let started = self.running.iter().filter(|running| running.has_started());
        let running_requests = started.clone().count();
        let (free, idle) = (self.blocks.num_free(), self.blocks.num_idle());
        Load {
            queued_requests: self.waiting.len() + self.running.len() - running_requests,
            running_requests,
            max_running_tokens: started.map(|running| running.sequence.max_length).sum(),
            held_blocks: self.capacity.num_blocks - free,
            idle_blocks: idle,
            empty_blocks: free - idle,
        }
    }

    fn may_send(&self) -> bool {
        // Where a row with guesses ends is known only once it has returned. The other requests
        // wait with it, or they would fall into two batches that each read all the weights.
        let holds_back_next = |step: &InFlight| {
            self.pace.is_slow(step.prompt_tokens) || step.rows.iter().any(|row| row.num_guesses > 0)
        };
        self.in_flight.len() < self.capacity.steps_in_flight
            && !self.in_flight.iter().any(holds_back_next)
    }

    /// Gives the head of the queue a slot, if there is room. Nobody overtakes it, so nobody starves.
    fn admit_oldest(&mut self) -> bool {
        let (Some(oldest), Some(&slot)) = (self.waiting.front(), self.free_slots.last()) else {
            return false;
        };
        let block_size = self.capacity.block_size;
        let skippable = oldest.skippable().chunks_exact(block_size);
        let hits = self.blocks.find(oldest.root(), skippable);
        let shared = hits.filter(|hit| self.blocks.is_held(hit.block)).count();
        let needed = oldest.tokens.len().div_ceil(block_size) - shared;
        // A spare block for each running request keeps the newcomer from being preempted at once.
        if self.blocks_short() + self.running.len() + needed > self.blocks.num_free() {
            return false;
        }
        self.free_slots.pop();
        let oldest = self.waiting.pop_front().expect("it was just looked at");
        let mut admitted = Running::new(oldest, slot, block_size);
        admitted.skip_cached(&mut self.blocks);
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
                self.release(index);
            }
        }
    }

    fn release(&mut self, index: usize) -> Sequence {
        let running = self.running.remove(index);
        if running.has_started() {
            self.released_slots.push(running.slot);
        }
        self.free_slots.push(running.slot);
        self.blocks.release(running.blocks);
        running.sequence
    }

    /// The blocks that it takes to close every gap.
    fn blocks_short(&self) -> usize {
        (self.running.iter())
            .map(|running| running.blocks_short(running.gap()))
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
