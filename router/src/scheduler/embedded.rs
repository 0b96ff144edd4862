//! Prompt positions whose inputs are embeddings, and not their token ids.
//!
//! All images have the same token ids, so the prefix cache's key for the block in which a run
//! starts has the digest of its embeddings too. Later blocks descend from that one.

use std::borrow::Cow;
use std::ops::Range;

use bytes::Bytes;
use ring::digest::{SHA256, digest};

use crate::pb;

/// The SHA-256 of an image's file, or of a client's embeddings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Digest([u32; 8]);

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        let hash = digest(&SHA256, bytes);
        let (words, _) = hash.as_ref().as_chunks();
        Self(std::array::from_fn(|at| u32::from_le_bytes(words[at])))
    }
}

/// Consecutive positions of one image, or of a client's embeddings. A request's are in order.
#[derive(Clone, Debug)]
pub struct EmbeddedRun {
    pub positions: Range<usize>,
    /// An embedding for each position, as the shards take them.
    pub values: Bytes,
    pub digest: Digest,
    pub grid_width: u32,
    pub is_image: bool,
    /// Whether its tokens attend to each other in both directions, so that no row may end in it.
    pub is_indivisible: bool,
}

impl EmbeddedRun {
    pub(super) fn message(&self) -> pb::EmbeddedRun {
        pb::EmbeddedRun {
            start: self.positions.start as u32,
            length: self.positions.len() as u32,
            grid_width: self.grid_width,
            is_image: self.is_image,
        }
    }
}

/// What the prefix cache compares of the block that holds `tokens` from position `start` on.
pub fn block_key<'a>(runs: &[EmbeddedRun], start: usize, tokens: &'a [u32]) -> Cow<'a, [u32]> {
    let mut key = Cow::Borrowed(tokens);
    for run in starting_in(runs, start..start + tokens.len()) {
        let place = [run.positions.start as u32, run.is_image.into()];
        key.to_mut().extend(place.into_iter().chain(run.digest.0));
    }
    key
}

/// Whether two requests with the same tokens also have the same embeddings before `end`.
pub fn agree(runs: &[EmbeddedRun], others: &[EmbeddedRun], end: usize) -> bool {
    let names = |runs| {
        let runs = starting_in(runs, 0..end).iter();
        runs.map(|run| (run.positions.start, run.digest))
    };
    names(runs).eq(names(others))
}

/// The embeddings of a row's positions, in turn.
pub fn values_of(runs: &[EmbeddedRun], row: Range<usize>) -> Vec<u8> {
    let mut values = Vec::new();
    for run in runs {
        let Range { start, end } = run.positions;
        let offset = |at: usize| (at.clamp(start, end) - start) * run.values.len() / (end - start);
        values.extend_from_slice(&run.values[offset(row.start)..offset(row.end)]);
    }
    values
}

/// The run that a row would cut if it ended at `end`, where that is not allowed.
pub fn indivisible_at(runs: &[EmbeddedRun], end: usize) -> Option<Range<usize>> {
    let last = starting_in(runs, 0..end).last()?;
    (last.is_indivisible && end < last.positions.end).then(|| last.positions.clone())
}

fn starting_in(runs: &[EmbeddedRun], positions: Range<usize>) -> &[EmbeddedRun] {
    let before = |position| runs.partition_point(|run| run.positions.start < position);
    &runs[before(positions.start)..before(positions.end)]
}
