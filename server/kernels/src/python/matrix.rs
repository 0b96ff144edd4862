//! A constructor for each encoding of a matrix.

use std::sync::Arc;

use bytemuck::{Pod, try_cast_slice};
use numpy::{PyReadonlyArray2, PyUntypedArrayMethods};
use pyo3::prelude::*;

use super::data::dtype;
use crate::element::Dtype;
use crate::matrix::{
    self, DenseMatrix, Group, PackedMatrix, PackedSource, PlainSource, ScaleSource,
    TrellisCodebook, TrellisMatrix, ValueSource,
};
use crate::{Error, Result};

#[pyclass(frozen)]
pub struct Matrix(pub Arc<matrix::Matrix>);

/// NumPy has no bfloat16, so arrays of any float type cross as their bytes.
type Bytes<'py> = PyReadonlyArray2<'py, u8>;

fn elements<'a, T: Pod>(array: &'a Bytes) -> Result<&'a [T]> {
    let bytes = array.as_slice().ok().filter(|_| array.is_c_contiguous());
    let elements = bytes.and_then(|bytes| try_cast_slice(bytes).ok());
    elements.ok_or(Error::Invalid("arrays must be contiguous and aligned"))
}

/// A table of scales or offsets. With `codes`, `floats` has their units.
#[derive(FromPyObject)]
struct Table<'py> {
    floats: Bytes<'py>,
    float_dtype: String,
    /// The codes, their type, and how many of their rows share a row of units.
    codes: Option<(Bytes<'py>, String, usize)>,
}

impl Table<'_> {
    fn source(&self) -> Result<ScaleSource<'_>> {
        let floats = match dtype(&self.float_dtype)? {
            Dtype::Float16 => PlainSource::Half(elements(&self.floats)?),
            Dtype::Float32 => PlainSource::Float(elements(&self.floats)?),
            Dtype::Bfloat16 => return Err(Error::Invalid("scales must be float16 or float32")),
        };
        let Some((codes, code_dtype, span)) = &self.codes else {
            return Ok(ScaleSource::Plain(floats));
        };
        let codes = elements(codes)?;
        match (code_dtype.as_str(), floats) {
            ("uint8", PlainSource::Half(units)) => Ok(ScaleSource::Coded { codes, units }),
            ("int8" | "float8_e4m3fn", units) => Ok(ScaleSource::Nested {
                codes,
                is_e4m3: code_dtype != "int8",
                units,
                span: *span,
            }),
            _ => Err(Error::Invalid("unknown kind of quantized scales")),
        }
    }
}

/// What a packed matrix has besides its scales. At most one field is set.
#[derive(FromPyObject)]
struct Values<'py> {
    zeros: Option<Bytes<'py>>,
    offsets: Option<Table<'py>>,
    /// The values, and the step to whose multiples the integer GEMM rounds them.
    codebook: Option<(Vec<f32>, f32)>,
    is_e4m3: bool,
}

impl Values<'_> {
    fn source(&self) -> Result<ValueSource<'_>> {
        match (&self.zeros, &self.offsets, &self.codebook, self.is_e4m3) {
            (zeros, None, None, false) => {
                let zeros = zeros.as_ref().map(elements).transpose()?;
                Ok(ValueSource::Zeros(zeros))
            }
            (None, Some(offsets), None, false) => offsets.source().map(ValueSource::Offsets),
            (None, None, Some((values, step)), false) => Ok(ValueSource::Codebook {
                values,
                step: *step,
            }),
            (None, None, None, true) => Ok(ValueSource::E4m3),
            _ => Err(Error::Invalid("a matrix has one kind of values")),
        }
    }
}

#[pymethods]
impl Matrix {
    #[staticmethod]
    fn packed(
        words: Bytes,
        groups: Vec<(usize, usize)>,
        scales: Table,
        has_half_blocks: bool,
        values: Values,
    ) -> Result<Self> {
        let groups: Vec<_> = (groups.into_iter())
            .map(|(rows, bits)| Group { rows, bits })
            .collect();
        let matrix = PackedMatrix::new(&PackedSource {
            columns: words.shape()[1] / size_of::<u32>(),
            groups: &groups,
            words: elements(&words)?,
            scales: scales.source()?,
            has_half_blocks,
            values: values.source()?,
        })?;
        Ok(Self(Arc::new(matrix::Matrix::Packed(matrix))))
    }

    #[staticmethod]
    fn trellis(trellis: Bytes, rows: usize, columns: usize, codebook: &str) -> Result<Self> {
        let codebook = match codebook {
            "3inst" => TrellisCodebook::ThreeInst,
            "mcg" => TrellisCodebook::Mcg,
            "mul1" => TrellisCodebook::Mul1,
            _ => return Err(Error::Invalid("unknown trellis codebook")),
        };
        let matrix = TrellisMatrix::new(elements(&trellis)?, rows, columns, codebook)?;
        Ok(Self(Arc::new(matrix::Matrix::Trellis(matrix))))
    }

    #[staticmethod]
    fn dense(weight: Bytes, weight_dtype: &str) -> Result<Self> {
        let dtype = dtype(weight_dtype)?;
        let matrix = DenseMatrix::new(elements(&weight)?, dtype, weight.shape()[1] / dtype.size())?;
        Ok(Self(Arc::new(matrix::Matrix::Dense(matrix))))
    }

    #[getter]
    fn takes_q8(&self) -> bool {
        self.0.takes_q8()
    }
}
