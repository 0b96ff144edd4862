//! How a step's token budget is divided among the running requests.

use super::embedded::indivisible_at;
use super::speculation::{Draft, DraftBudget, StepSize};
use super::step::Step;
use super::{LoadStage, Scheduler};

impl Scheduler {
    /// Decodes come first, so that no prefill can stall them. Draft tokens get what is left after
    /// every decode has its one token, or half of that if prefills are waiting.
    pub(super) fn fill(&mut self, step: &mut Step, candidates: impl Iterator<Item = usize>) {
        let (mut decodes, prefills): (Vec<_>, Vec<_>) = candidates
            .filter(|&index| self.running[index].load_stage == LoadStage::Done)
            .filter(|&index| {
                self.running[index].num_pending() > 0 && !self.running[index].awaits_mask()
            })
            .partition(|&index| self.running[index].is_decoding());
        decodes.truncate(self.capacity.step_tokens);

        let mut room = self.capacity.step_tokens - decodes.len();
        if !prefills.is_empty() {
            room /= 2;
        }
        room = room.min(self.capacity.step_draft_tokens);
        let mut budget = self.draft_budget(&decodes, &prefills, room);
        for index in decodes {
            let longest = self.fit_window(index, 1 + room.min(self.capacity.row_draft_tokens));
            if longest == 0 {
                // Its last prefill is still in flight, and holds more than a window.
                continue;
            }
            let draft = (budget.as_mut())
                .map(|budget| self.plan_draft(index, longest - 1, budget))
                .unwrap_or_default();
            room -= draft.max_tokens();
            step.add_row(&mut self.running[index], 1, draft, &mut self.cache);
        }
        self.add_prefills(step, prefills);
    }

    /// `None` if no row of the step can have draft tokens.
    fn draft_budget(
        &mut self,
        decodes: &[usize],
        prefills: &[usize],
        room: usize,
    ) -> Option<DraftBudget> {
        let sequences = decodes.iter().map(|&index| &self.running[index].sequence);
        let candidates = sequences.filter(|sequence| !sequence.masked);
        let pending = prefills.iter().map(|&of| self.running[of].num_pending());
        let prompt_tokens = pending.sum::<usize>().min(self.chunk_sizer.prompt_tokens());
        let size = StepSize {
            requests: decodes.len() + prefills.len(),
            tokens: self.capacity.step_tokens.min(decodes.len() + prompt_tokens),
            candidates: candidates.clone().count(),
        };
        let may_draft = room > 0 && size.candidates > 0 && !self.speculator.take_plain_turn();
        may_draft.then(|| self.speculator.draft_budget(size, candidates))
    }

    fn plan_draft(&mut self, index: usize, room: usize, budget: &mut DraftBudget) -> Draft {
        let running = &self.running[index];
        let left_after_row = running.sequence.max_length - running.length() - 1;
        let limit = self.fit_blocks(index, 1 + room.min(left_after_row)) - 1;
        if limit == 0 || running.sequence.masked {
            return Draft::default();
        }
        (self.speculator).plan(&mut self.running[index], limit, budget, &self.cache.drafts)
    }

    /// How many of a decode's next `length` positions can have blocks that no other request needs.
    /// Draft tokens are not worth a preemption.
    fn fit_blocks(&self, index: usize, length: usize) -> usize {
        let running = &self.running[index];
        let own = running.blocks_needed(1);
        if running.blocks_needed(length) == own {
            return length;
        }
        let spare = (self.cache.blocks.num_free()).saturating_sub(self.blocks_needed());
        let end = (running.block_table.len() + own + spare) * self.capacity.block_size;
        length.min(end - running.num_scheduled)
    }

    /// The shortest prefills go first, so that a long one blocks no other. Half of the budget is
    /// reserved for the oldest, so that it does not starve.
    fn add_prefills(&mut self, step: &mut Step, mut prefills: Vec<usize>) {
        let Some(&oldest) = prefills.first() else {
            return;
        };
        let room = self.capacity.step_tokens - step.num_tokens();
        let mut budget = room.min(self.chunk_sizer.prompt_tokens());
        let mut reserved = self.running[oldest].num_pending().min(budget.div_ceil(2));
        prefills.sort_by_key(|&index| self.running[index].num_pending());
        for index in prefills {
            if index == oldest {
                reserved = 0;
            }
            let may_be_tiny = index == oldest || step.prompt_tokens == 0;
            let length = self.chunk_length(index, budget - reserved, may_be_tiny);
            let length = self.keep_images_whole(index, length, index == oldest);
            if length > 0 && !self.awaits_shared_block(index) {
                step.add_row(
                    &mut self.running[index],
                    length,
                    Draft::default(),
                    &mut self.cache,
                );
                budget = budget.saturating_sub(length);
            }
        }
    }

    /// A partial prefill ends on a block boundary, so that the prefix cache can share all of it.
    /// With `may_be_tiny`, a chunk that cannot reach a boundary takes the budget anyway.
    fn chunk_length(&self, index: usize, budget: usize, may_be_tiny: bool) -> usize {
        let running = &self.running[index];
        let budget = self.fit_window(index, budget.min(running.num_pending()));
        if running.num_pending() <= budget {
            return running.num_pending();
        }
        let past_edge = (running.num_scheduled + budget) % self.capacity.block_size;
        match budget.saturating_sub(past_edge) {
            0 if may_be_tiny => budget,
            length => length,
        }
    }

    /// Ends a chunk before an image that must be computed at once. If the chunk starts in that
    /// image, the oldest prefill takes all of it, over the budget, and the others wait.
    fn keep_images_whole(&self, index: usize, length: usize, is_oldest: bool) -> usize {
        let running = &self.running[index];
        let start = running.num_scheduled;
        match indivisible_at(running.sequence.embedded(), start + length) {
            Some(run) if run.start > start => run.start - start,
            Some(run) if is_oldest && length > 0 => run.end - start,
            Some(_) => 0,
            None => length,
        }
    }

    /// A request waits for a block that another is computing, so a shared prefix is computed once.
    fn awaits_shared_block(&self, index: usize) -> bool {
        let running = &self.running[index];
        self.capacity.prefix_caching && self.running.iter().any(|other| running.follows(other))
    }
}
