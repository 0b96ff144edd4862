//! The floating-point types that weights and the KV cache are stored in.

use bytemuck::Pod;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::simd::{MAX_LANES, Simd};

pub trait Element: Pod + Send + Sync {
    fn load<S: Simd>(s: S, from: &[Self]) -> S::Floats;
    /// Stores one vector, rounding to nearest.
    fn store<S: Simd>(s: S, to: &mut [Self], value: S::Floats);
    /// Converts to `f32`. The slices must be equally long.
    fn widen(from: &[Self], to: &mut [f32]);
}

impl Element for f32 {
    #[inline(always)]
    fn load<S: Simd>(s: S, from: &[Self]) -> S::Floats {
        s.load(from)
    }

    #[inline(always)]
    fn store<S: Simd>(s: S, to: &mut [Self], value: S::Floats) {
        s.store(to, value);
    }

    fn widen(from: &[Self], to: &mut [f32]) {
        to.copy_from_slice(from);
    }
}

macro_rules! half_element {
    ($type:ty, $load:ident, $store:path) => {
        impl Element for $type {
            #[inline(always)]
            fn load<S: Simd>(s: S, from: &[Self]) -> S::Floats {
                s.$load(from)
            }

            #[inline(always)]
            fn store<S: Simd>(s: S, to: &mut [Self], value: S::Floats) {
                $store(s, to, value);
            }

            fn widen(from: &[Self], to: &mut [f32]) {
                from.convert_to_f32_slice(to);
            }
        }
    };
}

half_element!(f16, load_f16, Simd::store_f16);
half_element!(bf16, load_bf16, store_bf16);

#[inline(always)]
fn store_bf16<S: Simd>(s: S, to: &mut [bf16], value: S::Floats) {
    let mut lanes = [0.0; MAX_LANES];
    s.store(&mut lanes, value);
    for lane in 0..S::LANES {
        to[lane] = bf16::from_f32(lanes[lane]);
    }
}

/// An [`Element`] chosen at run time.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Dtype {
    Float32,
    Float16,
    Bfloat16,
}

impl Dtype {
    pub fn size(self) -> usize {
        with_element!(self, |E| size_of::<E>())
    }
}

/// Evaluates `$body` with `$E` naming the [`Element`] of `$dtype`.
macro_rules! with_element {
    ($dtype:expr, |$E:ident| $body:expr) => {
        match $dtype {
            $crate::element::Dtype::Float32 => {
                type $E = f32;
                $body
            }
            $crate::element::Dtype::Float16 => {
                type $E = half::f16;
                $body
            }
            $crate::element::Dtype::Bfloat16 => {
                type $E = half::bf16;
                $body
            }
        }
    };
}

pub(crate) use with_element;
