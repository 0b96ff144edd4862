//! Loads a group's scales, offsets and zero points, of whichever kinds the matrix has.

use super::decoding::Decoding;
use super::run::TileRun;
use crate::matrix::TILE;
use crate::matrix::scale_rows::{MAX_VECTORS, ScaleRows, Vectors, ZeroRows};
use crate::simd::Simd;

/// What one group has for each column of a tile. A block has one or two *parts*, each with its own
/// scale.
pub(super) struct GroupTables<S: Simd, const PARTS: usize> {
    pub scales: [Vectors<S::Floats>; PARTS],
    pub offsets: [Vectors<S::Floats>; PARTS],
    pub zeros: Vectors<S::Ints>,
}

/// The rows from which [`GroupTables`] are loaded.
#[derive(Clone, Copy)]
pub(super) struct TileRows<'a> {
    scales: ScaleRows<'a>,
    offsets: Option<ScaleRows<'a>>,
    zeros: ZeroRows<'a>,
    /// As [`Decoding::step`].
    step: Option<f32>,
}

impl<'a> TileRows<'a> {
    #[inline(always)]
    pub fn new(run: &TileRun<'a>, decoding: &'a impl Decoding) -> Self {
        Self {
            scales: run.scales,
            offsets: decoding.offsets().map(|table| table.of_tile(run.tile)),
            zeros: decoding.zeros().of_tile(run.tile),
            step: decoding.step(),
        }
    }

    #[inline(always)]
    pub fn load<S: Simd, const PARTS: usize>(
        self,
        s: S,
        group: usize,
        bits: usize,
    ) -> GroupTables<S, PARTS> {
        let mut tables = GroupTables {
            scales: [[s.splat(0.0); MAX_VECTORS]; PARTS],
            offsets: [[s.splat(0.0); MAX_VECTORS]; PARTS],
            zeros: self.zeros.load(s, group, bits),
        };
        // LLVM would not unroll a loop of this size, and the tables would then leave the registers.
        self.load_part(s, group, 0, &mut tables);
        if PARTS == 2 {
            self.load_part(s, group, 1, &mut tables);
        }
        tables
    }

    #[inline(always)]
    fn load_part<S: Simd, const PARTS: usize>(
        self,
        s: S,
        group: usize,
        part: usize,
        tables: &mut GroupTables<S, PARTS>,
    ) {
        let row = group * PARTS + part;
        tables.scales[part] = self.scales.load(s, row);
        if let Some(step) = self.step {
            for scale in &mut tables.scales[part][..TILE / S::LANES] {
                *scale = s.mul(*scale, s.splat(step));
            }
        }
        if let Some(offsets) = self.offsets {
            tables.offsets[part] = offsets.load(s, row);
        }
    }
}
