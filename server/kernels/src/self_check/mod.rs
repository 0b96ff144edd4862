//! Compares an instruction set's kernels with the portable ones, quickly enough for every start-up.

mod matrices;
mod random;

use std::ops::Range;
use std::sync::Arc;

use self::random::Random;
use crate::Result;
use crate::batch::{Batch, BlockPool, Rows, Span};
use crate::buffer::{Buffer, Shape};
use crate::element::Dtype;
use crate::matrix::{Int16Matrix, Matrix, QUANT_BLOCK};
use crate::ops::Op;
use crate::ops::attention::{AttentionParams, attend};
use crate::ops::elementwise::{ActFn, Activation, RowFunction};
use crate::ops::kv_cache::{CacheDtype, Heads, KvCache, Width, rotate_and_cache};
use crate::ops::linear::{Gemm, Output, linear};
use crate::ops::norm::Norm;
use crate::ops::quantize::{quantize, round_to_int16};
use crate::ops::recurrent::{CausalConv, DeltaHeads, GatedDelta, Recurrence, States};
use crate::ops::transform::{HADAMARD, InputTransform};
use crate::pool::Pool;
use crate::program::Program;
use crate::sampling::{SamplingParams, sample};
use crate::simd::Isa;

/// The allowed error, relative to the largest value. Instruction sets differ only by fused
/// multiply-adds and the order of sums.
const TOLERANCE: f32 = 1e-5;

/// Over a quantized cache the softmax's weights are rounded to 127 levels, so a difference in their
/// last bit can move one by a level. That moves an output by up to 1/127 of a value, and a value
/// can exceed every output.
const QUANTIZED_ATTENTION_TOLERANCE: f32 = 2.0 / 127.0;
const QUANTIZED_ATTENTION: &str = "attention over a quantized cache";

/// A difference in the last bit of a row's length can likewise move some of its values by a level.
/// A value has about 2,000 levels here.
const INT16_TOLERANCE: f32 = 5e-4;
const INT16: &str = "the 16-bit integer GEMM";

const WIDTH: usize = 224;
const COLUMNS: usize = 40;

/// The first kernel whose results on `isa` differ from the portable kernel's, if there is one.
///
/// `tokens` and `seed` choose the inputs.
pub fn find_mismatch(isa: Isa, tokens: usize, seed: u64) -> Result<Option<&'static str>> {
    let ours = KernelRun::new(isa, tokens, seed).results()?;
    let portable = KernelRun::new(Isa::PORTABLE, tokens, seed).results()?;
    let differing = (ours.iter().zip(&portable)).find(|((name, ours), (_, expected))| {
        let tolerance = match *name {
            QUANTIZED_ATTENTION => QUANTIZED_ATTENTION_TOLERANCE,
            INT16 => INT16_TOLERANCE,
            _ => TOLERANCE,
        };
        let allowed = tolerance * expected.iter().fold(0.0, |max, value| value.abs().max(max));
        !(ours.iter().zip(expected)).all(|(a, b)| (a - b).abs() <= allowed)
    });
    Ok(differing.map(|((name, _), _)| *name))
}

/// Runs every kernel on pseudo-random inputs.
struct KernelRun {
    isa: Isa,
    tokens: usize,
    random: Random,
}

impl KernelRun {
    fn new(isa: Isa, tokens: usize, seed: u64) -> Self {
        let random = Random(seed);
        Self {
            isa,
            tokens,
            random,
        }
    }

