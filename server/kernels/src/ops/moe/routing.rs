//! Top-k routing, and the weighted sum that combines the selected experts' outputs.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};

use super::MoeLayer;
use crate::ops::{RowOp, Step, with_scratch};
use crate::simd::{math, with_simd};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct TopkEntry {
    pub expert: u32,
    weight: f32,
}

pub struct Route(pub Arc<MoeLayer>);

impl RowOp for Route {
    unsafe fn run(&self, step: &Step, row: usize) {
        let layer = &*self.0;
        // SAFETY: the row is this thread's alone in both buffers.
        let (logits, selected) =
            unsafe { (layer.logits.row(row), layer.workspace.selected.row_mut(row)) };
        select_top_k(logits, selected);
        with_scratch(logits.len(), |weights| {
            weights.copy_from_slice(logits);
            let total = with_simd!(step.isa, |s| {
                math::exponentiate(s, weights, math::largest(s, logits))
            });
            // Divide even when renormalizing, so that a NaN in any logit reaches the output.
            for entry in &mut *selected {
                entry.weight = weights[entry.expert as usize] / total;
            }
        });
        if layer.weights.renormalize {
            let total: f32 = selected.iter().map(|entry| entry.weight).sum();
            for entry in selected {
                entry.weight /= total;
            }
        }
    }
}

/// Selects the highest logits, best first, with ties to the lower index. Even NaNs give valid ids.
fn select_top_k(logits: &[f32], selected: &mut [TopkEntry]) {
    for (expert, &logit) in logits.iter().enumerate() {
        let mut rank = expert.min(selected.len());
        while rank > 0 && logit > logits[selected[rank - 1].expert as usize] {
            rank -= 1;
        }
        if rank < selected.len() {
            selected[rank..].rotate_right(1);
            selected[rank].expert = expert as u32;
        }
    }
}

pub struct Combine(pub Arc<MoeLayer>);

impl RowOp for Combine {
    unsafe fn run(&self, step: &Step, row: usize) {
        let (output, workspace) = (&self.0.output, &*self.0.workspace);
        // SAFETY: the row is this thread's alone in both buffers.
        let (selected, output) = unsafe { (workspace.selected.row(row), output.row_mut(row)) };
        let sorted = workspace.sorted();
        output.fill(0.0);
        let pairs = &sorted.pairs_by_row[row * selected.len()..];
        with_scratch(output.len(), |spare| {
            with_simd!(step.isa, |s| {
                for (entry, &pair) in selected.iter().zip(pairs) {
                    let down = &self.0.weights.experts[entry.expert as usize].down;
                    // SAFETY: no row operation writes the GEMM's outputs.
                    let term = down.finish(s, unsafe { workspace.outputs.row(pair) }, spare);
                    math::add_scaled(s, term, entry.weight, output);
                }
            });
        });
    }
}
