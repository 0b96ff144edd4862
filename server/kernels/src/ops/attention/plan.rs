//! The division of a step's attention into tasks.

use std::ops::Range;

use crate::batch::BLOCK_TOKENS;
use crate::ops::Step;
use crate::ops::kv_cache::Heads;

/// Positions in a segment.
pub const SEGMENT: usize = 256;
pub const SEGMENT_BLOCKS: usize = SEGMENT / BLOCK_TOKENS;

/// The queries that should share one pass over a KV head's keys and values. Their scores for a
/// segment about fill the L1 cache.
const QUERY_TILE_QUERIES: usize = 24;

/// A query tile has at least this many tokens, however many query heads share a KV head.
const MIN_QUERY_TILE_TOKENS: usize = 6;

/// The most segments of tokens in a step that split-KV can keep a partial for.
pub const MAX_SPLIT_SEGMENTS: usize = 1024;

/// How a step's tokens are divided. A task is one query tile for one KV head.
pub struct AttentionPlan {
    pub query_tiles: Vec<QueryTile>,
    pub split_tokens: Vec<SplitToken>,
}

/// A token that uses split-KV.
pub struct SplitToken {
    pub row: usize,
    /// The index of its first segment's partial.
    pub first_partial: usize,
    /// The end of the positions that it sees.
    pub context: usize,
}

/// Consecutive tokens of one span, and the segments of its context that they attend to.
#[derive(Clone)]
pub struct QueryTile {
    pub span: usize,
    pub first_row: usize,
    pub positions: Range<usize>,
    /// The end of the positions that any of the tokens sees.
    pub context: usize,
    /// If not, every token sees up to `context`.
    is_causal: bool,
    pub segments: Range<usize>,
    /// With split-KV, where the partials start. They are [tokens, all segments of the context].
    pub first_partial: Option<usize>,
}

impl QueryTile {
    /// The end of the positions that the token at `position` sees.
    #[inline(always)]
    pub fn context_of(&self, position: usize) -> usize {
        if self.is_causal {
            position + 1
        } else {
            self.context
        }
    }

    #[inline(always)]
    pub fn first_partial_of(&self, token: usize) -> Option<usize> {
        Some(self.first_partial? + token * self.context.div_ceil(SEGMENT))
    }
}

impl AttentionPlan {
    /// The plan suits `heads`, and is correct for any. With `is_causal`, no span is bidirectional.
    pub fn new(step: &Step, heads: Heads, is_causal: bool) -> Self {
        let tokens = (QUERY_TILE_QUERIES / heads.group()).max(MIN_QUERY_TILE_TOKENS);
        let (mut whole_tiles, mut first_row) = (Vec::new(), 0);
        for (index, span) in step.batch.spans().iter().enumerate() {
            let (whole, is_causal) = (&span.positions, is_causal || !span.is_bidirectional);
            for start in whole.clone().step_by(tokens) {
                let positions = start..whole.end.min(start + tokens);
                let context = if is_causal { positions.end } else { whole.end };
                whole_tiles.push(QueryTile {
                    span: index,
                    first_row: first_row + start - whole.start,
                    segments: 0..context.div_ceil(SEGMENT),
                    positions,
                    context,
                    is_causal,
                    first_partial: None,
                });
            }
            first_row += whole.len();
        }

        let few_tasks = step.pieces_wanted(heads.key_value * whole_tiles.len()) > 1;
        let (mut query_tiles, mut split_tokens, mut partials) = (Vec::new(), Vec::new(), 0);
        for mut tile in whole_tiles {
            let (tokens, segments) = (tile.positions.len(), tile.segments.len());
            if !few_tasks || segments == 1 || partials + tokens * segments > MAX_SPLIT_SEGMENTS {
                query_tiles.push(tile);
                continue;
            }
            tile.first_partial = Some(partials);
            split_tokens.extend((0..tokens).map(|token| SplitToken {
                row: tile.first_row + token,
                first_partial: partials + token * segments,
                context: tile.context_of(tile.positions.start + token),
            }));
            query_tiles.extend((0..segments).map(|segment| QueryTile {
                segments: segment..segment + 1,
                ..tile.clone()
            }));
            partials += tokens * segments;
        }
        Self {
            query_tiles,
            split_tokens,
        }
    }
}
