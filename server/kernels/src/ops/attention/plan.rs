//! The division of a step's attention into tasks.

use std::ops::Range;

use crate::batch::Batch;
use crate::ops::Step;

/// Positions in a segment.
pub const SEGMENT: usize = 256;

/// Tokens of a span that share one pass over its keys and values.
const TOKENS_PER_PIECE: usize = 6;

/// Segments of a step that can be tasks of their own.
pub const MAX_SHARED_SEGMENTS: usize = 1024;

/// How a step's tokens are divided. A task is one piece for one KV head.
pub struct Plan {
    pub pieces: Vec<Piece>,
    /// For each token whose segments are shared, the slot of its first one among the partials.
    pub first_slots: Vec<Option<usize>>,
}

pub struct Piece {
    pub span: usize,
    pub first_row: usize,
    pub positions: Range<usize>,
    pub segments: Range<usize>,
}

impl Plan {
    fn new(batch: &Batch, threads: usize) -> Self {
        let few_tasks = threads > 1 && batch.spans().len() < 2 * threads;
        let mut pieces = Vec::new();
        let mut first_slots = vec![None; batch.tokens().len()];
        let (mut first_row, mut slots) = (0, 0);
        for (span, all) in batch.spans().iter().map(|s| &s.positions).enumerate() {
            for start in all.clone().step_by(TOKENS_PER_PIECE) {
                let positions = start..all.end.min(start + TOKENS_PER_PIECE);
                let count = positions.end.div_ceil(SEGMENT);
                let piece = |segments| Piece {
                    span,
                    first_row,
                    positions: positions.clone(),
                    segments,
                };
                if few_tasks && all.len() == 1 && count > 1 && slots + count <= MAX_SHARED_SEGMENTS
                {
                    first_slots[first_row] = Some(slots);
                    slots += count;
                    pieces.extend((0..count).map(|segment| piece(segment..segment + 1)));
                } else {
                    pieces.push(piece(0..count));
                }
                first_row += positions.len();
            }
        }
        Self {
            pieces,
            first_slots,
        }
    }

    pub fn of<'a>(step: &'a Step) -> &'a Self {
        (step.attention_plan).get_or_init(|| Self::new(step.batch, step.threads))
    }
}
