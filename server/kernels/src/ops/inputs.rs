//! Row operations that read the batch.

use std::sync::Arc;

use super::{Checked, Op, RowOp, Step};
use crate::batch::{Batch, Rows, Token};
use crate::buffer::{Buffer, Shape};
use crate::matrix::Matrix;
use crate::simd::with_simd;
use crate::{Result, ensure};

/// What selects a token's column in an embedding table.
#[derive(Clone, Copy)]
pub enum EmbeddingIndex {
    TokenId,
    /// The table is one shard's part of the vocabulary, from this id on. Other ids give zeros.
    TokenIdFrom(usize),
    /// The table holds learned position embeddings.
    Position,
}

/// Looks up a column of `table` for each token, and multiplies it by `scale`.
pub fn embed(table: Arc<Matrix>, scale: f32, index: EmbeddingIndex, output: Buffer) -> Result<Op> {
    ensure(
        output.shape().rows == Rows::Tokens && output.width() == table.inputs(),
        "an embedding needs an output row for each token, as wide as its table",
    )?;
    Ok(Op::Row(Arc::new(Embed {
        table,
        scale,
        index,
        output,
    })))
}

struct Embed {
    table: Arc<Matrix>,
    scale: f32,
    index: EmbeddingIndex,
    output: Buffer,
}

impl Embed {
    fn column(&self, token: &Token) -> Option<usize> {
        let column = match self.index {
            EmbeddingIndex::TokenId => token.id,
            EmbeddingIndex::TokenIdFrom(first_id) => token.id.checked_sub(first_id)?,
            EmbeddingIndex::Position => token.position,
        };
        (column < self.table.columns()).then_some(column)
    }
}

impl Checked for Embed {
    fn shape(&self) -> Shape {
        self.output.shape()
    }

    fn check(&self, batch: &Batch) -> Result<()> {
        let fault = match self.index {
            EmbeddingIndex::TokenId => "a token id is outside the embedding table",
            EmbeddingIndex::TokenIdFrom(_) => return Ok(()),
            EmbeddingIndex::Position => "a position is outside the table of position embeddings",
        };
        let mut tokens = batch.tokens().iter();
        ensure(tokens.all(|token| self.column(token).is_some()), fault)
    }
}

impl RowOp for Embed {
    unsafe fn run(&self, step: &Step, row: usize) {
        // SAFETY: the row is this thread's alone.
        let output = unsafe { self.output.row_mut(row) };
        match self.column(&step.batch.tokens()[row]) {
            Some(column) => with_simd!(step.isa, |s| self.table.read_column(s, column, output)),
            None => output.fill(0.0),
        }
        for value in output {
            *value *= self.scale;
        }
    }
}

/// Writes RoPE's `[cos(x), sin(x)] * mscale` for each token, where `x = position * inv_freq`.
pub fn cos_sin(inv_freq: Vec<f32>, mscale: f32, output: Buffer) -> Result<Op> {
    ensure(
        output.shape().rows == Rows::Tokens && output.width() == 2 * inv_freq.len(),
        "cos_sin needs a cosine and a sine for each token and frequency",
    )?;
    Ok(Op::Row(Arc::new(CosSin {
        inv_freq,
        mscale,
        output,
    })))
}

struct CosSin {
    inv_freq: Vec<f32>,
    mscale: f32,
    output: Buffer,
}

impl Checked for CosSin {
    fn shape(&self) -> Shape {
        self.output.shape()
    }
}

impl RowOp for CosSin {
    unsafe fn run(&self, step: &Step, row: usize) {
        // SAFETY: the row is this thread's alone.
        let output = unsafe { self.output.row_mut(row) };
        let (cosines, sines) = output.split_at_mut(self.inv_freq.len());
        let position = step.batch.tokens()[row].position as f32;
        for (index, frequency) in self.inv_freq.iter().enumerate() {
            let (sine, cosine) = (position * frequency).sin_cos();
            (sines[index], cosines[index]) = (sine * self.mscale, cosine * self.mscale);
        }
    }
}

/// Writes each token's LoRA id, as a float so that it can pass through [`select_outputs`].
pub fn adapters(output: Buffer) -> Result<Op> {
    ensure(
        output.shape().rows == Rows::Tokens && output.width() == 1,
        "adapters need one value for each token",
    )?;
    Ok(Op::Row(Arc::new(Adapters { output })))
}

struct Adapters {
    output: Buffer,
}

impl Checked for Adapters {
    fn shape(&self) -> Shape {
        self.output.shape()
    }
}

impl RowOp for Adapters {
    unsafe fn run(&self, step: &Step, row: usize) {
        // SAFETY: the row is this thread's alone.
        let output = unsafe { self.output.row_mut(row) };
        output[0] = step.batch.tokens()[row].adapter.into();
    }
}

/// Gathers the rows of `input` at the batch's `logits_indices`.
pub fn select_outputs(input: Buffer, output: Buffer) -> Result<Op> {
    ensure(
        (input.shape().rows, output.shape().rows) == (Rows::Tokens, Rows::Outputs)
            && input.width() == output.width(),
        "outputs are selected from token rows of the same width",
    )?;
    Ok(Op::Row(Arc::new(SelectOutputs { input, output })))
}

struct SelectOutputs {
    input: Buffer,
    output: Buffer,
}

impl Checked for SelectOutputs {
    fn shape(&self) -> Shape {
        self.output.shape()
    }
}

impl RowOp for SelectOutputs {
    unsafe fn run(&self, step: &Step, row: usize) {
        let source = step.batch.logits_indices()[row];
        // SAFETY: only output rows are being written, and this one is this thread's alone.
        unsafe { (self.output.row_mut(row)).copy_from_slice(self.input.row(source)) };
    }
}
