//! Compares an instruction set's kernels with the portable ones, quickly enough for every start-up.

use std::sync::Arc;

use half::{bf16, f16};

use crate::Result;
use crate::batch::{Batch, Rows, Span};
use crate::buffer::{Buffer, Shape};
use crate::element::Dtype;
use crate::matrix::{
    DenseMatrix, Group, Matrix, PackedMatrix, PackedSource, QUANT_BLOCK, ScaleSource,
};
use crate::ops::Op;
use crate::ops::attention::{AttentionParams, attend};
use crate::ops::elementwise::{ActFn, Activation, Norm, RowFunction};
use crate::ops::kv_cache::{Heads, KvCache, rotate_and_cache};
use crate::ops::linear::{Gemm, Output, linear};
use crate::ops::quantize::quantize;
use crate::pool::Pool;
use crate::program::Program;
use crate::sampling::{SamplingParams, sample};
use crate::simd::Isa;

/// The allowed error, relative to the largest value. Instruction sets differ only by fused
/// multiply-adds and the order of sums.
const TOLERANCE: f32 = 1e-5;

const WIDTH: usize = 224;
const COLUMNS: usize = 40;

/// The first kernel whose results on `isa` differ from the portable kernel's, if there is one.
///
/// `tokens` and `seed` choose the inputs.
pub fn find_mismatch(isa: Isa, tokens: usize, seed: u64) -> Result<Option<&'static str>> {
    let ours = KernelRun::new(isa, tokens, seed).results()?;
    let portable = KernelRun::new(Isa::PORTABLE, tokens, seed).results()?;
    let differing = (ours.iter().zip(&portable)).find(|((_, ours), (_, expected))| {
        let allowed = TOLERANCE * expected.iter().fold(0.0, |max, value| value.abs().max(max));
        !(ours.iter().zip(expected)).all(|(a, b)| (a - b).abs() <= allowed)
    });
    Ok(differing.map(|((name, _), _)| *name))
}

/// Runs every kernel on pseudo-random inputs.
struct KernelRun {
    isa: Isa,
    tokens: usize,
    state: u64,
}

impl KernelRun {
    fn new(isa: Isa, tokens: usize, state: u64) -> Self {
        Self { isa, tokens, state }
    }

    fn results(mut self) -> Result<Vec<(&'static str, Vec<f32>)>> {
        let input = self.random_buffer(WIDTH)?;
        let mut results = Vec::new();
        for coded in [true, false] {
            let matrix = self.packed_matrix(coded)?;
            let blocks = Buffer::zeroed(self.shape(WIDTH / QUANT_BLOCK))?;
            let quantization = quantize(input.clone(), blocks.clone())?;
            let integer = Gemm::Q8(matrix.clone(), blocks);
            results.push(("the integer GEMM", self.gemm(vec![quantization], integer)?));
            let exact = Gemm::Floats(matrix, input.clone());
            results.push(("the dequantizing GEMM", self.gemm(Vec::new(), exact)?));
        }
        let weight = self.many(COLUMNS * WIDTH, |run| bf16::from_f32(run.float()));
        let dense = DenseMatrix::new(bytemuck::cast_slice(&weight), Dtype::Bfloat16, WIDTH)?;
        let dense = Gemm::Floats(Arc::new(Matrix::Dense(dense)), input.clone());
        results.push(("the dense GEMM", self.gemm(Vec::new(), dense)?));

        let norm = Norm {
            weight: self.many(WIDTH, Self::float),
            bias: None,
            epsilon: 1e-5,
            layer_norm: true,
        };
        results.push(("the norm", self.mapped(norm, &input)?));
        for act_fn in [ActFn::Silu, ActFn::Gelu] {
            let activation = Activation {
                act_fn,
                gated: false,
                factors: None,
            };
            results.push(("an activation", self.mapped(activation, &input)?));
        }
        results.push(("attention", self.attention(input)?));
        results.push(("sampling", self.sampling()));
        Ok(results)
    }

