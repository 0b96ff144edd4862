//! How a step's tokens are shared out among the running requests.

use super::Scheduler;
use super::step::Step;

impl Scheduler {
    /// Streams come first, so that no prompt can stall them, and their guesses take only what
    /// leaves room for every other stream.
    pub(super) fn fill(&mut self, step: &mut Step, candidates: impl Iterator<Item = usize>) {
        let (mut streams, prompts): (Vec<_>, Vec<_>) = candidates
            .filter(|&index| self.running[index].gap() > 0 && !self.running[index].awaits_mask())
            .partition(|&index| self.running[index].is_streaming());
        streams.truncate(self.capacity.step_tokens);

        let mut room = self.capacity.step_tokens - streams.len();
        if !prompts.is_empty() {
            room /= 2;
        }
        room = room.min(self.capacity.step_guesses);
        for index in streams {
            let draft_tokens = self.guess(index, room);
            room -= draft_tokens.len();
            step.add_row(&mut self.running[index], 1, draft_tokens, &mut self.blocks);
        }
        self.add_prompts(step, prompts);
    }

    fn guess(&self, index: usize, room: usize) -> Vec<u32> {
        let running = &self.running[index];
        let sequence = &running.sequence;
        let left_after_row = sequence.max_length - running.length() - 1;
        let limit = room.min(self.capacity.row_guesses).min(left_after_row);
        if limit == 0 || sequence.masked {
            return Vec::new();
        }
        let draft_tokens = (sequence.guesser).guess(&sequence.tokens, running.num_unseen, limit);
        // A guess is not worth a preemption.
        let extra = running.blocks_short(1 + draft_tokens.len()) - running.blocks_short(1);
        if extra > 0 && self.blocks_short() + extra > self.blocks.num_free() {
            return Vec::new();
        }
        draft_tokens
    }

    /// The shortest prompts go first, so that a long one holds nobody back. They leave half of the
    /// budget to the oldest, so that it does not starve.
    fn add_prompts(&mut self, step: &mut Step, mut prompts: Vec<usize>) {
        let Some(&oldest) = prompts.first() else {
            return;
        };
        let room = self.capacity.step_tokens - step.num_tokens();
        let mut budget = room.min(self.pace.prompt_tokens());
        let mut reserved = self.running[oldest].gap().min(budget.div_ceil(2));
        prompts.sort_by_key(|&index| self.running[index].gap());
        for index in prompts {
            if index == oldest {
                reserved = 0;
            }
            let may_be_tiny = index == oldest || step.prompt_tokens == 0;
            let length = self.chunk_length(index, budget - reserved, may_be_tiny);
            if length > 0 && !self.awaits_shared_block(index) {
                step.add_row(&mut self.running[index], length, vec![], &mut self.blocks);
                budget -= length;
            }
        }
    }

    /// A chunk that leaves some of its prompt ends with a block, where it can be shared.
    fn chunk_length(&self, index: usize, budget: usize, may_be_tiny: bool) -> usize {
        let running = &self.running[index];
        if running.gap() <= budget {
            return running.gap();
        }
        let past_edge = (running.num_scheduled + budget) % self.capacity.block_size;
        match budget.saturating_sub(past_edge) {
            0 if may_be_tiny => budget,
            length => length,
        }
    }

    /// Requests that arrive together with one prefix compute it once.
    fn awaits_shared_block(&self, index: usize) -> bool {
        let running = &self.running[index];
        self.capacity.prefix_caching && self.running.iter().any(|other| running.follows(other))
    }
}
