//! EXL2's 4-bit scales: `scale = f16((code + 1)^2 * unit)`.

use std::array::from_fn;
use std::sync::LazyLock;

use bytemuck::{Pod, Zeroable};
use half::f16;

use super::TILE;
use crate::simd::{HalfTable, Simd};

pub(super) fn scale(code: u8, unit: f16) -> f16 {
    f16::from_f32(f32::from(code + 1).powi(2) * unit.to_f32())
}

/// One group's scales in one tile.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct CodedScales {
    /// Byte j has column j low, and column j + 16 high.
    pub codes: [u8; TILE / 2],
    pub unit: f16,
}

/// The sixteen scales of every possible unit, by its bits. Looking scales up is several times
/// faster than computing them, and a matrix reads only one entry for each of its groups.
#[derive(Clone, Copy)]
pub(super) struct Decoder(&'static [HalfTable; 1 << u16::BITS]);

impl Decoder {
    pub fn new() -> Self {
        static SHARED: LazyLock<Decoder> = LazyLock::new(|| {
            let table = |unit| HalfTable::new(from_fn(|code| scale(code as u8, unit)));
            let tables = Vec::leak((0..=u16::MAX).map(f16::from_bits).map(table).collect());
            Decoder(tables.first_chunk().expect("there is one for each unit"))
        });
        *SHARED
    }

    #[inline(always)]
    pub fn decode<S: Simd>(self, s: S, scales: &CodedScales) -> [f16; TILE] {
        s.look_up_halves(&self.0[usize::from(scales.unit.to_bits())], &scales.codes)
    }
}
