//! Packs rows into the message of a step.

use super::cache::Cache;
use super::checkpoints::RowCheckpoints;
use super::embedded;
use super::row::Row;
use super::running::RunningRequest;
use super::sequence::RequestId;
use super::speculation::Draft;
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
    /// Schedules a request's next `length` positions. The pools must have the blocks for them.
    pub(super) fn add_row(
        &mut self,
        running: &mut RunningRequest,
        length: usize,
        draft: Draft,
        cache: &mut Cache,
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
        let max_draft_tokens = draft.max_tokens();
        running.allocate(length + max_draft_tokens, cache);
        if let Some(table) = &running.window_table {
            let new_blocks = table.starting_at(running.num_blocks_sent);
            (message.new_window_block_counts).push(new_blocks.len() as u32);
            message.new_window_blocks.extend(new_blocks);
        }
        let new_blocks = &running.block_table[running.num_blocks_sent..];
        running.num_blocks_sent = running.block_table.len();

        let start = running.num_scheduled;
        message.slots.push(slot);
        message.starts.push(start as u32);
        message.lengths.push(length as u32);
        message.new_block_counts.push(new_blocks.len() as u32);
        message.new_blocks.extend(new_blocks);
        let values = embedded::values_of(running.sequence.embedded(), start..start + length);
        if !values.is_empty() {
            message.embeddings.push(pb::RowEmbeddings { slot, values });
        }
        message.draft_counts.push(draft.tokens.len() as u32);
        message.draft_tokens.extend(&draft.tokens);
        let mut num_proposer_tokens = 0;
        if let Some(proposal) = draft.proposal {
            num_proposer_tokens = proposal.length as usize;
            // A later row of this step, which shares these blocks, then leaves them to this one.
            let end = proposal.start as usize + num_proposer_tokens;
            cache.drafts.fill(&running.block_table, end);
            message.proposals.push(proposal);
        }

        running.num_scheduled += length;
        let samples = running.num_scheduled == running.length();
        running.num_placeholders += usize::from(samples);
        running.rows_in_flight += 1;
        let awaits_mask = samples && running.sequence.masked;
        if awaits_mask {
            self.masked.push((request, slot));
            message.awaits_masks = true;
        }
        let checkpoints = running.plan_checkpoints(awaits_mask, cache);
        if let Some(first_state) = cache.first_checkpoint {
            self.add_checkpoints(slot, start, &checkpoints, first_state);
        }
        self.rows.push(Row {
            request,
            slot,
            end: running.num_scheduled,
            samples,
            max_draft_tokens,
            num_ngram_tokens: draft.tokens.len(),
            num_proposer_tokens,
            checkpoints,
        });
    }

    fn add_checkpoints(&mut self, slot: u32, start: usize, row: &RowCheckpoints, first_state: u32) {
        let message = |position: usize, checkpoint: u32| pb::Checkpoint {
            slot,
            position: position as u32,
            state: first_state + checkpoint,
        };
        let restore = row.restored.map(|checkpoint| message(start, checkpoint));
        self.message.restores.extend(restore);
        let saves = (row.saves.iter()).map(|save| message(save.position, save.checkpoint));
        self.message.saves.extend(saves);
    }

    /// How many tokens the step may compute, draft tokens included.
    pub(super) fn num_tokens(&self) -> usize {
        let draft_tokens: usize = self.rows.iter().map(|row| row.max_draft_tokens).sum();
        self.message.lengths.iter().sum::<u32>() as usize + draft_tokens
    }
}
