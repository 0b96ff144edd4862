//! The sorting of a step's slots by expert, and the division of their products into tasks.

use std::ops::Range;
use std::sync::{Arc, PoisonError};

use super::Layer;
use super::routing::Choice;
use crate::ops::linear::MAX_TOKENS_PER_TASK;
use crate::ops::{Step, TaskOp, even_part};

/// Fetching and unpacking an expert takes about as long as multiplying this many slots by it.
const READING_COST: usize = 4;

/// Neighbouring slots of one expert, which pass its weights together.
pub struct Chunk {
    pub expert: usize,
    pub slots: Range<usize>,
    /// Its place when the costs of all chunks are laid end to end.
    cost: Range<usize>,
}

#[derive(Clone, Copy, Default)]
pub struct Slot {
    pub row: usize,
    pub chunk: usize,
}

#[derive(Default)]
pub struct Groups {
    pub slots: Vec<Slot>,
    /// The slot of each choice of each row.
    pub slots_by_row: Vec<usize>,
    pub chunks: Vec<Chunk>,
    /// For each expert, while sorting: how many slots it has, and then its next free one.
    cursors: Vec<usize>,
}

impl Groups {
    /// A counting sort. `choices` has `chosen` entries for each row.
    fn sort(&mut self, choices: &[Choice], chosen: usize, experts: usize) {
        self.cursors.clear();
        self.cursors.resize(experts, 0);
        for choice in choices {
            self.cursors[choice.expert as usize] += 1;
        }

        self.chunks.clear();
        self.slots.clear();
        for (expert, cursor) in self.cursors.iter_mut().enumerate() {
            let count = std::mem::replace(cursor, self.slots.len());
            let parts = count.div_ceil(MAX_TOKENS_PER_TASK);
            for part in 0..parts {
                let (start, chunk) = (self.slots.len(), self.chunks.len());
                let end = start + even_part(count, part, parts).len();
                self.slots.resize(end, Slot { row: 0, chunk });
                self.chunks.push(Chunk {
                    expert,
                    slots: start..end,
                    cost: start + chunk * READING_COST..end + (chunk + 1) * READING_COST,
                });
            }
        }

        self.slots_by_row.clear();
        for (index, choice) in choices.iter().enumerate() {
            let cursor = &mut self.cursors[choice.expert as usize];
            self.slots[*cursor].row = index / chosen;
            self.slots_by_row.push(*cursor);
            *cursor += 1;
        }
    }

    /// The chunks that fall to one of `tasks` tasks of equal cost, each with the task's part of
    /// its `tiles`. Tasks are counted before any row has chosen, so they cannot follow the chunks.
    pub fn share(
        &self,
        task: usize,
        tasks: usize,
        tiles: impl Fn(&Chunk) -> usize,
    ) -> impl Iterator<Item = (&Chunk, Range<usize>)> {
        // Costs are multiplied by `tasks` here, which keeps the bounds whole.
        let total = self.chunks.last().map_or(0, |chunk| chunk.cost.end);
        let (from, to) = (task * total, (task + 1) * total);
        let first = (self.chunks).partition_point(|chunk| chunk.cost.end * tasks <= from);
        let touched = self.chunks[first..].iter();
        let touched = touched.take_while(move |chunk| chunk.cost.start * tasks < to);
        touched.map(move |chunk| {
            let (start, end) = (chunk.cost.start * tasks, chunk.cost.end * tasks);
            let tile = |at: usize| (at.clamp(start, end) - start) * tiles(chunk) / (end - start);
            (chunk, tile(from)..tile(to))
        })
    }
}

pub struct Sort(pub Arc<Layer>);

impl TaskOp for Sort {
    fn task_count(&self, _: &Step) -> usize {
        1
    }

    unsafe fn run(&self, step: &Step, _: usize) {
        let (experts, workspace) = (&self.0.experts, &self.0.workspace);
        // SAFETY: this operation writes no buffer.
        let choices = unsafe { workspace.choices.values(0..self.0.slots(step)) };
        let mut groups = (workspace.groups.write()).unwrap_or_else(PoisonError::into_inner);
        groups.sort(choices, experts.chosen, experts.all.len());
    }
}

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable;

    use super::*;

    #[test]
    fn the_tasks_cover_each_tile_of_each_chosen_expert_once() {
        // Expert 2 is not chosen, and expert 0 by more rows than a chunk holds.
        let choices = (0..300).flat_map(|row| [0, [1, 3, 3, 4][row % 4]]);
        let choices: Vec<_> = choices
            .map(|expert| {
                let mut choice = Choice::zeroed();
                choice.expert = expert;
                choice
            })
            .collect();
        let mut groups = Groups::default();
        groups.sort(&choices, 2, 5);
        let experts: Vec<_> = groups.chunks.iter().map(|chunk| chunk.expert).collect();
        assert_eq!(experts, [0, 0, 0, 1, 3, 3, 4]);

        let tiles = |chunk: &Chunk| 1 + 5 * chunk.expert;
        let each = |(chunk, tiles): (&Chunk, Range<usize>)| {
            let first_slot = chunk.slots.start;
            tiles.map(move |tile| (first_slot, tile))
        };
        let whole = groups.chunks.iter().map(|chunk| (chunk, 0..tiles(chunk)));
        let expected: Vec<_> = whole.flat_map(each).collect();
        for tasks in [1, 2, 7, 48, 1000] {
            let shares = (0..tasks).flat_map(|task| groups.share(task, tasks, tiles));
            assert_eq!(shares.flat_map(each).collect::<Vec<_>>(), expected);
        }
    }
}
