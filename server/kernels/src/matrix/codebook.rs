//! A table of up to 16 values, for which a matrix's codes stand.

use std::array::from_fn;

use super::stored::{Reader, Writer};
use crate::simd::Simd;
use crate::{Result, ensure};

/// The most bits in a code.
pub(super) const MAX_CODE_BITS: usize = 4;

/// Levels that fit in this many bits take a faster dot product on some processors.
pub(super) const NARROW_BITS: usize = 5;

/// The integer GEMM takes a value as `level * step`, and the float GEMM takes it as it is.
pub(super) struct Codebook {
    pub levels: [i8; 16],
    pub step: f32,
    /// Plane p has byte p of each value, since vectors can look up only bytes.
    planes: [[u8; 16]; 4],
}

impl Codebook {
    pub fn new(values: &[f32], step: f32) -> Result<Self> {
        let level = |value: f32| (value / step).round_ties_even();
        ensure(
            values.len() <= 1 << MAX_CODE_BITS && values.iter().all(|&it| level(it).abs() <= 127.0),
            "a codebook has at most 16 values, each within 127 steps of zero",
        )?;
        let values: [f32; 16] = from_fn(|code| values.get(code).copied().unwrap_or(0.0));
        Ok(Self {
            levels: values.map(|value| level(value) as i8),
            step,
            planes: from_fn(|plane| values.map(|value| value.to_le_bytes()[plane])),
        })
    }

    pub fn save(&self, to: &mut Writer) {
        for code in 0..1 << MAX_CODE_BITS {
            to.float(f32::from_le_bytes(self.planes.map(|plane| plane[code])));
        }
        to.float(self.step);
    }

    pub fn restore(from: &mut Reader) -> Result<Self> {
        let values = (0..1 << MAX_CODE_BITS).map(|_| from.float());
        Self::new(&values.collect::<Result<Vec<_>>>()?, from.float()?)
    }

    pub fn is_narrow(&self) -> bool {
        (self.levels.iter()).all(|level| level.unsigned_abs() < 1 << (NARROW_BITS - 1))
    }

    /// The value of the code in each lane.
    #[inline(always)]
    pub fn values<S: Simd>(&self, s: S, codes: S::Ints) -> S::Floats {
        let mut bits = s.splat_int(0);
        for plane in 0..4 {
            let bytes = s.look_up_bytes(&self.planes[plane], codes);
            let byte = s.and(bytes, s.splat_int(0xff));
            bits = s.xor(bits, s.shift_left(byte, 8 * plane as u32));
        }
        s.as_floats(bits)
    }
}