    fn results(mut self) -> Result<Vec<(&'static str, Vec<f32>)>> {
        let input = self.random_buffer(WIDTH)?;
        let mut results = Vec::new();
        for matrix in matrices::every_kind(&mut self.random)?
            .into_iter()
            .map(Arc::new)
        {
            let columns = matrix.columns();
            if matrix.takes_q8() {
                let blocks = Buffer::zeroed(self.shape(WIDTH / QUANT_BLOCK))?;
                let ops = vec![quantize(input.clone(), blocks.clone())?];
                let integer = Gemm::Q8(matrix.clone(), blocks);
                results.push(("the integer GEMM", self.gemm(ops, integer, columns)?));
            }
            if let Matrix::Dense(_) = *matrix {
                let rounded = Matrix::Int16(Int16Matrix::new(self.isa, &matrix)?);
                let rows = Buffer::zeroed(self.shape(Int16Matrix::row_words(WIDTH)))?;
                let ops = vec![round_to_int16(input.clone(), rows.clone())?];
                let gemm = Gemm::Int16(Arc::new(rounded), rows);
                results.push((INT16, self.gemm(ops, gemm, columns)?));
            }
            let exact = Gemm::Floats(matrix, input.clone());
            results.push(("the float GEMM", self.gemm(Vec::new(), exact, columns)?));
        }
        let transform = InputTransform {
            order: None,
            hadamard_scales: Some(self.random.many(HADAMARD, Random::float)),
        };
        let block = self.random_buffer(HADAMARD)?;
        results.push(("the Hadamard transform", self.mapped(transform, &block)?));

        let norm = Norm {
            weight: self.random.many(WIDTH, Random::float),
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
                limit: f32::INFINITY,
            };
            results.push(("an activation", self.mapped(activation, &input)?));
        }
        let float16 = CacheDtype::Float(Dtype::Float16);
        for (name, query, latent, dtype) in [
            ("attention", 2, 0, float16),
            ("latent attention", 3, 40, float16),
            (
                QUANTIZED_ATTENTION,
                2,
                0,
                CacheDtype::Quantized(Width::Int8),
            ),
            (
                QUANTIZED_ATTENTION,
                2,
                0,
                CacheDtype::Quantized(Width::Int4),
            ),
        ] {
            results.push((name, self.attention(input.clone(), query, latent, dtype)?));
        }
        results.push(("the convolution", self.convolution(input.clone())?));
        results.push(("the gated delta rule", self.delta_rule(input)?));
        results.push(("sampling", self.sampling()));
        Ok(results)
    }

    fn gemm(&self, mut ops: Vec<Op>, gemm: Gemm, columns: usize) -> Result<Vec<f32>> {
        let output = Buffer::zeroed(self.shape(columns))?;
        ops.push(linear(vec![gemm], None, Output::Floats(output.clone()))?);
        self.run(ops, &output)
    }

    fn mapped(&self, function: impl RowFunction<1>, input: &Buffer) -> Result<Vec<f32>> {
        let output = Buffer::zeroed(input.shape())?;
        let op = function.into_op([input.clone()], output.clone())?;
        self.run(vec![op], &output)
    }

    fn attention(
        &mut self,
        qkv: Buffer,
        query: usize,
        latent: usize,
        dtype: CacheDtype,
    ) -> Result<Vec<f32>> {
        let heads = Heads {
            query,
            latent,
            key_value: 1,
            size: WIDTH / 4,
        };
        let params = AttentionParams {
            scale: 0.25,
            allows_bidirectional: true,
            window: None,
            soft_cap: Some(5.0),
            temperature: None,
            sinks: Some(self.random.many(query, Random::float)),
        };
        let cache = Arc::new(KvCache::new(heads, dtype, BlockPool::Full, self.tokens)?);
        let queries = Buffer::zeroed(self.shape(query * heads.size))?;
        let output = Buffer::zeroed(self.shape(query * heads.value_size()))?;
        let cos_sin = self.random_buffer(heads.size)?;
        let mut ops = vec![rotate_and_cache(
            qkv,
            Some(cos_sin),
            cache.clone(),
            queries.clone(),
        )?];
        ops.extend(attend(queries, cache, params, output.clone())?);
        // The last third of the sequence is bidirectional, so that both masks are checked.
        let cut = self.tokens - self.tokens / 3;
        let spans = [self.span(0..cut, false), self.span(cut..self.tokens, true)];
        let spans = spans.into_iter().filter(|span| !span.positions.is_empty());
        self.run_spans(ops, spans.collect(), &output)
    }

    fn convolution(&mut self, input: Buffer) -> Result<Vec<f32>> {
        let weight = self.random.many(4 * WIDTH, Random::float);
        self.scanned(
            CausalConv::new(4, &weight, None, ActFn::Silu)?,
            [input],
            WIDTH,
        )
    }

    fn delta_rule(&mut self, qkv: Buffer) -> Result<Vec<f32>> {
        let heads = DeltaHeads {
            key_heads: 1,
            value_heads: 2,
            key_size: 40,
            value_size: 72,
        };
        let rule = GatedDelta::new(heads, vec![0.05, 1.0], vec![-1.0, 0.5])?;
        let gates = self.random_buffer(2 * heads.value_heads)?;
        self.scanned(rule, [qkv, gates], heads.value_heads * heads.value_size)
    }

    fn scanned<const N: usize>(
        &self,
        rule: impl Recurrence<N>,
        inputs: [Buffer; N],
        width: usize,
    ) -> Result<Vec<f32>> {
        let states = Arc::new(States::new(rule.layout(), 1, 0)?);
        let output = Buffer::zeroed(self.shape(width))?;
        self.run(vec![rule.into_op(states, inputs, output.clone())?], &output)
    }

    fn sampling(&mut self) -> Vec<f32> {
        let params = SamplingParams {
            temperature: Some(0.7),
            top_k: Some(40),
            ..SamplingParams::default()
        };
        let mut logits = self.random.many(WIDTH + 3, Random::float);
        let (token, logprob) = sample(self.isa, &mut logits, params);
        let relative = logits.iter().map(|logit| logit.exp());
        relative.chain([logits[token], logprob]).collect()
    }

    fn span(&self, positions: Range<usize>, is_bidirectional: bool) -> Span {
        Span {
            positions,
            block_table: (0..self.tokens as u32).collect(),
            is_bidirectional,
            ..Span::default()
        }
    }

    fn run(&self, ops: Vec<Op>, output: &Buffer) -> Result<Vec<f32>> {
        self.run_spans(ops, vec![self.span(0..self.tokens, false)], output)
    }

    fn run_spans(&self, ops: Vec<Op>, spans: Vec<Span>, output: &Buffer) -> Result<Vec<f32>> {
        let batch = Batch::new(&vec![0; self.tokens], spans, Vec::new())?;
        Program::new(ops).run(
            self.isa,
            &mut Pool::new(1).expect("it starts no thread"),
            &batch,
        )?;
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
        unsafe { buffer.values_mut(0..self.tokens * width) }.fill_with(|| self.random.float());
        Ok(buffer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_instruction_set_matches_the_portable_kernels() {
        // Another test holds `neon-i8mm` to the very bits of `neon-dotprod`.
        let others = Isa::available().into_iter();
        for isa in others.filter(|isa| isa.name() != "neon-i8mm") {
            println!("checking {}", isa.name());
            for tokens in (1..=13).chain([33, 131, 300]) {
                let mismatch = find_mismatch(isa, tokens, tokens as u64).unwrap();
                assert_eq!(mismatch, None, "{} with {tokens} tokens", isa.name());
            }
        }
    }

    #[test]
    #[cfg(target_arch = "aarch64")]
    fn the_fastest_neon_kernels_give_the_bits_of_the_dot_product_ones() {
        let sets = Isa::available();
        let Some(&dotprod) = sets.iter().find(|isa| isa.name() == "neon-dotprod") else {
            return;
        };
        println!("the fastest is {}", sets[0].name());
        for tokens in [8, 9, 33] {
            let results = |isa| KernelRun::new(isa, tokens, 1).results().unwrap();
            for ((name, fastest), (_, expected)) in results(sets[0]).iter().zip(results(dotprod)) {
                assert!(*fastest == expected, "{name} with {tokens} tokens");
            }
        }
    }
}
