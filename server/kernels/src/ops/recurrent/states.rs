//! One layer's pool of recurrent states, each with a ring for the tokens that may be taken back.

use std::ops::Range;

use crate::batch::Batch;
use crate::cache_file::{Paged, Pages};
use crate::memory::{Shared, prefetch};
use crate::{Result, ensure};

/// How many values a waiting thread prefetches between two polls of the barrier.
const PREFETCH_VALUES: usize = 1024;

/// The number of parts in a state, and the lengths that one part has, in float32 values.
#[derive(Clone, Copy, PartialEq)]
pub struct StateLayout {
    pub parts: usize,
    pub state_len: usize,
    /// What the part needs of one token. The ring holds these.
    pub record_len: usize,
    pub output_len: usize,
}

impl StateLayout {
    /// The size of one state and its ring.
    pub fn bytes(self, ring_size: usize) -> usize {
        self.parts * (self.state_len + ring_size * self.record_len) * size_of::<f32>()
    }
}

/// Some of the values of one part of a state.
pub(super) struct Piece {
    pub part: usize,
    pub values: Range<usize>,
}

/// The rings lie apart from the states, so that a checkpoint's ring never takes memory.
pub struct States {
    pub(super) layout: StateLayout,
    count: usize,
    ring_size: usize,
    /// [count, parts, `state_len`].
    states: Shared,
    /// [count, parts, ring size, `record_len`].
    rings: Shared,
}

impl States {
    pub fn new(layout: StateLayout, count: usize, ring_size: usize) -> Result<Self> {
        let state_bytes = layout.bytes(0);
        Ok(Self {
            states: Shared::zeroed(count.saturating_mul(state_bytes))?,
            rings: Shared::zeroed(count.saturating_mul(layout.bytes(ring_size) - state_bytes))?,
            layout,
            count,
            ring_size,
        })
    }

    pub(super) fn check(&self, batch: &Batch) -> Result<()> {
        let needs = batch.state_needs()?;
        ensure(needs.states <= self.count, "a state is outside the pool")?;
        let fits = needs.ring_size <= self.ring_size;
        ensure(fits, "a span has more tentative tokens than a ring holds")
    }

    #[inline(always)]
    fn range(&self, state: usize, part: usize, len: usize) -> Range<usize> {
        let start = (state * self.layout.parts + part) * len;
        start..start + len
    }

    #[inline(always)]
    fn locate(&self, state: usize, piece: &Piece) -> Range<usize> {
        let start = self.range(state, piece.part, self.layout.state_len).start;
        start + piece.values.start..start + piece.values.end
    }

    /// # Safety
    /// Nothing may write to that piece of the state meanwhile.
    #[inline(always)]
    pub(super) unsafe fn state(&self, state: usize, piece: &Piece) -> &[f32] {
        // SAFETY: passed on to the caller.
        unsafe { self.states.slice(self.locate(state, piece)) }
    }

    /// # Safety
    /// Nothing else may read or write that piece of the state meanwhile.
    #[inline(always)]
    #[allow(clippy::mut_from_ref)]
    pub(super) unsafe fn state_mut(&self, state: usize, piece: &Piece) -> &mut [f32] {
        // SAFETY: passed on to the caller.
        unsafe { self.states.slice_mut(self.locate(state, piece)) }
    }

    /// # Safety
    /// Nothing may write to that part of the ring meanwhile.
    pub(super) unsafe fn ring(&self, state: usize, part: usize) -> &[f32] {
        let len = self.ring_size * self.layout.record_len;
        // SAFETY: passed on to the caller.
        unsafe { self.rings.slice(self.range(state, part, len)) }
    }

    /// # Safety
    /// Nothing else may read or write that part of the ring meanwhile.
    #[allow(clippy::mut_from_ref)]
    pub(super) unsafe fn ring_mut(&self, state: usize, part: usize) -> &mut [f32] {
        let len = self.ring_size * self.layout.record_len;
        // SAFETY: passed on to the caller.
        unsafe { self.rings.slice_mut(self.range(state, part, len)) }
    }

    /// Prefetches the `index`-th few kilobytes of a piece, or returns false past its end.
    pub(super) fn prefetch(&self, state: usize, piece: &Piece, index: usize) -> bool {
        let whole = self.locate(state, piece);
        let start = whole.end.min(whole.start + index * PREFETCH_VALUES);
        let values = start..whole.end.min(start + PREFETCH_VALUES);
        prefetch(self.states.pointer::<f32>(&values), values.len());
        !values.is_empty()
    }
}

/// A checkpoint has nothing in its ring.
impl Paged for States {
    fn pages(&self) -> Pages<'_> {
        Pages {
            memory: &self.states,
            parts: 1,
            entries: self.count,
            run_entries: 1,
            page_bytes: self.layout.bytes(0),
        }
    }
}
