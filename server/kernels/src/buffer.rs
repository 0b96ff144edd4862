//! The activations that operations pass to each other.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use bytemuck::Pod;

use crate::Result;
use crate::batch::Rows;
use crate::memory::{Shared, prefetch, prefetch_to_write};

/// Held by whoever touches the contents of any buffer or KV cache. Programs share those freely,
/// even across thread pools, so there is one lock for the process.
pub(crate) static BUFFER_LOCK: Mutex<()> = Mutex::new(());

/// A shared handle to `capacity` rows of `width` values.
#[derive(Clone)]
pub struct Buffer<T = f32> {
    memory: Arc<Shared>,
    shape: Shape,
    element: PhantomData<T>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Shape {
    pub rows: Rows,
    pub capacity: usize,
    pub width: usize,
}

impl<T: Pod> Buffer<T> {
    pub fn zeroed(shape: Shape) -> Result<Self> {
        let values = shape.capacity.saturating_mul(shape.width);
        Ok(Self {
            memory: Arc::new(Shared::zeroed(values.saturating_mul(size_of::<T>()))?),
            shape,
            element: PhantomData,
        })
    }

    pub fn shape(&self) -> Shape {
        self.shape
    }

    pub fn width(&self) -> usize {
        self.shape.width
    }

    /// Whether an operation may read `input` and write this buffer: the two must be different
    /// memory, with the same kind and number of rows.
    pub fn can_be_output_for<U>(&self, input: &Buffer<U>) -> bool {
        !Arc::ptr_eq(&self.memory, &input.memory)
            && self.shape.rows == input.shape.rows
            && self.shape.capacity == input.shape.capacity
    }

    #[inline(always)]
    pub fn prefetch(&self, range: Range<usize>) {
        prefetch(self.memory.pointer::<T>(&range), range.len());
    }

    #[inline(always)]
    pub fn prefetch_to_write(&self, range: Range<usize>) {
        prefetch_to_write(self.memory.pointer::<T>(&range), range.len());
    }

    /// The values at `range`, counted from the start of the buffer.
    ///
    /// # Safety
    /// Nothing may write to them while the slice lives.
    #[inline(always)]
    pub unsafe fn values(&self, range: Range<usize>) -> &[T] {
        // SAFETY: the caller's promise is the one that `slice` needs.
        unsafe { self.memory.slice(range) }
    }

    /// # Safety
    /// Nothing else may read or write the values while the slice lives.
    #[inline(always)]
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn values_mut(&self, range: Range<usize>) -> &mut [T] {
        // SAFETY: the caller's promise is the one that `slice_mut` needs.
        unsafe { self.memory.slice_mut(range) }
    }

    /// # Safety
    /// As for [`Self::values`].
    #[inline(always)]
    pub unsafe fn row(&self, row: usize) -> &[T] {
        // SAFETY: passed on to the caller.
        unsafe { self.values(row * self.shape.width..(row + 1) * self.shape.width) }
    }

    /// # Safety
    /// As for [`Self::values_mut`].
    #[inline(always)]
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn row_mut(&self, row: usize) -> &mut [T] {
        // SAFETY: passed on to the caller.
        unsafe { self.values_mut(row * self.shape.width..(row + 1) * self.shape.width) }
    }
}
