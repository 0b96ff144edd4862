//! Sorts a step's (token, expert) pairs by expert, and divides the grouped GEMM into tasks.

use std::ops::Range;
use std::sync::Arc;

use super::MoeLayer;
use super::routing::TopkEntry;
use crate::ops::linear::MAX_TOKENS_PER_TASK;
use crate::ops::{Step, TaskOp, even_part};

/// Fetching and unpacking an expert takes about as long as multiplying this many pairs by it.
const READING_COST: usize = 4;

/// Consecutive pairs of one expert, which share one pass over its weights.
pub struct Chunk {
    pub expert: usize,
    pub pairs: Range<usize>,
    /// The chunk's interval in the prefix sum of all chunks' costs.
    cost: Range<usize>,
}

#[derive(Clone, Copy, Default)]
pub struct Pair {
    pub row: usize,
    pub chunk: usize,
}

#[derive(Default)]
pub struct SortedPairs {
    pub pairs: Vec<Pair>,
    /// The sorted index of each pair, as [rows, `top_k`].
    pub pairs_by_row: Vec<usize>,
    pub chunks: Vec<Chunk>,
    /// For each expert, while sorting: how many pairs it has, and then its next free one.
    cursors: Vec<usize>,
}

impl SortedPairs {
    /// A counting sort. `selected` has `top_k` entries for each row.
    fn sort(&mut self, selected: &[TopkEntry], top_k: usize, num_experts: usize) {
        self.cursors.clear();
        self.cursors.resize(num_experts, 0);
        for entry in selected {
            self.cursors[entry.expert as usize] += 1;
        }

        self.chunks.clear();
        self.pairs.clear();
        for (expert, cursor) in self.cursors.iter_mut().enumerate() {
            let count = std::mem::replace(cursor, self.pairs.len());
            let parts = count.div_ceil(MAX_TOKENS_PER_TASK);
            for part in 0..parts {
                let (start, chunk) = (self.pairs.len(), self.chunks.len());
                let end = start + even_part(count, part, parts).len();
                self.pairs.resize(end, Pair { row: 0, chunk });
                self.chunks.push(Chunk {
                    expert,
                    pairs: start..end,
                    cost: start + chunk * READING_COST..end + (chunk + 1) * READING_COST,
                });
            }
        }

        self.pairs_by_row.clear();
        for (index, entry) in selected.iter().enumerate() {
            let cursor = &mut self.cursors[entry.expert as usize];
            self.pairs[*cursor].row = index / top_k;
            self.pairs_by_row.push(*cursor);
            *cursor += 1;
        }
    }

    /// Divides the work into `tasks` parts of equal cost, and returns the chunks and tiles of part
    /// `task`. Tasks are counted before routing has run, so there cannot be one for each chunk.
    pub fn share(
        &self,
        task: usize,
        tasks: usize,
        tiles: impl Fn(&Chunk) -> usize,
    ) -> impl Iterator<Item = (&Chunk, Range<usize>)> {
        // Costs are multiplied by `tasks` here, which keeps the bounds integers.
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

pub struct Sort(pub Arc<MoeLayer>);

impl TaskOp for Sort {
    fn task_count(&self, _: &Step) -> usize {
        1
    }

    unsafe fn run(&self, step: &Step, _: usize) {
        let (weights, workspace) = (&self.0.weights, &self.0.workspace);
        // SAFETY: this operation writes no buffer.
        let selected = unsafe { workspace.selected.values(0..self.0.pairs(step)) };
        // SAFETY: this is the operation's only task, so nothing else runs.
        let sorted = unsafe { &mut *workspace.sorted.get() };
        sorted.sort(selected, weights.routing.top_k, weights.experts.len());
    }
}

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable;

    use super::*;

    #[test]
    fn the_tasks_cover_each_tile_of_each_selected_expert_once() {
        // Expert 2 is not selected, and expert 0 is by more rows than a chunk holds.
        let selected = (0..300).flat_map(|row| [0, [1, 3, 3, 4][row % 4]]);
        let selected: Vec<_> = selected
            .map(|expert| {
                let mut entry = TopkEntry::zeroed();
                entry.expert = expert;
                entry
            })
            .collect();
        let mut sorted = SortedPairs::default();
        sorted.sort(&selected, 2, 5);
        let experts: Vec<_> = sorted.chunks.iter().map(|chunk| chunk.expert).collect();
        assert_eq!(experts, [0, 0, 0, 1, 3, 3, 4]);

        let tiles = |chunk: &Chunk| 1 + 5 * chunk.expert;
        let each = |(chunk, tiles): (&Chunk, Range<usize>)| {
            let first_pair = chunk.pairs.start;
            tiles.map(move |tile| (first_pair, tile))
        };
        let whole = sorted.chunks.iter().map(|chunk| (chunk, 0..tiles(chunk)));
        let expected: Vec<_> = whole.flat_map(each).collect();
        for tasks in [1, 2, 7, 48, 1000] {
            let shares = (0..tasks).flat_map(|task| sorted.share(task, tasks, tiles));
            assert_eq!(shares.flat_map(each).collect::<Vec<_>>(), expected);
        }
    }
}
