//! The experts of a layer. Each has its own permutations, groups and padding.

use std::sync::Arc;

use crate::matrix::{BLOCK, Matrix, TILE};
use crate::ops::rowwise::{Activation, Permute, RowFunction};
use crate::{Result, ensure};

/// A matrix, with what puts its input in stored-row order.
pub type Part = (Arc<Matrix>, Option<Permute>);

/// A form in which matrices read their input. Those that read it alike share one.
pub(super) struct Form {
    pub order: Option<Permute>,
    pub rounded: bool,
    /// In blocks if it is rounded, and otherwise in floats.
    pub width: usize,
    /// The widths of the earlier forms that are counted in the same unit.
    pub offset: usize,
}

/// Matrices side by side over one input, plus a bias.
pub(super) struct Projection {
    pub forms: Vec<Form>,
    /// Each with the index of its form.
    pub matrices: Vec<(Arc<Matrix>, usize)>,
    pub bias: Option<Vec<f32>>,
    pub inputs: usize,
    pub columns: usize,
    pub tiles: usize,
}

impl Projection {
    fn new(
        (parts, bias): (Vec<Part>, Option<Vec<f32>>),
        inputs: usize,
        rounds: bool,
    ) -> Result<Self> {
        let mut projection = Self {
            forms: Vec::new(),
            matrices: Vec::new(),
            bias,
            inputs,
            columns: 0,
            tiles: 0,
        };
        for (matrix, order) in parts {
            let stored = matrix.inputs();
            let fits = (order.as_ref()).map_or(stored == inputs, |o| o.fits([inputs], stored));
            ensure(fits, "an expert's matrix does not fit its input")?;
            let rounded = rounds && matches!(*matrix, Matrix::Packed(_));
            let form = projection.form(order, rounded, stored);
            projection.columns += matrix.columns();
            projection.tiles += matrix.columns().div_ceil(TILE);
            projection.matrices.push((matrix, form));
        }
        let biases = (projection.bias.as_ref()).map_or(projection.columns, Vec::len);
        ensure(
            projection.columns > 0 && biases == projection.columns,
            "an expert's projection needs columns, and any bias a value for each",
        )?;
        Ok(projection)
    }

    /// The index of that form, which is added if it is new.
    fn form(&mut self, order: Option<Permute>, rounded: bool, stored_rows: usize) -> usize {
        let known = (self.forms.iter()).position(|f| f.rounded == rounded && f.order == order);
        known.unwrap_or_else(|| {
            self.forms.push(Form {
                order,
                rounded,
                width: stored_rows / if rounded { BLOCK } else { 1 },
                offset: self.width(rounded),
            });
            self.forms.len() - 1
        })
    }

    fn width(&self, rounded: bool) -> usize {
        let alike = self.forms.iter().filter(|form| form.rounded == rounded);
        alike.map(|form| form.width).sum()
    }
}

pub struct Expert {
    pub(super) up: Projection,
    pub(super) activation: Activation,
    pub(super) down: Projection,
}

impl Expert {
    /// `up` and `down` are matrices and a bias. With `rounds`, packed ones get 8-bit inputs.
    pub fn new(
        features: usize,
        up: (Vec<Part>, Option<Vec<f32>>),
        activation: Activation,
        down: (Vec<Part>, Option<Vec<f32>>),
        rounds: bool,
    ) -> Result<Self> {
        let up = Projection::new(up, features, rounds)?;
        let inner = up.columns / (1 + usize::from(activation.gated));
        let down = Projection::new(down, inner, rounds)?;
        ensure(
            activation.fits([up.columns], inner) && down.columns == features,
            "an expert's parts do not fit each other",
        )?;
        Ok(Self {
            up,
            activation,
            down,
        })
    }
}

pub struct Experts {
    pub(super) all: Vec<Arc<Expert>>,
    pub(super) chosen: usize,
    /// Whether the weights are the softmax of the chosen logits, and not of all.
    pub(super) renormalize: bool,
}

/// What a [`Workspace`](super::Workspace) holds: slots for a row, and values for a slot.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Widths {
    pub(super) chosen: usize,
    pub(super) floats: usize,
    pub(super) blocks: usize,
    pub(super) products: usize,
}

impl Experts {
    pub fn new(all: Vec<Arc<Expert>>, chosen: usize, renormalize: bool) -> Result<Self> {
        ensure(
            (1..=all.len()).contains(&chosen),
            "a row must choose at least one expert, and at most all",
        )?;
        let alike = (all.iter()).all(|expert| expert.up.inputs == all[0].up.inputs);
        ensure(alike, "the experts must have the same number of inputs")?;
        Ok(Self {
            all,
            chosen,
            renormalize,
        })
    }

    /// The width of their inputs, and of their outputs.
    pub(super) fn features(&self) -> usize {
        self.all[0].up.inputs
    }

    pub fn widths(&self) -> Widths {
        let widest = |width: fn(&Projection) -> usize| {
            let projections = self.all.iter().flat_map(|it| [&it.up, &it.down]);
            projections.map(width).fold(0, usize::max)
        };
        Widths {
            chosen: self.chosen,
            floats: widest(|projection| projection.width(false)),
            blocks: widest(|projection| projection.width(true)),
            products: widest(|projection| projection.columns),
        }
    }
}