    /// A matrix with every bit width, and either coded scales, or plain scales and zero points.
    fn packed_matrix(&mut self, coded: bool) -> Result<Arc<Matrix>> {
        let groups = [(32, 8), (32, 6), (32, 5), (64, 4), (32, 3), (32, 2)];
        let groups = groups.map(|(rows, bits)| Group { rows, bits });
        let packed_rows: usize = groups.iter().map(|g| g.rows / QUANT_BLOCK * g.bits).sum();
        let words = self.many(packed_rows * COLUMNS, Self::word);
        let entries = groups.len() * COLUMNS;
        let codes = self.many(entries, |run| run.word() as u8 % 16);
        let scales = self.many(entries, |run| f16::from_f32(run.float()));
        let zeros = groups.map(|g| self.many(COLUMNS, |run| run.word() as u8 >> (8 - g.bits)));
        let zeros = zeros.concat();
        let units = vec![scales[0]; entries];
        let matrix = PackedMatrix::new(&PackedSource {
            columns: COLUMNS,
            groups: &groups,
            words: &words,
            scales: if coded {
                let (codes, units) = (&codes, &units);
                ScaleSource::Coded { codes, units }
            } else {
                ScaleSource::Half(&scales)
            },
            zeros: (!coded).then_some(&zeros),
        })?;
        Ok(Arc::new(Matrix::Packed(matrix)))
    }

    fn gemm(&self, mut ops: Vec<Op>, gemm: Gemm) -> Result<Vec<f32>> {
        let output = Buffer::zeroed(self.shape(COLUMNS))?;
        ops.push(linear(vec![gemm], None, Output::Floats(output.clone()))?);
        self.run(ops, &output)
    }

    fn mapped(&self, function: impl RowFunction<1>, input: &Buffer) -> Result<Vec<f32>> {
        let output = Buffer::zeroed(input.shape())?;
        let op = function.into_op([input.clone()], output.clone())?;
        self.run(vec![op], &output)
    }

    fn attention(&mut self, qkv: Buffer) -> Result<Vec<f32>> {
        let heads = Heads {
            query: 2,
            key_value: 1,
            size: WIDTH / 4,
        };
        let params = AttentionParams {
            scale: 0.25,
            window: None,
            soft_cap: Some(5.0),
        };
        let cache = Arc::new(KvCache::new(heads, Dtype::Float16, self.tokens)?);
        let queries = Buffer::zeroed(self.shape(WIDTH / 2))?;
        let output = Buffer::zeroed(queries.shape())?;
        let cos_sin = self.random_buffer(heads.size)?;
        let mut ops = vec![rotate_and_cache(
            qkv,
            Some(cos_sin),
            cache.clone(),
            queries.clone(),
        )?];
        ops.extend(attend(queries, cache, params, output.clone())?);
        self.run(ops, &output)
    }

    fn sampling(&mut self) -> Vec<f32> {
        let params = SamplingParams {
            temperature: Some(0.7),
            top_k: Some(40),
            ..SamplingParams::default()
        };
        let mut logits = self.many(WIDTH + 3, Self::float);
        let (token, logprob) = sample(self.isa, &mut logits, params);
        let relative = logits.iter().map(|logit| logit.exp());
        relative.chain([logits[token], logprob]).collect()
    }

    fn run(&self, ops: Vec<Op>, output: &Buffer) -> Result<Vec<f32>> {
        let span = Span {
            positions: 0..self.tokens,
            block_table: (0..self.tokens as u32).collect(),
            adapter: 0,
        };
        let batch = Batch::new(&vec![0; self.tokens], vec![span], Vec::new())?;
        Program::new(ops).run(self.isa, &mut Pool::default(), &batch)?;
        // SAFETY: the only program with this buffer has returned.
        Ok(unsafe { output.values(0..self.tokens * output.width()) }.to_vec())
    }

    fn shape(&self, width: usize) -> Shape {
        Shape {
            rows: Rows::Tokens,
            capacity: self.tokens,
            width,
        }
    }

    fn random_buffer(&mut self, width: usize) -> Result<Buffer> {
        let buffer = Buffer::zeroed(self.shape(width))?;
        // SAFETY: nothing else has the new buffer.
        unsafe { buffer.values_mut(0..self.tokens * width) }.fill_with(|| self.float());
        Ok(buffer)
    }

    fn many<T>(&mut self, count: usize, make: impl Fn(&mut Self) -> T) -> Vec<T> {
        (0..count).map(|_| make(self)).collect()
    }

    /// The high half of a linear congruential generator.
    fn word(&mut self) -> u32 {
        self.state = (self.state.wrapping_mul(6_364_136_223_846_793_005)).wrapping_add(1);
        (self.state >> 32) as u32
    }

    /// A uniform number from -2 to 2.
    fn float(&mut self) -> f32 {
        self.word() as i32 as f32 / (1 << 30) as f32
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_instruction_set_matches_the_portable_kernels() {
        for isa in Isa::available() {
            println!("checking {}", isa.name());
            for tokens in (1..=13).chain([33, 131, 300]) {
                let mismatch = find_mismatch(isa, tokens, tokens as u64).unwrap();
                assert_eq!(mismatch, None, "{} with {tokens} tokens", isa.name());
            }
        }
    }
}
