//! Where a later request is likely to part from this one's tokens.
//!
//! Keys and values let a request resume at any block. A recurrent state or a sliding window lets it
//! resume only where a checkpoint or the window's blocks were kept, and there is room for few.

use std::sync::Arc;

/// How many points of the grid there are to one that is kept longer.
const COARSE_GRID: usize = 8;

/// How long it pays to keep what lets a request resume at a point, relative to the others.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Worth {
    /// A point of the grid, which serves a shared prefix that ends just anywhere.
    #[default]
    Plain = 1,
    CoarseGrid = 2,
    MessageEnd = 4,
    /// How far a request has got. It resumes here after preemption, and so does a chat's next turn.
    Latest = 7,
    /// For the same prompt again, and for a next turn whose template drops this turn's thoughts.
    PromptEnd = 8,
    /// Two requests have parted here already.
    Fork = 16,
}

/// A point is a count of whole blocks.
pub struct BranchPoints {
    pub block_size: usize,
    pub grid_tokens: usize,
    pub prompt_length: usize,
    pub control_positions: Arc<[usize]>,
    /// Where the cached keys and values ended, if the request had to resume before that.
    pub fork: Option<usize>,
}

impl BranchPoints {
    pub fn worth(&self, point: usize) -> Option<Worth> {
        let block_of = |position: &usize| position / self.block_size;
        let ends_message = (self.control_positions).binary_search_by_key(&point, block_of);
        // The last token is always computed, so the same prompt resumes before it.
        let last = block_of(&(self.prompt_length - 1));
        let grid = (self.grid_tokens / self.block_size).max(1);
        if self.fork == Some(point) {
            Some(Worth::Fork)
        } else if (last..=block_of(&self.prompt_length)).contains(&point) {
            Some(Worth::PromptEnd)
        } else if ends_message.is_ok() {
            // What opens the answer may begin in the block before the last.
            Some(match point + 1 == last {
                true => Worth::PromptEnd,
                false => Worth::MessageEnd,
            })
        } else if point.is_multiple_of(grid * COARSE_GRID) {
            Some(Worth::CoarseGrid)
        } else {
            // Few requests part within an answer, and a long one would age the whole pool.
            (point < last && point.is_multiple_of(grid)).then_some(Worth::Plain)
        }
    }

    /// Whether the disk should let a request resume at a point. The end of a message counts only
    /// if the message has at least `min_blocks`, as a long system prompt does.
    pub fn is_worth_a_file(&self, point: usize, min_blocks: usize) -> bool {
        let grid = (self.grid_tokens / self.block_size).max(1);
        let ends_message = |point| self.worth(point) == Some(Worth::MessageEnd);
        let is_long = || !(point.saturating_sub(min_blocks) + 1..point).any(ends_message);
        self.worth(point) >= Some(Worth::PromptEnd)
            || point.is_multiple_of(grid * COARSE_GRID)
            || (ends_message(point) && is_long())
    }

    /// The points that must outlast the request, however long it runs, and their worth.
    pub fn lasting(&self) -> impl Iterator<Item = (usize, Worth)> {
        let end = self.prompt_length / self.block_size;
        let points = (end.saturating_sub(2)..=end).chain(self.fork);
        let with_worth = points.filter_map(|point| Some((point, self.worth(point)?)));
        with_worth.filter(|&(_, worth)| worth >= Worth::PromptEnd)
    }
}
