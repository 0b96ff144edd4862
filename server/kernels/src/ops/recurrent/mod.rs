//! Recurrent layers: a causal convolution and the gated delta rule.
//!
//! Each absorbs one token at a time with the same arithmetic, in prefill as in decode. So a state
//! does not depend on how its tokens were chunked, restored from a checkpoint or replayed.

mod conv;
mod delta;
mod states;

use std::ops::Range;
use std::sync::Arc;

pub use self::conv::CausalConv;
pub use self::delta::{DeltaHeads, GatedDelta};
use self::states::Piece;
pub use self::states::{StateLayout, States};
use super::{Checked, Op, Step, TaskOp, even_part, with_scratch};
use crate::batch::{Batch, Rows, Span};
use crate::buffer::{Buffer, Shape};
use crate::simd::{Simd, with_simd};
use crate::{Result, ensure};

/// A recurrence over `N` inputs, whose state is made of parts that do not read each other.
pub trait Recurrence<const N: usize>: Send + Sync + Sized + 'static {
    fn layout(&self) -> StateLayout;

    fn fits(&self, input_widths: [usize; N], output_width: usize) -> bool;

    /// A part's state and its outputs consist of this many equal slices, which share the part's
    /// records but do not read each other.
    fn slices(&self) -> usize {
        1
    }

    /// The columns of the output that one part gives.
    fn columns(&self, part: usize) -> Range<usize>;

    /// Fills `record` with all that one part needs of a token.
    fn gather<S: Simd>(&self, s: S, part: usize, inputs: [&[f32]; N], record: &mut [f32]);

    /// Absorbs one token for each record. `outputs` has a row of the layout's `output_len` for each.
    ///
    /// `state` has some consecutive slices of one part, and `first` is that part and the first slice.
    fn absorb<S: Simd>(
        &self,
        s: S,
        first: (usize, usize),
        state: &mut [f32],
        records: &[f32],
        outputs: &mut [f32],
    );

    fn into_op(self, states: Arc<States>, inputs: [Buffer; N], output: Buffer) -> Result<Op> {
        ensure(
            output.shape().rows == Rows::Tokens
                && inputs.iter().all(|input| output.can_be_output_for(input))
                && self.fits(inputs.each_ref().map(Buffer::width), output.width())
                && self.layout() == states.layout,
            "the buffers or the states do not fit the recurrent layer",
        )?;
        Ok(Op::Tasks(Arc::new(Scan {
            rule: self,
            states,
            inputs,
            output,
        })))
    }
}

/// Some slices of one part of one span's state, which are taken through that span's tokens.
struct ScanTask<'a> {
    span: &'a Span,
    rows: Range<usize>,
    slices: Range<usize>,
    piece: Piece,
}

struct Scan<R, const N: usize> {
    rule: R,
    states: Arc<States>,
    inputs: [Buffer; N],
    output: Buffer,
}

impl<R: Recurrence<N>, const N: usize> Scan<R, N> {
    /// Into how many tasks a part is cut. A prompt is one span, and must keep all threads busy.
    fn pieces(&self, step: &Step) -> usize {
        (step.pieces_wanted(self.states.layout.parts)).min(self.rule.slices())
    }

    /// Each thread's share of the tasks has the same pieces of every span, so the shares are equal
    /// even if one span is far longer than the others.
    fn task<'a>(&self, step: &'a Step, task: usize) -> ScanTask<'a> {
        let (spans, pieces) = (step.batch.spans(), self.pieces(step));
        let (piece, index) = (task / spans.len(), task % spans.len());
        let (span, all) = (&spans[index], self.rule.slices());
        // One task would write the ring while another still read it, so the first does all.
        let rewrites_ring = span.state.replayed > 0 && span.state.tentative > 0;
        let slices = match (rewrites_ring, piece % pieces) {
            (false, which) => even_part(all, which, pieces),
            (true, 0) => 0..all,
            (true, _) => 0..0,
        };
        let slice_len = self.states.layout.state_len / all;
        ScanTask {
            span,
            rows: step.batch.rows_of(index),
            piece: Piece {
                part: piece / pieces,
                values: slices.start * slice_len..slices.end * slice_len,
            },
            slices,
        }
    }

    /// Moves the state as the span's [`StateUpdate`](crate::batch::StateUpdate) says. `records`
    /// and `outputs` have a row for each replayed token, and then for each of the span's.
    ///
    /// # Safety
    /// Nothing else may touch this piece of the states that the span writes, or write this piece of
    /// the checkpoint that it restores.
    #[inline(always)]
    unsafe fn advance<S: Simd>(
        &self,
        s: S,
        task: &ScanTask,
        records: &[f32],
        outputs: &mut [f32],
        copy: &mut [f32],
    ) {
        let ScanTask { span, piece, .. } = task;
        let (states, update) = (&*self.states, &span.state);
        let (record_len, output_len) = (states.layout.record_len, states.layout.output_len);
        let first = span.positions.start - update.replayed;
        // SAFETY: passed on to the caller.
        let mut state = unsafe { states.state_mut(update.own, piece) };
        match update.restored {
            _ if first == 0 => state.fill(0.0),
            // SAFETY: passed on to the caller, and a batch restores no state that it writes.
            Some(checkpoint) => state.copy_from_slice(unsafe { states.state(checkpoint, piece) }),
            None => {}
        }

        let (committed, end) = (span.positions.end - update.tentative, span.positions.end);
        let (mut saves, mut position) = (update.saves.iter().peekable(), first);
        let mut copy = Some(copy);
        while position < end {
            if position == committed {
                let copy = copy.take().expect("the position only rises");
                copy.copy_from_slice(state);
                state = copy;
            }
            let next_save = saves.peek().map_or(committed, |(at, _)| *at);
            let stop = if position < committed { next_save } else { end };
            let (from, to) = (position - first, stop - first);
            let records = &records[from * record_len..to * record_len];
            let outputs = &mut outputs[from * output_len..to * output_len];
            (self.rule).absorb(s, (piece.part, task.slices.start), state, records, outputs);
            if let Some(&(_, checkpoint)) = saves.next() {
                // SAFETY: passed on to the caller, and a batch writes no state twice.
                unsafe { states.state_mut(checkpoint, piece) }.copy_from_slice(state);
            }
            position = stop;
        }
    }
}

