//! One tile's rows of scales, for kernels that are compiled for one kind of them.

use bytemuck::cast_slice;
use half::f16;

use super::TILE;
use super::coded_scales::{CodedScales, Decoder};
use super::scales::read_ahead;
use crate::simd::Simd;

/// Scales that are float16 numbers.
#[derive(Clone, Copy)]
pub(super) enum HalfRows<'a> {
    Plain(&'a [[f16; TILE]]),
    Coded(&'a [CodedScales], Decoder),
}

impl HalfRows<'_> {
    #[inline(always)]
    pub fn read<S: Simd>(self, s: S, row: usize) -> [f16; TILE] {
        match self {
            Self::Plain(rows) => *read_ahead(rows, row),
            Self::Coded(rows, decoder) => decoder.decode(s, read_ahead(rows, row)),
        }
    }
}

/// Scales that are a signed byte times a unit, which `1 << span_shift` rows share.
#[derive(Clone, Copy)]
pub(super) struct NestedRows<'a> {
    pub codes: &'a [[u8; TILE]],
    pub units: &'a [[f16; TILE]],
    pub span_shift: u32,
}

impl<'a> NestedRows<'a> {
    #[inline(always)]
    pub fn read(self, row: usize) -> NestedRow<'a> {
        NestedRow {
            codes: read_ahead(self.codes, row),
            units: read_ahead(self.units, row >> self.span_shift),
        }
    }
}

pub(super) struct NestedRow<'a> {
    codes: &'a [u8; TILE],
    units: &'a [f16; TILE],
}

impl NestedRow<'_> {
    #[inline(always)]
    pub fn load<S: Simd>(&self, s: S, vector: usize) -> S::Floats {
        let codes = s.load_signed_bytes(cast_slice(&self.codes[vector * S::LANES..]));
        s.mul(s.float(codes), s.load_f16(&self.units[vector * S::LANES..]))
    }
}
