//! The division of a step's attention into tasks.

use std::ops::Range;

use crate::batch::Batch;
use crate::ops::Step;

/// Positions in a segment.
pub const SEGMENT: usize = 256;

/// The most tokens in a query tile. They share one pass over the keys and values.
const QUERY_TILE_TOKENS: usize = 6;

/// The most segments in a step that split-KV can make tasks of their own.
pub const MAX_SPLIT_SEGMENTS: usize = 1024;

/// How a step's tokens are divided. A task is one query tile for one KV head.
pub struct AttentionPlan {
    pub query_tiles: Vec<QueryTile>,
    /// For each token that uses split-KV, the index of its first segment among the partials.
    pub first_partials: Vec<Option<usize>>,
}

/// Consecutive tokens of one span, and the segments of its context that they attend to.
pub struct QueryTile {
    pub span: usize,
    pub first_row: usize,
    pub positions: Range<usize>,
    pub segments: Range<usize>,
}

impl AttentionPlan {
    fn new(batch: &Batch, threads: usize) -> Self {
        let few_tasks = threads > 1 && batch.spans().len() < 2 * threads;
        let mut query_tiles = Vec::new();
        let mut first_partials = vec![None; batch.tokens().len()];
        let (mut first_row, mut partials) = (0, 0);
        for (span, whole) in batch.spans().iter().map(|s| &s.positions).enumerate() {
            for start in whole.clone().step_by(QUERY_TILE_TOKENS) {
                let positions = start..whole.end.min(start + QUERY_TILE_TOKENS);
                let count = positions.end.div_ceil(SEGMENT);
                let query_tile = |segments| QueryTile {
                    span,
                    first_row,
                    positions: positions.clone(),
                    segments,
                };
                let long_decode = whole.len() == 1 && count > 1;
                if few_tasks && long_decode && partials + count <= MAX_SPLIT_SEGMENTS {
                    first_partials[first_row] = Some(partials);
                    partials += count;
                    query_tiles.extend((0..count).map(|segment| query_tile(segment..segment + 1)));
                } else {
                    query_tiles.push(query_tile(0..count));
                }
                first_row += positions.len();
            }
        }
        Self {
            query_tiles,
            first_partials,
        }
    }

    pub fn of<'a>(step: &'a Step) -> &'a Self {
        (step.attention_plan).get_or_init(|| Self::new(step.batch, step.threads))
    }
}
