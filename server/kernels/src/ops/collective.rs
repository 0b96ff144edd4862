//! All-reduce and all-gather through shared memory. Each is one task, so only one thread of a
//! shard waits at the barrier.
//!
//! Every round is tagged with a hash of the operation and of the batch. So shards that are in
//! different layers or steps get an error, even where their buffers have the same length.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::ops::Range;
use std::sync::Arc;

use super::{Checked, Op, Step, TaskOp};
use crate::buffer::{Buffer, Shape};
use crate::communicator::{SLOT_VALUES, ShmCommunicator};
use crate::{Result, ensure};

/// The sum of every shard's `input`, added in rank order.
pub fn all_reduce(communicator: Arc<ShmCommunicator>, input: Buffer, output: Buffer) -> Result<Op> {
    let fits = input.width() == output.width();
    Collective::op(CollectiveKind::AllReduce, fits, communicator, input, output)
}

/// Every shard's `input` side by side. `widths` has the width of each.
pub fn all_gather(
    communicator: Arc<ShmCommunicator>,
    widths: Vec<usize>,
    input: Buffer,
    output: Buffer,
) -> Result<Op> {
    let fits = widths.len() == communicator.world_size()
        && widths[communicator.rank()] == input.width()
        && widths.iter().sum::<usize>() == output.width()
        && !widths.contains(&0);
    Collective::op(
        CollectiveKind::AllGather(widths),
        fits,
        communicator,
        input,
        output,
    )
}

#[derive(Hash)]
enum CollectiveKind {
    AllReduce,
    /// This variant holds the width of each shard's input.
    AllGather(Vec<usize>),
}

struct Collective {
    /// A hash of the operation's number, kind and shape, which is the same in every shard.
    signature: u64,
    kind: CollectiveKind,
    communicator: Arc<ShmCommunicator>,
    input: Buffer,
    output: Buffer,
}

impl Collective {
    fn op(
        kind: CollectiveKind,
        fits: bool,
        communicator: Arc<ShmCommunicator>,
        input: Buffer,
        output: Buffer,
    ) -> Result<Op> {
        ensure(
            fits && output.can_be_output_for(&input),
            "the buffers do not fit the collective",
        )?;
        let (id, shape) = (communicator.next_collective_id(), output.shape());
        Ok(Op::Tasks(Arc::new(Self {
            signature: hash((id, &kind, shape.rows, shape.width)),
            kind,
            communicator,
            input,
            output,
        })))
    }

    fn reduce(&self, tag: u64, input: &[f32], output: &mut [f32]) {
        for (own, sums) in input
            .chunks(SLOT_VALUES)
            .zip(output.chunks_mut(SLOT_VALUES))
        {
            self.communicator.round(tag, own, |rank, terms| match rank {
                0 => sums.copy_from_slice(&terms[..sums.len()]),
                _ => sums
                    .iter_mut()
                    .zip(terms)
                    .for_each(|(sum, term)| *sum += term),
            });
        }
    }

    /// Each shard sends its rows as one flat array, a slot at a time, until the widest is done.
    fn gather(&self, tag: u64, widths: &[usize], rows: usize, input: &[f32], output: &mut [f32]) {
        let longest = rows * widths.iter().max().unwrap_or(&0);
        for start in (0..longest).step_by(SLOT_VALUES) {
            let chunk = |length: usize| start.min(length)..length.min(start + SLOT_VALUES);
            self.communicator
                .round(tag, &input[chunk(input.len())], |rank, values| {
                    let (width, first_column) =
                        (widths[rank], widths[..rank].iter().sum::<usize>());
                    let Range { start: mut at, end } = chunk(rows * width);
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

/// The hasher has fixed keys, so every shard gets the same hash.
fn hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(value)
}

impl Checked for Collective {
    fn shape(&self) -> Shape {
        self.output.shape()
    }

    fn outcome(&self) -> Result<()> {
        self.communicator.health()
    }
}

impl TaskOp for Collective {
    fn task_count(&self, step: &Step) -> usize {
        step.batch.count(self.shape().rows).min(1)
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
        let batch_hash = step.batch_hash.get_or_init(|| hash(step.batch));
        let tag = hash((self.signature, batch_hash));
        match &self.kind {
            CollectiveKind::AllReduce => self.reduce(tag, input, output),
            CollectiveKind::AllGather(widths) => self.gather(tag, widths, rows, input, output),
        }
    }
}
