//! One tile's rows of scales and of zero points, as a kernel reads them.

use bytemuck::cast_slice;
use half::f16;

use super::TILE;
use super::table::{Nibbles, ROWS_AHEAD, read_ahead};
use crate::memory::prefetch;
use crate::simd::{E4M3_GAIN, HalfTable, Simd};

/// Vectors in a tile at the narrowest vector width.
pub(super) const MAX_VECTORS: usize = TILE / 4;

/// One row of a table in one tile, as a vector for each `LANES` columns.
pub(super) type Vectors<T> = [T; MAX_VECTORS];

/// A tile of a short run takes less time than a read from memory.
const TILES_AHEAD: usize = 3;

/// Evaluates to the [`Vectors`] whose vector at each `$column` is `$value`.
macro_rules! vectors {
    ($fill:expr, |$column:ident| $value:expr) => {{
        let mut vectors = [$fill; MAX_VECTORS];
        for vector in 0..TILE / S::LANES {
            let $column = vector * S::LANES;
            vectors[vector] = $value;
        }
        vectors
    }};
}

/// Scales or offsets of any kind.
#[derive(Clone, Copy)]
pub(super) enum ScaleRows<'a> {
    Plain(PlainRows<'a>),
    Coded(CodedRows<'a>),
    Nested(NestedRows<'a>),
}

impl<'a> ScaleRows<'a> {
    #[inline(always)]
    pub fn load<S: Simd>(self, s: S, row: usize) -> Vectors<S::Floats> {
        match self {
            Self::Plain(rows) => rows.load(s, row),
            Self::Coded(rows) => widen(s, &rows.read(s, row)),
            Self::Nested(rows) => rows.load(s, row),
        }
    }

    /// The same rows, if the scales are float16 numbers.
    #[inline(always)]
    pub fn halves(self) -> Option<HalfRows<'a>> {
        match self {
            Self::Plain(PlainRows::Half(rows)) => Some(HalfRows::Plain(rows)),
            Self::Coded(rows) => Some(HalfRows::Coded(rows)),
            _ => None,
        }
    }
}

#[derive(Clone, Copy)]
pub(super) enum HalfRows<'a> {
    Plain(&'a [[f16; TILE]]),
    Coded(CodedRows<'a>),
}

impl HalfRows<'_> {
    #[inline(always)]
    pub fn read<S: Simd>(self, s: S, row: usize) -> [f16; TILE] {
        match self {
            Self::Plain(rows) => *read_ahead(rows, row),
            Self::Coded(rows) => rows.read(s, row),
        }
    }
}

#[derive(Clone, Copy)]
pub(super) enum PlainRows<'a> {
    Half(&'a [[f16; TILE]]),
    Float(&'a [[f32; TILE]]),
}

impl PlainRows<'_> {
    #[inline(always)]
    fn load<S: Simd>(self, s: S, row: usize) -> Vectors<S::Floats> {
        match self {
            Self::Half(rows) => widen(s, read_ahead(rows, row)),
            Self::Float(rows) => {
                let floats = read_ahead(rows, row);
                vectors!(s.splat(0.0), |column| s.load(&floats[column..]))
            }
        }
    }
}

/// Each row's codes, and the sixteen scales that they choose from.
#[derive(Clone, Copy)]
pub(super) struct CodedRows<'a> {
    pub codes: &'a [Nibbles],
    pub tables: &'a [HalfTable],
}

impl CodedRows<'_> {
    #[inline(always)]
    pub fn read<S: Simd>(self, s: S, row: usize) -> [f16; TILE] {
        let table = &self.tables[..self.codes.len()][row];
        s.look_up_halves(table, read_ahead(self.codes, row))
    }

    /// Prefetches the first of a run's rows in a later tile. EXL2's matrices have several runs, so
    /// reading ahead from the end of one reaches the next run's rows, and not the next tile's.
    #[inline(always)]
    pub fn prefetch_later_tile(self, first_row: usize) {
        let later = TILES_AHEAD * self.codes.len() + first_row;
        prefetch(self.codes.as_ptr().wrapping_add(later), ROWS_AHEAD);
    }
}

/// Scales that are a code times a unit, which `1 << span_shift` rows share.
#[derive(Clone, Copy)]
pub(super) struct NestedRows<'a> {
    pub codes: &'a [[u8; TILE]],
    /// Whether the codes are E4M3 numbers. If not, they are signed bytes.
    pub is_e4m3: bool,
    pub units: PlainRows<'a>,
    pub span_shift: u32,
}

impl NestedRows<'_> {
    #[inline(always)]
    pub fn load<S: Simd>(self, s: S, row: usize) -> Vectors<S::Floats> {
        let codes = read_ahead(self.codes, row);
        let units = self.units.load(s, row >> self.span_shift);
        vectors!(s.splat(0.0), |column| {
            let code = if self.is_e4m3 {
                s.mul(s.load_e4m3(&codes[column..]), s.splat(E4M3_GAIN))
            } else {
                s.float(s.load_signed_bytes(cast_slice(&codes[column..])))
            };
            s.mul(code, units[column / S::LANES])
        })
    }
}

#[derive(Clone, Copy)]
pub(super) enum ZeroRows<'a> {
    /// 2^(bits - 1) throughout.
    Midpoint,
    Nibbles(&'a [Nibbles]),
    Bytes(&'a [[u8; TILE]]),
}

impl ZeroRows<'_> {
    #[inline(always)]
    pub fn load<S: Simd>(self, s: S, row: usize, bits: usize) -> Vectors<S::Ints> {
        let midpoint = s.splat_int(1 << (bits - 1));
        match self {
            Self::Midpoint => [midpoint; MAX_VECTORS],
            Self::Nibbles(rows) => {
                let packed = read_ahead(rows, row);
                vectors!(midpoint, |column| nibbles(s, packed, column))
            }
            Self::Bytes(rows) => {
                let bytes = read_ahead(rows, row);
                vectors!(midpoint, |column| s.load_bytes(&bytes[column..]))
            }
        }
    }
}

#[inline(always)]
fn widen<S: Simd>(s: S, halves: &[f16; TILE]) -> Vectors<S::Floats> {
    vectors!(s.splat(0.0), |column| s.load_f16(&halves[column..]))
}

#[inline(always)]
fn nibbles<S: Simd>(s: S, packed: &Nibbles, column: usize) -> S::Ints {
    let bytes = s.load_bytes(&packed[column % packed.len()..]);
    if column < packed.len() {
        s.and(bytes, s.splat_int(0xf))
    } else {
        s.shift_right(bytes, 4)
    }
}
