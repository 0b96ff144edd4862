//! Operations on the buffers of all shards. Each is one task, so one thread meets the others.

use std::ops::Range;
use std::sync::Arc;

use super::{Checked, Op, Step, TaskOp};
use crate::buffer::{Buffer, Shape};
use crate::exchange::{Exchange, SLOT_VALUES};
use crate::{Result, ensure};

/// The sum of every shard's `input`, added in rank order.
pub fn all_reduce(exchange: Arc<Exchange>, input: Buffer, output: Buffer) -> Result<Op> {
    let fits = input.width() == output.width();
    Collective::op(Kind::Reduce, fits, exchange, input, output)
}

/// Every shard's `input` side by side. `widths` has the width of each.
pub fn all_gather(
    exchange: Arc<Exchange>,
    widths: Vec<usize>,
    input: Buffer,
    output: Buffer,
) -> Result<Op> {
    let fits = widths.len() == exchange.shards()
        && widths[exchange.rank()] == input.width()
        && widths.iter().sum::<usize>() == output.width()
        && !widths.contains(&0);
    Collective::op(Kind::Gather(widths), fits, exchange, input, output)
}

enum Kind {
    Reduce,
    Gather(Vec<usize>),
}

struct Collective {
    kind: Kind,
    exchange: Arc<Exchange>,
    input: Buffer,
    output: Buffer,
}

impl Collective {
    fn op(
        kind: Kind,
        fits: bool,
        exchange: Arc<Exchange>,
        input: Buffer,
        output: Buffer,
    ) -> Result<Op> {
        ensure(
            fits && output.can_follow(&input),
            "the buffers do not fit the collective",
        )?;
        Ok(Op::Tasks(Arc::new(Self {
            kind,
            exchange,
            input,
            output,
        })))
    }

    fn reduce(&self, input: &[f32], output: &mut [f32]) {
        let label = output.len() as u32;
        for (own, sums) in input
            .chunks(SLOT_VALUES)
            .zip(output.chunks_mut(SLOT_VALUES))
        {
            self.exchange.round(label, own, |rank, terms| match rank {
                0 => sums.copy_from_slice(&terms[..sums.len()]),
                _ => sums
                    .iter_mut()
                    .zip(terms)
                    .for_each(|(sum, term)| *sum += term),
            });
        }
    }

    /// Each shard's values pass as one run, a slot at a time, until the widest has no more.
    fn gather(&self, widths: &[usize], rows: usize, input: &[f32], output: &mut [f32]) {
        let label = !(output.len() as u32);
        let longest = rows * widths.iter().max().unwrap_or(&0);
        for start in (0..longest).step_by(SLOT_VALUES) {
            let piece = |length: usize| start.min(length)..length.min(start + SLOT_VALUES);
            self.exchange
                .round(label, &input[piece(input.len())], |rank, values| {
                    let (width, first_column) =
                        (widths[rank], widths[..rank].iter().sum::<usize>());
                    let Range { start: mut at, end } = piece(rows * width);
                    while at < end {
                        let count = (width - at % width).min(end - at);
                        let to = at / width * self.output.width() + first_column + at % width;
                        output[to..][..count].copy_from_slice(&values[at - start..][..count]);
                        at += count;
                    }
                });
        }
    }
}

impl Checked for Collective {
    fn shape(&self) -> Shape {
        self.output.shape()
    }

    fn outcome(&self) -> Result<()> {
        self.exchange.health()
    }
}

impl TaskOp for Collective {
    fn task_count(&self, step: &Step) -> usize {
        step.batch.count(self.shape().rows).min(1)
    }

    fn prefetch(&self, _: &Step, _: Range<usize>, _: usize) -> bool {
        false
    }

    unsafe fn run(&self, step: &Step, _: usize) {
        let rows = step.batch.count(self.shape().rows);
        // SAFETY: this is the only task, and the output is not the input.
        let (input, output) = unsafe {
            (
                self.input.values(0..rows * self.input.width()),
                self.output.values_mut(0..rows * self.output.width()),
            )
        };
        match &self.kind {
            Kind::Reduce => self.reduce(input, output),
            Kind::Gather(widths) => self.gather(widths, rows, input, output),
        }
    }
}
