//! Quantizes activations to 8 or 16 bits, for the integer GEMMs.

use std::sync::Arc;

use super::{Checked, Op, RowOp, Step};
use crate::buffer::{Buffer, Shape};
use crate::matrix::int16::round_to_pairs;
use crate::matrix::q8::Q8Block;
use crate::matrix::{Int16Matrix, QUANT_BLOCK};
use crate::simd::with_simd;
use crate::{Result, ensure};

/// `output` is laid out as [blocks, rows of the batch], the order in which the GEMM reads it.
pub fn quantize(input: Buffer, output: Buffer<Q8Block>) -> Result<Op> {
    ensure(
        output.can_be_output_for(&input) && input.width() == output.width() * QUANT_BLOCK,
        "only whole blocks can be quantized",
    )?;
    Ok(Op::Row(Arc::new(Quantize { input, output })))
}

struct Quantize {
    input: Buffer,
    output: Buffer<Q8Block>,
}

impl Checked for Quantize {
    fn shape(&self) -> Shape {
        self.output.shape()
    }
}

impl RowOp for Quantize {
    unsafe fn run(&self, step: &Step, row: usize) {
        let stride = step.batch.count(self.shape().rows);
        // SAFETY: the row is this thread's alone.
        let input = unsafe { self.input.row(row) };
        with_simd!(step.isa, |s| {
            for (block, values) in input.as_chunks().0.iter().enumerate() {
                let at = block * stride + row;
                // SAFETY: every `stride`-th block from `row` on belongs to this row alone.
                let output = unsafe { self.output.values_mut(at..at + 1) };
                Q8Block::quantize(s, values, &mut output[0]);
            }
        });
    }
}

/// Each row of `output` is as [`Int16Matrix::row_words`] describes.
pub fn round_to_int16(input: Buffer, output: Buffer<u32>) -> Result<Op> {
    ensure(
        output.can_be_output_for(&input)
            && input.width().is_multiple_of(QUANT_BLOCK)
            && output.width() == Int16Matrix::row_words(input.width()),
        "only whole blocks can be rounded to 16 bits",
    )?;
    Ok(Op::Row(Arc::new(RoundToInt16 { input, output })))
}

struct RoundToInt16 {
    input: Buffer,
    output: Buffer<u32>,
}

impl Checked for RoundToInt16 {
    fn shape(&self) -> Shape {
        self.output.shape()
    }
}

impl RowOp for RoundToInt16 {
    unsafe fn run(&self, step: &Step, row: usize) {
        // SAFETY: the row is this thread's alone in both buffers, which are different memory.
        let (input, output) = unsafe { (self.input.row(row), self.output.row_mut(row)) };
        let (pairs, scale) = output.split_at_mut(input.len() / 2);
        scale[0] = with_simd!(step.isa, |s| round_to_pairs(s, input, pairs)).to_bits();
    }
}
