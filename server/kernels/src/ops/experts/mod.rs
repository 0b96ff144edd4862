//! A mixture of experts: each row goes through the few MLPs that its logits choose.
//!
//! A row has a *slot* for each of its choices, and the slots are sorted by expert. So a step reads
//! a chosen expert once for all its rows, and no other expert at all. A slot's result does not
//! depend on its neighbours, and a row adds up its own in the order of its choices.

mod groups;
mod products;
mod routing;
mod weights;

use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};

use self::groups::{Groups, Sort};
use self::products::{Gather, Multiply, Stage};
use self::routing::{Choice, Combine, Route};
pub use self::weights::{Expert, Experts, Part, Widths};
use super::{Checked, Op, Step};
use crate::buffer::{Buffer, Shape};
use crate::matrix::integer::Block;
use crate::{Result, ensure};

/// The weighted sum of the chosen experts' outputs, as operations to run in turn.
pub fn mix(
    experts: Arc<Experts>,
    workspace: Arc<Workspace>,
    input: Buffer,
    logits: Buffer,
    output: Buffer,
) -> Result<[Op; 7]> {
    ensure(
        output.can_follow(&input)
            && output.can_follow(&logits)
            && output.can_follow(&workspace.choices)
            && workspace.widths == experts.widths()
            && [input.width(), output.width()] == [experts.features(); 2]
            && logits.width() == experts.all.len(),
        "the buffers do not fit the experts",
    )?;
    let layer = Arc::new(Layer {
        experts,
        workspace,
        input,
        logits,
        output,
    });
    Ok([
        Op::Row(Arc::new(Route(layer.clone()))),
        Op::Tasks(Arc::new(Sort(layer.clone()))),
        Op::Tasks(Arc::new(Gather(layer.clone(), Stage::Up))),
        Op::Tasks(Arc::new(Multiply(layer.clone(), Stage::Up))),
        Op::Tasks(Arc::new(Gather(layer.clone(), Stage::Down))),
        Op::Tasks(Arc::new(Multiply(layer.clone(), Stage::Down))),
        Op::Row(Arc::new(Combine(layer))),
    ])
}

/// What the operations of one layer pass to each other. Layers take turns with it.
pub struct Workspace {
    widths: Widths,
    /// For each row, best first.
    choices: Buffer<Choice>,
    groups: RwLock<Groups>,
    /// The inputs of the next products. These and `products` have a row for each slot.
    floats: Buffer,
    blocks: Buffer<Block>,
    products: Buffer,
}

impl Workspace {
    /// For inputs of that `shape`.
    pub fn new(shape: Shape, widths: Widths) -> Result<Self> {
        let slots = |width| Shape {
            rows: shape.rows,
            capacity: shape.capacity.saturating_mul(widths.chosen),
            width,
        };
        Ok(Self {
            widths,
            choices: Buffer::zeroed(Shape {
                width: widths.chosen,
                ..shape
            })?,
            groups: RwLock::default(),
            floats: Buffer::zeroed(slots(widths.floats))?,
            blocks: Buffer::zeroed(slots(widths.blocks))?,
            products: Buffer::zeroed(slots(widths.products))?,
        })
    }

    fn groups(&self) -> RwLockReadGuard<'_, Groups> {
        // Each step sorts anew, so what a panic left behind is never read.
        self.groups.read().unwrap_or_else(PoisonError::into_inner)
    }
}

struct Layer {
    experts: Arc<Experts>,
    workspace: Arc<Workspace>,
    input: Buffer,
    logits: Buffer,
    output: Buffer,
}

impl Layer {
    fn slots(&self, step: &Step) -> usize {
        step.batch.count(self.output.shape().rows) * self.experts.chosen
    }
}

/// Implements [`Checked`] for operations whose first field is their [`Layer`].
macro_rules! checked_as_layer {
    ($($op:ty),*) => {$(
        impl Checked for $op {
            fn shape(&self) -> Shape {
                self.0.output.shape()
            }
        }
    )*};
}

checked_as_layer!(Route, Sort, Gather, Multiply, Combine);
