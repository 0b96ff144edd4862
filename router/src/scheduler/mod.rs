//! Decides what each step computes. It does no I/O and reads no clock.
//!
//! There is no prefill phase and no decode phase. A request has tokens, some of them computed,
//! and each step spends a token budget on closing that gap. Blocks are taken as positions are
//! scheduled; when they run out, the newest request gives up its own and is computed again later.
//!
//! A slot and its blocks belong to their request until every step that uses them has returned.

mod blocks;
mod sequence;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::mem::take;

use crate::pb;
use blocks::BlockAllocator;
pub use sequence::{FinishReason, Request, RequestId, Sample};
use sequence::{Running, Sequence};

/// What the shards can hold and compute.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    pub step_tokens: usize,
    pub steps_in_flight: usize,
    pub num_slots: usize,
    pub num_blocks: usize,
    pub block_size: usize,
}

#[derive(Default)]
pub struct Step {
    pub message: pb::StepRequest,
    /// The requests that start, or start again, in this step.
    pub admitted: Vec<RequestId>,
    rows: Vec<Row>,
}

struct Row {
    request: RequestId,
    samples: bool,
}

/// A request's next token, or the shard's reason why it cannot go on.
pub type Update = (RequestId, Result<Sample, String>);

#[derive(Debug, thiserror::Error)]
#[error("answered with tokens that do not match the steps it was sent")]
pub struct UnexpectedResponse;

