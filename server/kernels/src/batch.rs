//! The inputs of one forward pass.

use std::ops::Range;

use crate::{Result, ensure};

/// Positions in one block of the KV cache.
pub const BLOCK_TOKENS: usize = 32;

/// Consecutive positions of one sequence.
#[derive(Hash)]
pub struct Span {
    pub positions: Range<usize>,
    /// The sequence's KV cache blocks, for at least `positions.end` positions.
    pub block_table: Vec<u32>,
    /// The sequence's LoRA adapter, counted from 1. 0 is the base model.
    pub adapter: u16,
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
    /// The token's entry of the slot mapping: `block * BLOCK_TOKENS + offset` in the KV cache. No
    /// other span writes to that block.
    pub slot: usize,
    pub adapter: u16,
}

/// A validated batch. Its rows are the tokens of all spans, concatenated.
#[derive(Hash)]
pub struct Batch {
    tokens: Vec<Token>,
    spans: Vec<Span>,
    logits_indices: Vec<usize>,
    blocks_needed: usize,
}

impl Batch {
    pub fn new(token_ids: &[u32], spans: Vec<Span>, logits_indices: Vec<usize>) -> Result<Self> {
        let lengths = spans.iter().map(|span| span.positions.len());
        let covered = lengths.fold(0, usize::saturating_add) == token_ids.len();
        ensure(covered, "the spans must cover the tokens")?;
        let outputs_exist = logits_indices.iter().all(|&row| row < token_ids.len());
        ensure(outputs_exist, "logits_indices must be rows of the batch")?;

        let mut tokens = Vec::with_capacity(token_ids.len());
        let mut written_blocks = Vec::new();
        for span in &spans {
            let (positions, blocks) = (&span.positions, &span.block_table);
            let entries = positions.start / BLOCK_TOKENS..positions.end.div_ceil(BLOCK_TOKENS);
            ensure(!positions.is_empty(), "a span must have tokens")?;
            ensure(entries.end <= blocks.len(), "a block table is too short")?;
            written_blocks.extend_from_slice(&blocks[entries]);
            let ids = &token_ids[tokens.len()..];
            tokens.extend(positions.clone().zip(ids).map(|(position, &id)| Token {
                id: id as usize,
                position,
                slot: blocks[position / BLOCK_TOKENS] as usize * BLOCK_TOKENS
                    + position % BLOCK_TOKENS,
                adapter: span.adapter,
            }));
        }
        written_blocks.sort_unstable();
        let distinct = written_blocks.windows(2).all(|pair| pair[0] != pair[1]);
        ensure(distinct, "a cache block must have one writer")?;

        let last_block = spans.iter().flat_map(|span| &span.block_table).max();
        Ok(Self {
            blocks_needed: last_block.map_or(0, |&block| block as usize + 1),
            tokens,
            spans,
            logits_indices,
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

    pub fn has_adapters(&self) -> bool {
        self.spans.iter().any(|span| span.adapter != 0)
    }

    pub fn logits_indices(&self) -> &[usize] {
        &self.logits_indices
    }

    /// How many blocks a KV cache needs for every block table of the batch to be valid.
    pub fn blocks_needed(&self) -> usize {
        self.blocks_needed
    }
}