impl<R: Recurrence<N>, const N: usize> Checked for Scan<R, N> {
    fn shape(&self) -> Shape {
        self.output.shape()
    }

    fn check(&self, batch: &Batch) -> Result<()> {
        self.states.check(batch)
    }
}

impl<R: Recurrence<N>, const N: usize> TaskOp for Scan<R, N> {
    fn task_count(&self, step: &Step) -> usize {
        self.states.layout.parts * self.pieces(step) * step.batch.spans().len()
    }

    fn prefetch(&self, step: &Step, tasks: Range<usize>, part: usize) -> bool {
        let ScanTask { span, piece, .. } = self.task(step, tasks.start);
        self.states.prefetch(span.state.own, &piece, part)
    }

    unsafe fn run(&self, step: &Step, task: usize) {
        let task = self.task(step, task);
        if task.slices.is_empty() {
            return;
        }
        let (rows, part, state_len) = (task.rows.clone(), task.piece.part, task.piece.values.len());
        let (layout, update) = (self.states.layout, &task.span.state);
        let (record_len, tokens) = (layout.record_len, update.replayed + rows.len());
        let scratch_len = state_len + tokens * (record_len + layout.output_len);
        with_scratch(scratch_len, |scratch| {
            let (copy, scratch) = scratch.split_at_mut(state_len);
            let (records, outputs) = scratch.split_at_mut(tokens * record_len);
            let (replayed, new) = records.split_at_mut(update.replayed * record_len);
            if update.replayed > 0 {
                // SAFETY: if the span also writes its ring, then no other task has this part.
                let ring = unsafe { self.states.ring(update.own, part) };
                replayed.copy_from_slice(&ring[..replayed.len()]);
            }
            with_simd!(step.isa, |s| {
                for (row, record) in rows.clone().zip(new.chunks_mut(record_len)) {
                    // SAFETY: this operation writes only its output, which is none of its inputs.
                    let inputs = (self.inputs.each_ref()).map(|input| unsafe { input.row(row) });
                    self.rule.gather(s, part, inputs, record);
                }
            });
            // SAFETY: the batch was checked to give each state one writer, and no other task has
            // both this span and this piece.
            with_simd!(step.isa, |s| unsafe {
                self.advance(s, &task, records, outputs, copy);
            });
            if update.tentative > 0 && task.slices.start == 0 {
                let tentative = &records[records.len() - update.tentative * record_len..];
                // SAFETY: only the task with the first slice writes, and if the span also reads its
                // ring, then no other task has this part.
                let ring = unsafe { self.states.ring_mut(update.own, part) };
                ring[..tentative.len()].copy_from_slice(tentative);
            }

            let (columns, width) = (
                self.rule.columns(part),
                layout.output_len / self.rule.slices(),
            );
            let own = task.slices.start * width..columns.len().min(task.slices.end * width);
            for (row, values) in rows.zip(outputs.chunks(layout.output_len).skip(update.replayed)) {
                let start = row * self.output.width() + columns.start + own.start;
                // SAFETY: no other task has both this row and these columns.
                let output = unsafe { self.output.values_mut(start..start + own.len()) };
                output.copy_from_slice(&values[own.clone()]);
            }
        });
    }
}
