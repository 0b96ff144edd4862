//! Top-k routing, and the weighted sum that combines the selected experts' outputs.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};

use super::MoeLayer;
use crate::ops::elementwise::ActFn;
use crate::ops::{RowOp, Step, with_scratch};
use crate::simd::{Simd, math, vectors, with_simd};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct TopkEntry {
    pub expert: u32,
    weight: f32,
}

/// How the router's logits choose each token's experts and their weights.
pub struct Routing {
    pub top_k: usize,
    /// Whether the weights of the chosen experts are divided by their sum.
    pub renormalize: bool,
    /// Whether a score is its logit's sigmoid. Otherwise the scores are the logits' softmax.
    pub sigmoid: bool,
    /// Of `groups` equal runs of experts, only the `top_groups` whose two best scores add up
    /// highest are chosen from.
    pub groups: usize,
    pub top_groups: usize,
    /// This is added to the scores that choose the groups and experts, and not to the weights.
    pub selection_bias: Option<Vec<f32>>,
    /// Each expert's weight is multiplied by its entry, after any renormalization.
    pub scales: Vec<f32>,
}

impl Routing {
    pub(super) fn fits(&self, experts: usize) -> bool {
        let group_size = experts.checked_div(self.groups).unwrap_or(0);
        group_size * self.groups == experts
            && (self.groups == 1 || group_size >= 2)
            && self.top_groups <= self.groups
            && (1..=self.top_groups * group_size).contains(&self.top_k)
            && (self.selection_bias.as_ref()).is_none_or(|bias| bias.len() == experts)
            && self.scales.len() == experts
    }

    #[inline(always)]
    fn score<S: Simd>(&self, s: S, logits: &[f32], scores: &mut [f32]) {
        if self.sigmoid {
            for at in vectors::<S>(logits.len()) {
                let score = ActFn::Sigmoid.apply(s, s.load_at(logits, at, 0.0));
                s.store_at(scores, at, score);
            }
        } else {
            scores.copy_from_slice(logits);
            let total = math::exponentiate(s, scores, math::largest(s, logits));
            scores.iter_mut().for_each(|score| *score /= total);
        }
    }

    /// `spare` has room for a value for each expert and each group.
    fn select(&self, logits: &[f32], scores: &[f32], spare: &mut [f32], to: &mut [TopkEntry]) {
        if self.selection_bias.is_none() && self.groups == 1 {
            // The logits rank the experts as the scores do, and cannot round to a tie.
            return select_top_k(logits, to);
        }
        let (ranks, group_ranks) = spare.split_at_mut(scores.len());
        ranks.copy_from_slice(scores);
        for (rank, bias) in ranks.iter_mut().zip(self.selection_bias.iter().flatten()) {
            *rank += bias;
        }
        if self.groups > 1 {
            let group_size = ranks.len() / self.groups;
            for (rank, group) in group_ranks.iter_mut().zip(ranks.chunks(group_size)) {
                let mut best = [TopkEntry::zeroed(); 2];
                select_top_k(group, &mut best);
                *rank = best.iter().map(|entry| group[entry.expert as usize]).sum();
            }
            for (index, group) in ranks.chunks_mut(group_size).enumerate() {
                let (earlier, own) = (&group_ranks[..index], group_ranks[index]);
                let ahead = earlier.iter().filter(|&&rank| rank >= own).count()
                    + group_ranks[index..]
                        .iter()
                        .filter(|&&rank| rank > own)
                        .count();
                if ahead >= self.top_groups {
                    group.fill(f32::NEG_INFINITY);
                }
            }
        }
        select_top_k(ranks, to);
    }

    fn weigh(&self, scores: &[f32], selected: &mut [TopkEntry]) {
        let chosen = selected.iter().map(|entry| scores[entry.expert as usize]);
        let divisor = if scores.iter().any(|score| score.is_nan()) {
            f32::NAN // It must reach the output, though its expert is not chosen.
        } else if self.renormalize {
            chosen.sum::<f32>() + 1e-20 // Sigmoids can all be 0.
        } else {
            1.0
        };
        for entry in selected {
            let expert = entry.expert as usize;
            entry.weight = scores[expert] / divisor * self.scales[expert];
        }
    }
}

pub struct Route(pub Arc<MoeLayer>);

impl RowOp for Route {
    unsafe fn run(&self, step: &Step, row: usize) {
        let (layer, routing) = (&*self.0, &self.0.weights.routing);
        // SAFETY: the row is this thread's alone in both buffers.
        let (logits, selected) =
            unsafe { (layer.logits.row(row), layer.workspace.selected.row_mut(row)) };
        with_scratch(2 * logits.len() + routing.groups, |scratch| {
            let (scores, spare) = scratch.split_at_mut(logits.len());
            with_simd!(step.isa, |s| routing.score(s, logits, scores));
            routing.select(logits, scores, spare, selected);
            routing.weigh(scores, selected);
        });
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
        // SAFETY: only row operations run meanwhile.
        let sorted = unsafe { workspace.sorted() };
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
