//! The two ends of a mixture: a row's choice of experts, and the sum of what they gave.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};

use super::Layer;
use crate::ops::{RowOp, Step, with_scratch};
use crate::simd::{math, with_simd};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Choice {
    pub expert: u32,
    weight: f32,
}

pub struct Route(pub Arc<Layer>);

impl RowOp for Route {
    unsafe fn run(&self, step: &Step, row: usize) {
        let layer = &*self.0;
        // SAFETY: the row is this thread's alone in both buffers.
        let (logits, choices) =
            unsafe { (layer.logits.row(row), layer.workspace.choices.row_mut(row)) };
        choose(logits, choices);
        with_scratch(logits.len(), |odds| {
            odds.copy_from_slice(logits);
            let total = with_simd!(step.isa, |s| {
                math::exponentiate(s, odds, math::largest(s, logits))
            });
            // Divided even before renormalizing, so that a NaN in any logit reaches the output.
            for choice in &mut *choices {
                choice.weight = odds[choice.expert as usize] / total;
            }
        });
        if layer.experts.renormalize {
            let total: f32 = choices.iter().map(|choice| choice.weight).sum();
            for choice in choices {
                choice.weight /= total;
            }
        }
    }
}

/// The highest logits, best first, and the earlier of two that tie. Even NaNs give real experts.
fn choose(logits: &[f32], choices: &mut [Choice]) {
    for (expert, &logit) in logits.iter().enumerate() {
        let mut place = expert.min(choices.len());
        while place > 0 && logit > logits[choices[place - 1].expert as usize] {
            place -= 1;
        }
        if place < choices.len() {
            choices[place..].rotate_right(1);
            choices[place].expert = expert as u32;
        }
    }
}

pub struct Combine(pub Arc<Layer>);

impl RowOp for Combine {
    unsafe fn run(&self, step: &Step, row: usize) {
        let (output, workspace) = (&self.0.output, &*self.0.workspace);
        // SAFETY: the row is this thread's alone in both buffers.
        let (choices, output) = unsafe { (workspace.choices.row(row), output.row_mut(row)) };
        let groups = workspace.groups();
        output.fill(0.0);
        with_simd!(step.isa, |s| {
            for (choice, &slot) in choices
                .iter()
                .zip(&groups.slots_by_row[row * choices.len()..])
            {
                // SAFETY: no row operation writes products.
                let term = unsafe { &workspace.products.row(slot)[..output.len()] };
                math::add_scaled(s, term, choice.weight, output);
            }
        });
    }
}
