//! Weights that are more than one matrix: experts and adapters.

use std::sync::Arc;

use numpy::{PyReadonlyArray1, PyReadonlyArray2, PyUntypedArrayMethods};
use pyo3::prelude::*;

use super::data::{Buffer, Matrix};
use super::ops::{ActivationFields, Floats, activation, owned};
use crate::ops::experts::{self, Part};
use crate::ops::low_rank::{self, Update};
use crate::ops::rowwise::Permute;
use crate::{Error, Result};

/// Each matrix with its permutation, and the bias.
type ProjectionFields<'py> = (
    Vec<(PyRef<'py, Matrix>, Option<PyReadonlyArray1<'py, u32>>)>,
    Option<Floats<'py>>,
);

fn projection((matrices, bias): ProjectionFields) -> (Vec<Part>, Option<Vec<f32>>) {
    let parts = (matrices.into_iter())
        .map(|(matrix, order)| (matrix.0.clone(), order.map(owned).map(Permute)));
    (parts.collect(), bias.map(owned))
}

#[pyclass(frozen)]
pub struct Expert(Arc<experts::Expert>);

#[pymethods]
impl Expert {
    #[new]
    fn new(
        features: usize,
        up: ProjectionFields,
        fields: ActivationFields,
        down: ProjectionFields,
        rounds: bool,
    ) -> Result<Self> {
        let (up, down) = (projection(up), projection(down));
        let expert = experts::Expert::new(features, up, activation(fields)?, down, rounds)?;
        Ok(Self(Arc::new(expert)))
    }
}

#[pyclass(frozen)]
pub struct Experts(pub Arc<experts::Experts>);

#[pymethods]
impl Experts {
    #[new]
    fn new(all: Vec<PyRef<Expert>>, chosen: usize, renormalize: bool) -> Result<Self> {
        let all = all.iter().map(|expert| expert.0.clone()).collect();
        let experts = experts::Experts::new(all, chosen, renormalize)?;
        Ok(Self(Arc::new(experts)))
    }

    fn widths(&self) -> Widths {
        Widths(self.0.widths())
    }
}

#[pyclass(frozen, eq, hash)]
#[derive(PartialEq, Hash)]
pub struct Widths(experts::Widths);

#[pyclass(frozen)]
pub struct Workspace(pub Arc<experts::Workspace>);

#[pymethods]
impl Workspace {
    #[new]
    fn new(input: &Buffer, widths: &Widths) -> Result<Self> {
        let workspace = experts::Workspace::new(input.0.shape(), widths.0)?;
        Ok(Self(Arc::new(workspace)))
    }
}

type Table<'py> = PyReadonlyArray2<'py, f32>;

#[pyclass(frozen)]
pub struct LowRank(pub Arc<low_rank::LowRank>);

#[pymethods]
impl LowRank {
    /// Each update is its adapter, its first column, and the transposes of its two factors.
    #[new]
    fn new(updates: Vec<(usize, usize, Table, Table)>) -> Result<Self> {
        let updates = updates.iter().map(|(adapter, first_column, a, b)| {
            let rank = a.shape()[0];
            let fits = a.is_c_contiguous() && b.is_c_contiguous() && b.shape()[1] == rank;
            match (a.as_slice(), b.as_slice()) {
                (Ok(a), Ok(b)) if fits => Ok(Update {
                    adapter: *adapter,
                    first_column: *first_column,
                    rank,
                    a,
                    b,
                }),
                _ => Err(Error::Invalid(
                    "factors must be contiguous and share a rank",
                )),
            }
        });
        let weights = low_rank::LowRank::new(&updates.collect::<Result<Vec<_>>>()?)?;
        Ok(Self(Arc::new(weights)))
    }

    fn partials_width(&self) -> usize {
        self.0.partials_width()
    }
}
