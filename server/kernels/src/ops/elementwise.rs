//! Elementwise operations and norms. Each maps a row of activations to a row.

use std::sync::Arc;

use super::kv_cache::Heads;
use super::{Checked, Op, RowOp, Step};
use crate::buffer::{Buffer, Shape};
use crate::simd::{Simd, math, vectors, with_simd};
use crate::{Result, ensure};

/// A function from one row of each of `N` inputs to one row of output.
pub trait RowFunction<const N: usize>: Send + Sync + Sized + 'static {
    fn fits(&self, input_widths: [usize; N], output_width: usize) -> bool;

    fn apply<S: Simd>(&self, s: S, inputs: [&[f32]; N], output: &mut [f32]);

    fn into_op(self, inputs: [Buffer; N], output: Buffer) -> Result<Op> {
        ensure(
            inputs.iter().all(|input| output.can_be_output_for(input))
                && self.fits(inputs.each_ref().map(Buffer::width), output.width()),
            "the buffers do not fit the row operation",
        )?;
        Ok(Op::Row(Arc::new(Mapped {
            function: self,
            inputs,
            output,
        })))
    }
}

struct Mapped<F, const N: usize> {
    function: F,
    inputs: [Buffer; N],
    output: Buffer,
}

impl<F: RowFunction<N>, const N: usize> Checked for Mapped<F, N> {
    fn shape(&self) -> Shape {
        self.output.shape()
    }
}

impl<F: RowFunction<N>, const N: usize> RowOp for Mapped<F, N> {
    unsafe fn run(&self, step: &Step, row: usize) {
        // SAFETY: the row is this thread's alone in every buffer, and the output is no input.
        let (inputs, output) = unsafe {
            let inputs = self.inputs.each_ref().map(|input| input.row(row));
            (inputs, self.output.row_mut(row))
        };
        with_simd!(step.isa, |s| self.function.apply(s, inputs, output));
    }
}

pub struct Add;

impl RowFunction<2> for Add {
    fn fits(&self, inputs: [usize; 2], output: usize) -> bool {
        inputs == [output; 2]
    }

    #[inline(always)]
    fn apply<S: Simd>(&self, s: S, [a, b]: [&[f32]; 2], output: &mut [f32]) {
        for at in vectors::<S>(output.len()) {
            let sum = s.add(s.load_at(a, at, 0.0), s.load_at(b, at, 0.0));
            s.store_at(output, at, sum);
        }
    }
}

/// RMSNorm, or LayerNorm, which also subtracts the mean.
pub struct Norm {
    pub weight: Vec<f32>,
    pub bias: Option<Vec<f32>>,
    pub epsilon: f32,
    pub layer_norm: bool,
}

impl RowFunction<1> for Norm {
    fn fits(&self, [input]: [usize; 1], output: usize) -> bool {
        let bias = self.bias.as_ref().map_or(output, Vec::len);
        [input, self.weight.len(), bias] == [output; 3]
    }

    #[inline(always)]
    fn apply<S: Simd>(&self, s: S, [input]: [&[f32]; 1], output: &mut [f32]) {
        let width = input.len();
        let mut mean = 0.0;
        if self.layer_norm {
            let mut total = s.splat(0.0);
            for at in vectors::<S>(width) {
                total = s.add(total, s.load_at(input, at, 0.0));
            }
            mean = s.sum_lanes(total) / width as f32;
        }
        let mut squares = s.splat(0.0);
        for at in vectors::<S>(width) {
            let deviation = s.sub(s.load_at(input, at, mean), s.splat(mean));
            squares = s.mul_add(deviation, deviation, squares);
        }
        let variance = s.sum_lanes(squares) / width as f32;
        let gain = s.splat((variance + self.epsilon).sqrt().recip());
        for at in vectors::<S>(width) {
            let normed = s.mul(s.sub(s.load_at(input, at, 0.0), s.splat(mean)), gain);
            let mut value = s.mul(normed, s.load_at(&self.weight, at, 0.0));
            if let Some(bias) = &self.bias {
                value = s.add(value, s.load_at(bias, at, 0.0));
            }
            s.store_at(output, at, value);
        }
    }
}

/// QK-norm: an RMSNorm of each query head and each key head. The value heads are copied.
pub struct QkNorm {
    pub heads: Heads,
    pub query: Norm,
    pub key: Norm,
}

impl RowFunction<1> for QkNorm {
    fn fits(&self, [input]: [usize; 1], output: usize) -> bool {
        let Heads {
            query,
            key_value,
            size,
        } = self.heads;
        size > 0
            && [input, output] == [(query + 2 * key_value) * size; 2]
            && self.query.fits([size], size)
            && self.key.fits([size], size)
    }

    #[inline(always)]
    fn apply<S: Simd>(&self, s: S, [input]: [&[f32]; 1], output: &mut [f32]) {
        let heads = self.heads;
        let pairs = input.chunks(heads.size).zip(output.chunks_mut(heads.size));
        for (head, (input, output)) in pairs.enumerate() {
            if head < heads.query {
                self.query.apply(s, [input], output);
            } else if head < heads.query + heads.key_value {
                self.key.apply(s, [input], output);
            } else {
                output.copy_from_slice(input);
            }
        }
    }
}

#[derive(Clone, Copy)]
pub enum ActFn {
    Silu,
    Gelu,
    GeluTanh,
    Relu,
}

/// `act_fn(x) * factors`. When `gated`, the input is `[x, up]`, and `up` is a further factor.
pub struct Activation {
    pub act_fn: ActFn,
    pub gated: bool,
    pub factors: Option<Vec<f32>>,
}

impl RowFunction<1> for Activation {
    fn fits(&self, [input]: [usize; 1], output: usize) -> bool {
        input == output * (1 + usize::from(self.gated))
            && self.factors.as_ref().is_none_or(|f| f.len() == output)
    }

    #[inline(always)]
    fn apply<S: Simd>(&self, s: S, [input]: [&[f32]; 1], output: &mut [f32]) {
        let (input, up) = input.split_at(output.len());
        self.apply_from(s, 0, input, up, output);
    }
}

impl Activation {
    /// Computes a part of a row, whose first output is column `first`.
    #[inline(always)]
    pub(super) fn apply_from<S: Simd>(
        &self,
        s: S,
        first: usize,
        input: &[f32],
        up: &[f32],
        output: &mut [f32],
    ) {
        for at in vectors::<S>(output.len()) {
            let x = s.load_at(input, at, 0.0);
            let mut value = match self.act_fn {
                ActFn::Silu => math::times_sigmoid(s, x, x),
                ActFn::Gelu => math::gelu(s, x),
                ActFn::GeluTanh => math::gelu_tanh(s, x),
                ActFn::Relu => s.max(s.splat(0.0), x),
            };
            if self.gated {
                value = s.mul(value, s.load_at(up, at, 0.0));
            }
            if let Some(factors) = &self.factors {
                value = s.mul(value, s.load_at(factors, first + at, 0.0));
            }
            s.store_at(output, at, value);
        }
    }
}

/// `cap * tanh(x / cap)`.
pub struct SoftCap(pub f32);

impl RowFunction<1> for SoftCap {
    fn fits(&self, [input]: [usize; 1], output: usize) -> bool {
        input == output
    }

    #[inline(always)]
    fn apply<S: Simd>(&self, s: S, [input]: [&[f32]; 1], output: &mut [f32]) {
        for at in vectors::<S>(output.len()) {
            let capped = math::soft_cap(s, s.load_at(input, at, 0.0), self.0);
            s.store_at(output, at, capped);
        }
    }
}
