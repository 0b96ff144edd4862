//! Reads a tile's scales, group by group. The kernel is compiled for each way of storing them,
//! since with one token it would otherwise spend a tenth of its time on telling them apart.

use half::f16;

use super::scaling::{FloatScales, OWN_ZEROS, Scaling, WithOffsets};
use crate::matrix::integer::run::TileRun;
use crate::matrix::packed::{Run, Values};
use crate::matrix::q8::Q8Block;
use crate::matrix::scale_rows::{CodedRows, HalfRows, NestedRows, PlainRows, ScaleRows, ZeroRows};
use crate::matrix::streams::Lines;
use crate::matrix::{PackedMatrix, TILE};
use crate::simd::Simd;

const MISMATCH: &str = "`try_gemm` has chosen by the kind of scales";

pub(super) trait Groups<'a>: Copy {
    /// Whether these are only used where each group is one block.
    const ONE_BLOCK: bool = true;

    type Scaling<S: Simd>: Scaling<S>;

    fn of(run: &TileRun<'a>) -> Self;

    fn read<S: Simd>(self, s: S, group: usize) -> Self::Scaling<S>;

    #[inline(always)]
    fn for_each_block<S: Simd, const BITS: usize>(
        self,
        s: S,
        run: &TileRun<'a>,
        visit: impl FnMut(&Self::Scaling<S>, Lines<'a, BITS>, &'a [Q8Block]),
    ) {
        if Self::ONE_BLOCK {
            run.for_each_one_block_group(self.reader(s), visit);
        } else {
            run.for_each_block(self.reader(s), visit);
        }
    }

    #[inline(always)]
    fn reader<S: Simd>(self, s: S) -> impl Fn(usize) -> Self::Scaling<S> {
        #[inline(always)]
        move |group| self.read(s, group)
    }
}

/// Float16 scales of either kind, in groups of any size, as in GPTQ and AWQ.
#[derive(Clone, Copy)]
pub(super) struct AnyHalves<'a, const ZERO: i32> {
    scales: HalfRows<'a>,
    zeros: ZeroRows<'a>,
}

impl<'a, const ZERO: i32> Groups<'a> for AnyHalves<'a, ZERO> {
    const ONE_BLOCK: bool = false;

    type Scaling<S: Simd> = FloatScales<S, ZERO>;

    #[inline(always)]
    fn of(run: &TileRun<'a>) -> Self {
        match (run.scales.halves(), &run.matrix.values) {
            (Some(scales), Values::Zeros(zeros)) => Self {
                scales,
                zeros: zeros.of_tile(run.tile),
            },
            _ => unreachable!("{MISMATCH}"),
        }
    }

    #[inline(always)]
    fn read<S: Simd>(self, s: S, group: usize) -> Self::Scaling<S> {
        let scales = self.scales.read(s, group);
        match ZERO {
            OWN_ZEROS => FloatScales::with_zeros(s, scales, self.zeros.load(s, group, 4)),
            _ => FloatScales::new(s, scales),
        }
    }
}

/// A float16 scale for each block, as in Q4_0.
#[derive(Clone, Copy)]
pub(super) struct PlainHalves<'a, const ZERO: i32>(&'a [[f16; TILE]]);

impl<'a, const ZERO: i32> Groups<'a> for PlainHalves<'a, ZERO> {
    type Scaling<S: Simd> = FloatScales<S, ZERO>;

    #[inline(always)]
    fn of(run: &TileRun<'a>) -> Self {
        match run.scales.halves() {
            Some(HalfRows::Plain(rows)) => Self(rows),
            _ => unreachable!("{MISMATCH}"),
        }
    }

    #[inline(always)]
    fn read<S: Simd>(self, s: S, group: usize) -> Self::Scaling<S> {
        FloatScales::new(s, HalfRows::Plain(self.0).read(s, group))
    }
}

/// A 4-bit scale for each block, as in EXL2.
#[derive(Clone, Copy)]
pub(super) struct CodedHalves<'a, const ZERO: i32>(CodedRows<'a>);

impl<'a, const ZERO: i32> Groups<'a> for CodedHalves<'a, ZERO> {
    type Scaling<S: Simd> = FloatScales<S, ZERO>;

    #[inline(always)]
    fn of(run: &TileRun<'a>) -> Self {
        match run.scales.halves() {
            Some(HalfRows::Coded(rows)) => Self(rows),
            _ => unreachable!("{MISMATCH}"),
        }
    }

    #[inline(always)]
    fn read<S: Simd>(self, s: S, group: usize) -> Self::Scaling<S> {
        FloatScales::new(s, self.0.read(s, group))
    }
}

/// The scales and offsets of Q4_K. They have too many bits to become multipliers.
#[derive(Clone, Copy)]
pub(super) struct KQuant<'a> {
    scales: NestedRows<'a>,
    offsets: NestedRows<'a>,
}

impl<'a> KQuant<'a> {
    pub fn suits(matrix: &'a PackedMatrix, run: &Run) -> bool {
        run.has_one_block_groups() && Self::of_tile(matrix, 0).is_some()
    }

    #[inline(always)]
    fn of_tile(matrix: &'a PackedMatrix, tile: usize) -> Option<Self> {
        let Values::Offsets(offsets) = &matrix.values else {
            return None;
        };
        Some(Self {
            scales: Self::rows(matrix.scales.of_tile(tile))?,
            offsets: Self::rows(offsets.of_tile(tile))?,
        })
    }

    /// Once this has matched, the compiler knows the types of the codes and the units.
    #[inline(always)]
    fn rows(rows: ScaleRows<'a>) -> Option<NestedRows<'a>> {
        match rows {
            ScaleRows::Nested(
                rows @ NestedRows {
                    is_e4m3: false,
                    units: PlainRows::Half(_),
                    ..
                },
            ) => Some(rows),
            _ => None,
        }
    }
}

impl<'a> Groups<'a> for KQuant<'a> {
    type Scaling<S: Simd> = WithOffsets<S>;

    #[inline(always)]
    fn of(run: &TileRun<'a>) -> Self {
        Self::of_tile(run.matrix, run.tile).expect(MISMATCH)
    }

    #[inline(always)]
    fn read<S: Simd>(self, s: S, group: usize) -> Self::Scaling<S> {
        WithOffsets {
            scales: self.scales.load(s, group),
            offsets: self.offsets.load(s, group),
        }
    }
}
