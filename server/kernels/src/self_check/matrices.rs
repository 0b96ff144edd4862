//! A random matrix for each kind of weight that has a kernel of its own.

use half::{bf16, f16};

use super::random::Random;
use super::{COLUMNS, WIDTH};
use crate::Result;
use crate::element::Dtype;
use crate::matrix::{
    DenseMatrix, Group, Matrix, PackedMatrix, PackedSource, PlainSource, QUANT_BLOCK, ScaleSource,
    TILE, TrellisCodebook, TrellisMatrix, ValueSource,
};

const BLOCKS: usize = WIDTH / QUANT_BLOCK;

/// Every matrix has [`WIDTH`] inputs.
pub(super) fn every_kind(random: &mut Random) -> Result<Vec<Matrix>> {
    let weight = random.many(COLUMNS * WIDTH, |it| bf16::from_f32(it.float()));
    let dense = DenseMatrix::new(bytemuck::cast_slice(&weight), Dtype::Bfloat16, WIDTH)?;
    let mut matrices = vec![
        Matrix::Dense(dense),
        mixed(random, true)?,
        mixed(random, false)?,
    ];
    for has_half_blocks in [false, true] {
        matrices.extend(uniform(random, has_half_blocks)?);
    }
    for (codebook, half_bits) in [
        (TrellisCodebook::Mul1, 7),
        (TrellisCodebook::Mul1, 16),
        (TrellisCodebook::Mcg, 4),
        (TrellisCodebook::ThreeInst, 10),
    ] {
        let trellis = random.many(WIDTH * TILE * half_bits / 32, |it| it.word() as u16);
        let matrix = TrellisMatrix::new(&trellis, WIDTH, TILE, codebook)?;
        matrices.push(Matrix::Trellis(matrix));
    }
    Ok(matrices)
}

/// A matrix with every bit width, and either coded scales, or plain scales and zero points.
fn mixed(random: &mut Random, coded: bool) -> Result<Matrix> {
    let rows = QUANT_BLOCK;
    let groups = [8, 6, 5, 4, 4, 3, 2].map(|bits| Group { rows, bits });
    let packed_rows: usize = groups.iter().map(|g| g.rows / QUANT_BLOCK * g.bits).sum();
    let entries = groups.len() * COLUMNS;
    let codes = random.many(entries, |it| it.word() as u8 % 12 + 4);
    // Scales of like size can become integer multipliers, which is a kernel of its own.
    let scales = random.many(entries, |it| f16::from_f32(it.float() / 4.0 + 1.0));
    let zeros = groups.map(|g| random.many(COLUMNS, |it| it.word() as u8 >> (8 - g.bits)));
    let (zeros, units) = (zeros.concat(), vec![scales[0]; entries]);
    let source = PackedSource {
        columns: COLUMNS,
        groups: &groups,
        words: &random.many(packed_rows * COLUMNS, Random::word),
        scales: if coded {
            let (codes, units) = (&codes, &units);
            ScaleSource::Coded { codes, units }
        } else {
            ScaleSource::Plain(PlainSource::Half(&scales))
        },
        has_half_blocks: false,
        values: ValueSource::Zeros((!coded).then_some(&zeros)),
    };
    PackedMatrix::new(&source).map(Matrix::Packed)
}

/// Matrices with nested scales and groups of one block, in each kind of values.
fn uniform(random: &mut Random, has_half_blocks: bool) -> Result<Vec<Matrix>> {
    // Codes without this bit are finite as E4M3 numbers.
    let finite = |random: &mut Random| random.word() & !0x0808_0808;
    let rows = BLOCKS << usize::from(has_half_blocks);
    let codes = random.many(rows * COLUMNS, |it| finite(it) as u8);
    let units = random.many(rows.div_ceil(4) * COLUMNS, Random::float);
    let halves: Vec<_> = units.iter().copied().map(f16::from_f32).collect();
    let nested = |is_e4m3| ScaleSource::Nested {
        codes: &codes,
        is_e4m3,
        units: if is_e4m3 {
            PlainSource::Float(&units)
        } else {
            PlainSource::Half(&halves)
        },
        span: 4,
    };
    let values = &random.many(16, Random::float);
    let codebook = |step| ValueSource::Codebook { values, step };
    let kinds = [
        (6, ValueSource::Zeros(None)),
        (5, ValueSource::Offsets(nested(false))),
        (4, ValueSource::Offsets(nested(false))),
        (4, codebook(2.0 / 127.0)),
        (4, codebook(2.0 / 12.0)),
        (8, ValueSource::E4m3),
    ];
    let matrices = kinds.into_iter().map(|(bits, values)| {
        let rows = QUANT_BLOCK;
        let source = PackedSource {
            columns: COLUMNS,
            groups: &[Group { rows, bits }; BLOCKS],
            words: &random.many(BLOCKS * bits * COLUMNS, finite),
            scales: nested(matches!(values, ValueSource::Codebook { .. })),
            has_half_blocks,
            values,
        };
        PackedMatrix::new(&source).map(Matrix::Packed)
    });
    matrices.collect()
}
