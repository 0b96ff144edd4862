//! The inputs of one forward pass.

use std::iter::once;
use std::ops::Range;

use crate::{Error, Result, ensure};

/// Positions in one block of the KV cache.
pub const BLOCK_TOKENS: usize = 32;

/// Which of a span's block tables a KV cache uses.
#[derive(Clone, Copy)]
pub enum BlockPool {
    Full,
    /// The pool of the layers with a sliding window, which frees the blocks behind it.
    Window,
}

const BLOCK_POOLS: [BlockPool; 2] = [BlockPool::Full, BlockPool::Window];

/// What a span does to its sequence's recurrent state, in every layer that has one.
#[derive(Default, Hash)]
pub struct StateUpdate {
    /// The state that the span advances.
    pub own: usize,
    /// A checkpoint to start from, in place of `own`. At position 0 the start is all zeros.
    pub restored: Option<usize>,
    /// How many positions the state is behind the span. They are the first in `own`'s ring.
    pub replayed: usize,
    /// How many of the span's last tokens go to the ring, and not into the state.
    pub tentative: usize,
    /// Checkpoints to write, as (position, state) in rising order.
    pub saves: Vec<(usize, usize)>,
}

/// The least that a pool of recurrent states must have for a batch.
#[derive(Clone, Copy, Hash)]
pub struct StateNeeds {
    pub states: usize,
    pub ring_size: usize,
}

/// Consecutive positions of one sequence. The next span of a batch may continue it.
#[derive(Default, Hash)]
pub struct Span {
    pub positions: Range<usize>,
    /// The sequence's KV cache blocks, for at least `positions.end` positions.
    pub block_table: Vec<u32>,
    /// The sequence's LoRA adapter, counted from 1. 0 is the base model.
    pub adapter: u16,
    /// The blocks in [`BlockPool::Window`], if they are not the same. Those that lie wholly behind
    /// the window are never read.
    pub window_table: Option<Vec<u32>>,
    pub state: StateUpdate,
    /// Whether a token also sees the span's later tokens, in the layers that allow it.
    pub is_bidirectional: bool,
}

impl Span {
    pub fn table(&self, pool: BlockPool) -> &[u32] {
        match (pool, &self.window_table) {
            (BlockPool::Window, Some(table)) => table,
            _ => &self.block_table,
        }
    }

    /// The entries of a block table that the span writes to.
    fn written_entries(&self) -> Range<usize> {
        self.positions.start / BLOCK_TOKENS..self.positions.end.div_ceil(BLOCK_TOKENS)
    }

    /// Whether the span starts at the slot after `previous`'s last, in the same block.
    fn continues_block_of(&self, previous: &Self, pool: BlockPool) -> bool {
        let (start, entry) = (self.positions.start, self.written_entries().start);
        start == previous.positions.end
            && !start.is_multiple_of(BLOCK_TOKENS)
            && self.table(pool).get(entry) == previous.table(pool).get(entry)
    }

    fn has_ordered_update(&self) -> bool {
        let (update, positions) = (&self.state, &self.positions);
        if update.replayed > positions.start || update.tentative > positions.len() {
            return false;
        }
        let saves = update.saves.iter().map(|&(position, _)| position);
        let bounds = once(positions.start - update.replayed).chain(saves);
        (bounds.chain([positions.end - update.tentative + 1])).is_sorted_by(|a, b| a < b)
    }
}

/// What the rows of a buffer stand for.
#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub enum Rows {
    /// Every token of the batch.
    Tokens,
    /// The tokens whose logits are wanted.
    Outputs,
}

#[derive(Clone, Copy, Hash)]
pub struct Token {
    pub id: usize,
    pub position: usize,
    /// The token's entry of the slot mapping in each [`BlockPool`]: `block * BLOCK_TOKENS + offset`
    /// in the KV cache. No other token has that slot.
    pub slots: [usize; 2],
    pub adapter: u16,
}

/// A validated batch. Its rows are the tokens of all spans, concatenated.
#[derive(Hash)]
pub struct Batch {
    tokens: Vec<Token>,
    spans: Vec<Span>,
    logits_indices: Vec<usize>,
    first_rows: Vec<usize>,
    blocks_needed: [usize; 2],
    has_bidirectional_spans: bool,
    /// Only a model with recurrent layers needs its spans to name valid states.
    state_needs: std::result::Result<StateNeeds, &'static str>,
}

