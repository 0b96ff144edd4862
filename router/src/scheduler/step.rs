//! Packs rows into the message of a step.

use super::blocks::BlockPool;
use super::row::Row;
use super::running::RunningRequest;
use super::sequence::RequestId;
use crate::pb;

#[derive(Default)]
pub struct Step {
    pub message: pb::StepRequest,
    /// The requests that start, or start again, in this step.
    pub started: Vec<RequestId>,
    /// The requests whose masks must follow the step, and their slots.
    pub masked: Vec<(RequestId, u32)>,
    /// The step's prefill tokens: those of requests that are not yet decoding.
    pub prompt_tokens: usize,
    pub(super) rows: Vec<Row>,
}

impl Step {
    /// Schedules a request's next `length` positions. The pool must have the blocks for them.
    pub(super) fn add_row(
        &mut self,
        running: &mut RunningRequest,
        length: usize,
        draft_tokens: Vec<u32>,
        pool: &mut BlockPool,
    ) {
        let (request, slot) = (running.sequence.id, running.slot);
        let message = &mut self.message;
        if !running.is_decoding() {
            self.prompt_tokens += length;
        }
        if !running.has_started() {
            self.started.push(request);
            message.admissions.push(running.sequence.admission(slot));
        }
        for _ in 0..running.blocks_needed(length + draft_tokens.len()) {
            let block = pool.allocate().expect("there are enough free blocks");
            running.block_table.push(block);
        }
        let new_blocks = &running.block_table[running.num_blocks_sent..];
        running.num_blocks_sent = running.block_table.len();

        message.slots.push(slot);
        message.starts.push(running.num_scheduled as u32);
        message.lengths.push(length as u32);
        message.new_block_counts.push(new_blocks.len() as u32);
        message.new_blocks.extend(new_blocks);
        message.draft_counts.push(draft_tokens.len() as u32);
        message.draft_tokens.extend(&draft_tokens);

        running.num_scheduled += length;
        let samples = running.num_scheduled == running.length();
        running.num_placeholders += usize::from(samples);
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
            num_draft_tokens: draft_tokens.len(),
        });
    }

    /// How many tokens the step computes, draft tokens included.
    pub(super) fn num_tokens(&self) -> usize {
        self.message.lengths.iter().sum::<u32>() as usize + self.message.draft_tokens.len()
    }
}
