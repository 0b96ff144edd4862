//! The experts of a layer. Each has its own permutations, groups and padding.

use std::sync::Arc;

use crate::matrix::{Matrix, QUANT_BLOCK, TILE};
use crate::ops::elementwise::{Activation, Permute, RowFunction};
use crate::{Result, ensure};

/// A matrix, and the permutation that puts its input in the order of its stored rows.
pub type PermutedMatrix = (Arc<Matrix>, Option<Permute>);

/// How a matrix needs its input permuted and quantized. Matrices that agree share one copy.
pub(super) struct InputFormat {
    pub order: Option<Permute>,
    pub quantized: bool,
    /// The width is in blocks if the input is quantized, and otherwise in floats.
    pub width: usize,
    /// The widths of the earlier formats that are counted in the same unit.
    pub offset: usize,
}

/// Matrices that read one input and whose outputs are concatenated, and a bias.
pub(super) struct Projection {
    pub formats: Vec<InputFormat>,
    /// Each matrix, with the index of its input's format.
    pub matrices: Vec<(Arc<Matrix>, usize)>,
    pub bias: Option<Vec<f32>>,
    pub inputs: usize,
    pub columns: usize,
    pub tiles: usize,
}

impl Projection {
    fn new(
        (parts, bias): (Vec<PermutedMatrix>, Option<Vec<f32>>),
        inputs: usize,
        quantize_inputs: bool,
    ) -> Result<Self> {
        let mut projection = Self {
            formats: Vec::new(),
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
            let quantized = quantize_inputs && matches!(*matrix, Matrix::Packed(_));
            let format = projection.format(order, quantized, stored);
            projection.columns += matrix.columns();
            projection.tiles += matrix.columns().div_ceil(TILE);
            projection.matrices.push((matrix, format));
        }
        let biases = (projection.bias.as_ref()).map_or(projection.columns, Vec::len);
        ensure(
            projection.columns > 0 && biases == projection.columns,
            "an expert's projection needs columns, and any bias a value for each",
        )?;
        Ok(projection)
    }

    /// Returns the index of that format, adding it if it is new.
    fn format(&mut self, order: Option<Permute>, quantized: bool, stored_rows: usize) -> usize {
        let known =
            (self.formats.iter()).position(|f| f.quantized == quantized && f.order == order);
        known.unwrap_or_else(|| {
            self.formats.push(InputFormat {
                order,
                quantized,
                width: stored_rows / if quantized { QUANT_BLOCK } else { 1 },
                offset: self.width(quantized),
            });
            self.formats.len() - 1
        })
    }

    fn width(&self, quantized: bool) -> usize {
        let alike = self.formats.iter().filter(|it| it.quantized == quantized);
        alike.map(|format| format.width).sum()
    }
}

pub struct Expert {
    pub(super) up: Projection,
    pub(super) activation: Activation,
    pub(super) down: Projection,
}

impl Expert {
    /// `up` and `down` are matrices and a bias. Only packed ones can get 8-bit inputs.
    pub fn new(
        hidden_size: usize,
        up: (Vec<PermutedMatrix>, Option<Vec<f32>>),
        activation: Activation,
        down: (Vec<PermutedMatrix>, Option<Vec<f32>>),
        quantize_inputs: bool,
    ) -> Result<Self> {
        let up = Projection::new(up, hidden_size, quantize_inputs)?;
        let intermediate_size = up.columns / (1 + usize::from(activation.gated));
        let down = Projection::new(down, intermediate_size, quantize_inputs)?;
        ensure(
            activation.fits([up.columns], intermediate_size) && down.columns == hidden_size,
            "an expert's parts do not fit each other",
        )?;
        Ok(Self {
            up,
            activation,
            down,
        })
    }
}

pub struct MoeWeights {
    pub(super) experts: Vec<Arc<Expert>>,
    pub(super) top_k: usize,
    /// Whether the routing weights are the softmax of the top-k logits only.
    pub(super) renormalize: bool,
}

/// The size of a [`MoeWorkspace`](super::MoeWorkspace): pairs in a row, and values in a pair.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct MoeWidths {
    pub(super) top_k: usize,
    pub(super) floats: usize,
    pub(super) blocks: usize,
    pub(super) outputs: usize,
}

impl MoeWeights {
    pub fn new(experts: Vec<Arc<Expert>>, top_k: usize, renormalize: bool) -> Result<Self> {
        ensure(
            (1..=experts.len()).contains(&top_k),
            "top_k must be at least one expert, and at most all",
        )?;
        let alike = (experts.iter()).all(|expert| expert.up.inputs == experts[0].up.inputs);
        ensure(alike, "the experts must have the same number of inputs")?;
        Ok(Self {
            experts,
            top_k,
            renormalize,
        })
    }

    /// The width of the experts' inputs, and of their outputs.
    pub(super) fn hidden_size(&self) -> usize {
        self.experts[0].up.inputs
    }

    pub fn widths(&self) -> MoeWidths {
        let widest = |width: fn(&Projection) -> usize| {
            let projections = self.experts.iter().flat_map(|it| [&it.up, &it.down]);
            projections.map(width).fold(0, usize::max)
        };
        MoeWidths {
            top_k: self.top_k,
            floats: widest(|projection| projection.width(false)),
            blocks: widest(|projection| projection.width(true)),
            outputs: widest(|projection| projection.columns),
        }
    }
}
