//! What happens to a row on its way into a GEMM and out of it: permutations, and the Hadamard
//! transforms that surround a trellis matrix.

use std::ops::Range;

use super::elementwise::RowFunction;
use crate::simd::{Simd, vectors};
use crate::{Result, ensure};

/// A Hadamard transform mixes each run of this many values.
pub const HADAMARD: usize = 128;

/// `1 / sqrt(HADAMARD)`, which makes the transform its own inverse.
const NORMALIZER: f32 = std::f32::consts::FRAC_1_SQRT_2 / 8.0;

/// Puts an input in the order of a matrix's stored rows. Then, if there are scales, it multiplies
/// by them and applies the Hadamard transform.
#[derive(PartialEq)]
pub struct InputTransform {
    /// `output[i] = input[order[i]]`. `None` means in order.
    pub order: Option<Vec<u32>>,
    pub hadamard_scales: Option<Vec<f32>>,
}

impl RowFunction<1> for InputTransform {
    fn fits(&self, [input]: [usize; 1], output: usize) -> bool {
        let is_within = |order: &Vec<u32>| order.iter().all(|&index| (index as usize) < input);
        (self.order.as_ref()).map_or(input == output, |it| it.len() == output && is_within(it))
            && (self.hadamard_scales.as_ref())
                .is_none_or(|scales| scales.len() == output && output.is_multiple_of(HADAMARD))
    }

    #[inline(always)]
    fn apply<S: Simd>(&self, s: S, [input]: [&[f32]; 1], output: &mut [f32]) {
        match &self.order {
            None => output.copy_from_slice(input),
            Some(order) => {
                for (value, &index) in output.iter_mut().zip(order) {
                    *value = input[index as usize];
                }
            }
        }
        let Some(scales) = &self.hadamard_scales else {
            return;
        };
        let blocks = output.as_chunks_mut::<HADAMARD>().0;
        for (block, scales) in blocks.iter_mut().zip(scales.as_chunks().0) {
            multiply(s, block, scales);
            hadamard(s, block);
        }
    }
}

/// One matrix's part of a GEMM's output, as the loaders describe it.
pub struct OutputPart {
    pub stored_columns: usize,
    /// The Hadamard transform, and then these scales. `None` leaves the values as they are.
    pub hadamard_scales: Option<Vec<f32>>,
    /// The stored column of each output. `None` keeps all.
    pub columns: Option<Vec<u32>>,
}

/// Consecutive outputs that come from consecutive columns.
enum Run {
    Copied(Range<usize>),
    /// They are `kept` of the transformed block that starts at column `first`.
    Transformed {
        first: usize,
        scales: Box<[f32; HADAMARD]>,
        kept: Range<usize>,
    },
}

/// Turns the stored columns of matrices side by side into their outputs, and adds a bias.
pub struct OutputTransform {
    runs: Vec<Run>,
    bias: Option<Vec<f32>>,
    stored_columns: usize,
    outputs: usize,
}

impl OutputTransform {
    pub fn new(parts: Vec<OutputPart>, bias: Option<Vec<f32>>) -> Result<Self> {
        let (mut runs, mut start, mut outputs) = (Vec::new(), 0, 0);
        for part in parts {
            let width = part.stored_columns;
            let columns: Vec<usize> = match part.columns {
                Some(columns) => columns.iter().map(|&column| column as usize).collect(),
                None => (0..width).collect(),
            };
            ensure(
                columns.iter().all(|&column| column < width)
                    && (part.hadamard_scales.as_ref())
                        .is_none_or(|it| it.len() == width && width.is_multiple_of(HADAMARD)),
                "a transform's columns and scales must fit its matrix",
            )?;
            for run in columns.chunk_by(|a, b| a + 1 == *b && b % HADAMARD != 0) {
                let (block, offset) = (run[0] / HADAMARD, run[0] % HADAMARD);
                runs.push(match &part.hadamard_scales {
                    None => Run::Copied(start + run[0]..start + run[0] + run.len()),
                    Some(scales) => Run::Transformed {
                        first: start + block * HADAMARD,
                        scales: Box::new(scales.as_chunks().0[block]),
                        kept: offset..offset + run.len(),
                    },
                });
            }
            (start, outputs) = (start + width, outputs + columns.len());
        }
        let has_room = bias.as_ref().is_none_or(|bias| bias.len() == outputs);
        ensure(has_room, "a bias needs a value for each output")?;
        Ok(Self {
            runs,
            bias,
            stored_columns: start,
            outputs,
        })
    }

    pub fn outputs(&self) -> usize {
        self.outputs
    }
}

impl RowFunction<1> for OutputTransform {
    fn fits(&self, [input]: [usize; 1], output: usize) -> bool {
        (input, output) == (self.stored_columns, self.outputs)
    }

    #[inline(always)]
    fn apply<S: Simd>(&self, s: S, [input]: [&[f32]; 1], output: &mut [f32]) {
        let (mut block, mut written) = ([0.0; HADAMARD], 0);
        for run in &self.runs {
            let values = match run {
                Run::Copied(columns) => &input[columns.clone()],
                Run::Transformed {
                    first,
                    scales,
                    kept,
                } => {
                    block.copy_from_slice(&input[*first..][..HADAMARD]);
                    hadamard(s, &mut block);
                    multiply(s, &mut block, scales);
                    &block[kept.clone()]
                }
            };
            output[written..][..values.len()].copy_from_slice(values);
            written += values.len();
        }
        for (value, bias) in output.iter_mut().zip(self.bias.iter().flatten()) {
            *value += bias;
        }
    }
}

#[inline(always)]
fn multiply<S: Simd>(s: S, values: &mut [f32; HADAMARD], factors: &[f32; HADAMARD]) {
    for at in (0..HADAMARD).step_by(S::LANES) {
        let product = s.mul(s.load(&values[at..]), s.load(&factors[at..]));
        s.store(&mut values[at..], product);
    }
}

/// The fast Walsh-Hadamard transform in its constant-geometry form. Every stage pairs neighbours,
/// and puts their sums before their differences, so all seven are the same vector code.
#[inline(always)]
fn hadamard<S: Simd>(s: S, values: &mut [f32; HADAMARD]) {
    for _ in 0..HADAMARD.ilog2() {
        let pairs = *values;
        butterflies(s, &pairs, values);
    }
    multiply(s, values, &[NORMALIZER; HADAMARD]);
}

/// One stage of [`hadamard`], on a whole number of pairs of vectors.
#[inline(always)]
pub(super) fn butterflies<S: Simd>(s: S, pairs: &[f32], output: &mut [f32]) {
    let half = pairs.len() / 2;
    for at in vectors::<S>(half) {
        let second = 2 * at + S::LANES;
        let (even, odd) = s.deinterleave(s.load(&pairs[2 * at..]), s.load(&pairs[second..]));
        s.store(&mut output[at..], s.add(even, odd));
        s.store(&mut output[half + at..], s.sub(even, odd));
    }
}