pub struct Scheduler {
    capacity: Capacity,
    /// `running` followed by `waiting` is in order of arrival, which is also the order of ids.
    running: Vec<Running>,
    waiting: VecDeque<Sequence>,
    in_flight: VecDeque<Vec<Row>>,
    blocks: BlockAllocator,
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
            blocks: BlockAllocator::new(capacity.num_blocks),
            free_slots: (0..capacity.num_slots as u32).rev().collect(),
            released_slots: Vec::new(),
        }
    }

    /// Queues a request. Ids must increase from call to call.
    pub fn add(&mut self, id: RequestId, request: Request) {
        self.waiting.push_back(Sequence::new(id, request));
    }

    /// Drops a request, queued or running. Does nothing if it has ended already.
    pub fn cancel(&mut self, id: RequestId) {
        if let Some(running) = find(&mut self.running, id) {
            running.ended = true;
            self.release_ended();
        } else {
            self.waiting.retain(|sequence| sequence.id != id);
        }
    }

    /// Plans the next step, if there is work and the shards may be sent one.
    pub fn schedule(&mut self) -> Option<Step> {
        if self.in_flight.len() == self.capacity.steps_in_flight {
            return None;
        }
        while self.blocks_short() > self.blocks.num_free() {
            // Steps in flight may free blocks, and may be using those of the newest request.
            if !self.in_flight.is_empty() {
                return None;
            }
            self.preempt_newest();
        }

        let mut step = Step::default();
        let mut budget = self.capacity.step_tokens;
        // Streams first, so that no prompt can stall them.
        let (streams, prompts): (Vec<_>, Vec<_>) =
            (0..self.running.len()).partition(|&index| self.running[index].gap() == 1);
        for index in streams.into_iter().chain(prompts) {
            budget -= self.add_row(&mut step, index, budget);
        }
        while budget > 0 && self.admit_oldest(&mut step) {
            budget -= self.add_row(&mut step, self.running.len() - 1, budget);
        }

        if step.rows.is_empty() {
            return None;
        }
        step.message.released_slots = take(&mut self.released_slots);
        self.in_flight.push_back(take(&mut step.rows));
        Some(step)
    }

    /// Takes in the response to the oldest step in flight. After an error the scheduler no longer
    /// agrees with the shards, and must be replaced.
    pub fn complete(
        &mut self,
        response: pb::StepResponse,
    ) -> Result<Vec<Update>, UnexpectedResponse> {
        let rows = self.in_flight.pop_front().ok_or(UnexpectedResponse)?;
        let mut updates = Vec::with_capacity(rows.len());
        let mut sampled = (response.slots.iter())
            .zip(response.token_ids.iter().zip(&response.logprobs))
            .peekable();

        for row in rows {
            let running = find(&mut self.running, row.request).expect("a row keeps its slot");
            let slot = running.slot;
            running.rows_in_flight -= 1;
            running.num_unseen -= usize::from(row.samples);
            let token = sampled.next_if(|&(&owner, _)| owner == slot);
            if running.ended {
                // This row was sent before the end was known.
                continue;
            }
            if let Some(failure) = response.failures.iter().find(|of| of.slot == slot) {
                running.ended = true;
                updates.push((row.request, Err(failure.message.clone())));
                continue;
            }
            if token.is_some() != row.samples {
                return Err(UnexpectedResponse);
            }
            if let Some(chunk) = response.prompt_logprobs.iter().find(|of| of.slot == slot) {
                running.prompt_logprobs.extend(&chunk.logprobs);
            }
            if let Some((_, (&id, &logprob))) = token {
                let sample = Sample {
                    id,
                    logprob,
                    top: top_tokens(&response, slot),
                    prompt_logprobs: take(&mut running.prompt_logprobs),
                    finish: running.sequence.push(id),
                };
                running.ended = sample.finish.is_some();
                updates.push((row.request, Ok(sample)));
            }
        }
        self.release_ended();
        Ok(updates)
    }

    /// Schedules as much of a request's gap as the budget allows, and returns how much that was.
    fn add_row(&mut self, step: &mut Step, index: usize, budget: usize) -> usize {
        let running = &mut self.running[index];
        let (start, length) = (running.num_scheduled, running.gap().min(budget));
        if length == 0 {
            return 0;
        }
        let num_held = running.blocks.len();
        running
            .blocks
            .resize_with((start + length).div_ceil(self.capacity.block_size), || {
                self.blocks
                    .allocate()
                    .expect("the free blocks cover every gap")
            });
        let new_blocks = &running.blocks[num_held..];

        step.message.slots.push(running.slot);
        step.message.starts.push(start as u32);
        step.message.lengths.push(length as u32);
        step.message.new_block_counts.push(new_blocks.len() as u32);
        step.message.new_blocks.extend(new_blocks);

        let samples = start + length == running.length();
        step.rows.push(Row {
            request: running.sequence.id,
            samples,
        });
        running.num_scheduled += length;
        running.num_unseen += usize::from(samples);
        running.rows_in_flight += 1;
        length
    }

    /// Gives the head of the queue a slot, if there is room. Nobody overtakes it, so nobody starves.
    fn admit_oldest(&mut self, step: &mut Step) -> bool {
        let Some(oldest) = self.waiting.front() else {
            return false;
        };
        // A spare block for each running request keeps the newcomer from being preempted at once.
        let reserved = self.blocks_short() + self.running.len();
        let needed = oldest.tokens.len().div_ceil(self.capacity.block_size);
        if reserved + needed > self.blocks.num_free() {
            return false;
        }
        let Some(slot) = self.free_slots.pop() else {
            return false;
        };
        step.admitted.push(oldest.id);
        step.message.admissions.push(oldest.admission(slot));
        let admitted = self
            .waiting
            .pop_front()
            .map(|oldest| Running::new(oldest, slot));
        self.running.extend(admitted);
        true
    }

    fn preempt_newest(&mut self) {
        let sequence = self.release(self.running.len() - 1);
        tracing::debug!("The KV cache is full; preempting request {}", sequence.id);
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
        self.blocks.free(running.blocks);
        self.free_slots.push(running.slot);
        self.released_slots.push(running.slot);
        running.sequence
    }

    fn blocks_short(&self) -> usize {
        let block_size = self.capacity.block_size;
        self.running
            .iter()
            .map(|running| running.blocks_short(block_size))
            .sum()
    }
}

fn find(running: &mut [Running], id: RequestId) -> Option<&mut Running> {
    let index = running.binary_search_by_key(&id, |running| running.sequence.id);
    Some(&mut running[index.ok()?])
}

fn top_tokens(response: &pb::StepResponse, slot: u32) -> Vec<(u32, f32)> {
    (response.top_tokens.iter())
        .filter(|top| top.slot == slot)
        .flat_map(|top| std::iter::zip(&top.token_ids, &top.logprobs))
        .map(|(&id, &logprob)| (id, logprob))
        .collect()
}