impl Batch {
    pub fn new(token_ids: &[u32], spans: Vec<Span>, logits_indices: Vec<usize>) -> Result<Self> {
        let lengths = spans.iter().map(|span| span.positions.len());
        let covered = lengths.fold(0, usize::saturating_add) == token_ids.len();
        ensure(covered, "the spans must cover the tokens")?;
        let outputs_exist = logits_indices.iter().all(|&row| row < token_ids.len());
        ensure(outputs_exist, "logits_indices must be rows of the batch")?;

        let has_tokens = spans.iter().all(|span| !span.positions.is_empty());
        ensure(has_tokens, "a span must have tokens")?;
        let [full, window] = BLOCK_POOLS.map(|pool| blocks_needed(&spans, pool));
        let blocks_needed = [full?, window?];

        let mut tokens = Vec::with_capacity(token_ids.len());
        let mut first_rows = Vec::with_capacity(spans.len());
        for span in &spans {
            first_rows.push(tokens.len());
            let ids = &token_ids[tokens.len()..];
            tokens.extend(
                span.positions
                    .clone()
                    .zip(ids)
                    .map(|(position, &id)| Token {
                        id: id as usize,
                        position,
                        slots: BLOCK_POOLS.map(|pool| {
                            let block = span.table(pool)[position / BLOCK_TOKENS] as usize;
                            block * BLOCK_TOKENS + position % BLOCK_TOKENS
                        }),
                        adapter: span.adapter,
                    }),
            );
        }
        Ok(Self {
            state_needs: state_needs(&spans),
            has_bidirectional_spans: spans.iter().any(|span| span.is_bidirectional),
            tokens,
            spans,
            logits_indices,
            first_rows,
            blocks_needed,
        })
    }

    pub fn count(&self, rows: Rows) -> usize {
        match rows {
            Rows::Tokens => self.tokens.len(),
            Rows::Outputs => self.logits_indices.len(),
        }
    }

    pub fn tokens(&self) -> &[Token] {
        &self.tokens
    }

    pub fn spans(&self) -> &[Span] {
        &self.spans
    }

    /// The rows of the span with this index.
    pub fn rows_of(&self, span: usize) -> Range<usize> {
        self.first_rows[span]..self.first_rows[span] + self.spans[span].positions.len()
    }

    pub fn has_adapters(&self) -> bool {
        self.spans.iter().any(|span| span.adapter != 0)
    }

    pub fn has_bidirectional_spans(&self) -> bool {
        self.has_bidirectional_spans
    }

    pub fn logits_indices(&self) -> &[usize] {
        &self.logits_indices
    }

    /// How many blocks a KV cache needs for every block table of the batch to be valid.
    pub fn blocks_needed(&self, pool: BlockPool) -> usize {
        self.blocks_needed[pool as usize]
    }

    /// Fails unless each state has one writer, and none that is restored is written.
    pub fn state_needs(&self) -> Result<StateNeeds> {
        self.state_needs.map_err(Error::Invalid)
    }
}

/// Fails unless the spans' tables are long enough, and each block has one writer.
///
/// Spans that continue one another count as one writer, since their slots cannot overlap.
fn blocks_needed(spans: &[Span], pool: BlockPool) -> Result<usize> {
    let mut written: Vec<u32> = Vec::new();
    for (index, span) in spans.iter().enumerate() {
        let blocks = span.table(pool).get(span.written_entries());
        let blocks = blocks.ok_or(Error::Invalid("a block table is too short"))?;
        let is_first_counted = index > 0 && span.continues_block_of(&spans[index - 1], pool);
        written.extend(&blocks[usize::from(is_first_counted)..]);
    }
    ensure(
        sort_distinct(&mut written),
        "a cache block must have one writer",
    )?;
    let last_block = spans.iter().flat_map(|span| span.table(pool)).max();
    Ok(last_block.map_or(0, |&block| block as usize + 1))
}

fn state_needs(spans: &[Span]) -> std::result::Result<StateNeeds, &'static str> {
    if !spans.iter().all(Span::has_ordered_update) {
        return Err("a state's replayed, saved and tentative positions must lie in order");
    }
    let updates = spans.iter().map(|span| &span.state);
    let saved = updates.clone().flat_map(|update| &update.saves);
    let own = updates.clone().map(|update| update.own);
    let mut written: Vec<_> = own.chain(saved.map(|&(_, state)| state)).collect();
    let restored = updates.clone().filter_map(|update| update.restored);
    if !sort_distinct(&mut written) || restored.clone().any(|state| written.contains(&state)) {
        return Err("a state must have one writer, and a restored one none");
    }
    let last_state = restored.chain(written.last().copied()).max();
    let in_ring = updates.map(|update| update.replayed.max(update.tentative));
    Ok(StateNeeds {
        states: last_state.map_or(0, |state| state.saturating_add(1)),
        ring_size: in_ring.max().unwrap_or(0),
    })
}

/// Sorts `values`, and returns whether no two are equal.
fn sort_distinct<T: Ord>(values: &mut [T]) -> bool {
    values.sort_unstable();
    values.windows(2).all(|pair| pair[0] != pair[1])
}
