//! Mixture of experts (MoE): each token goes through the `top_k` MLPs that the router selects.
//!
//! The (token, expert) pairs are sorted by expert, and each projection is a grouped GEMM. So a step
//! reads a selected expert once for all its tokens, and reads no other expert. A pair's result does
//! not depend on its neighbours, and a token adds up its pairs in top-k order.

mod grouped_gemm;
mod routing;
mod sort;
mod weights;

use std::cell::UnsafeCell;
use std::sync::Arc;

use self::grouped_gemm::{Gather, GroupedGemm, Stage};
pub use self::routing::Routing;
use self::routing::{Combine, Route, TopkEntry};
use self::sort::{Sort, SortedPairs};
pub use self::weights::{Expert, MoeWeights, MoeWidths, ProjectionSource};
use super::{Checked, Op, Step};
use crate::buffer::{Buffer, Shape};
use crate::matrix::q8::Q8Block;
use crate::{Result, ensure};

/// Returns the operations, to run in order, that give the weighted sum of the top-k experts.
pub fn fused_moe(
    weights: Arc<MoeWeights>,
    workspace: Arc<MoeWorkspace>,
    input: Buffer,
    logits: Buffer,
    output: Buffer,
) -> Result<[Op; 7]> {
    ensure(
        output.can_be_output_for(&input)
            && output.can_be_output_for(&logits)
            && output.can_be_output_for(&workspace.selected)
            && workspace.widths == weights.widths()
            && [input.width(), output.width()] == [weights.hidden_size(); 2]
            && logits.width() == weights.experts.len(),
        "the buffers do not fit the experts",
    )?;
    let layer = Arc::new(MoeLayer {
        weights,
        workspace,
        input,
        logits,
        output,
    });
    Ok([
        Op::Row(Arc::new(Route(layer.clone()))),
        Op::Tasks(Arc::new(Sort(layer.clone()))),
        Op::Tasks(Arc::new(Gather(layer.clone(), Stage::Up))),
        Op::Tasks(Arc::new(GroupedGemm(layer.clone(), Stage::Up))),
        Op::Tasks(Arc::new(Gather(layer.clone(), Stage::Down))),
        Op::Tasks(Arc::new(GroupedGemm(layer.clone(), Stage::Down))),
        Op::Row(Arc::new(Combine(layer))),
    ])
}

/// The intermediate results of one MoE layer. Layers can share it, since they run in order.
pub struct MoeWorkspace {
    widths: MoeWidths,
    /// The top-k experts of each row, best first.
    selected: Buffer<TopkEntry>,
    /// The barriers guard this, as they do the buffers. A lock would be a counter that every task of
    /// every thread updates.
    sorted: UnsafeCell<SortedPairs>,
    /// The inputs of the next grouped GEMM. These and `outputs` have a row for each pair.
    floats: Buffer,
    blocks: Buffer<Q8Block>,
    outputs: Buffer,
}

// SAFETY: only the one task of `Sort` writes `sorted`, and nothing else runs meanwhile.
unsafe impl Sync for MoeWorkspace {}

impl MoeWorkspace {
    /// `shape` is that of the layer's input.
    pub fn new(shape: Shape, widths: MoeWidths) -> Result<Self> {
        let pairs = |width| Shape {
            rows: shape.rows,
            capacity: shape.capacity.saturating_mul(widths.top_k),
            width,
        };
        Ok(Self {
            widths,
            selected: Buffer::zeroed(Shape {
                width: widths.top_k,
                ..shape
            })?,
            sorted: UnsafeCell::default(),
            floats: Buffer::zeroed(pairs(widths.floats))?,
            blocks: Buffer::zeroed(pairs(widths.blocks))?,
            outputs: Buffer::zeroed(pairs(widths.outputs))?,
        })
    }

    /// # Safety
    /// [`Sort`] may not run while the reference lives.
    unsafe fn sorted(&self) -> &SortedPairs {
        // SAFETY: passed on to the caller.
        unsafe { &*self.sorted.get() }
    }
}

struct MoeLayer {
    weights: Arc<MoeWeights>,
    workspace: Arc<MoeWorkspace>,
    input: Buffer,
    logits: Buffer,
    output: Buffer,
}

impl MoeLayer {
    fn pairs(&self, step: &Step) -> usize {
        step.batch.count(self.output.shape().rows) * self.weights.routing.top_k
    }
}

/// Implements [`Checked`] for operations whose first field is their [`MoeLayer`].
macro_rules! checked_as_layer {
    ($($op:ty),*) => {$(
        impl Checked for $op {
            fn shape(&self) -> Shape {
                self.0.output.shape()
            }
        }
    )*};
}

checked_as_layer!(Route, Sort, Gather, GroupedGemm, Combine);
