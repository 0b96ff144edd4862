//! Buffers, caches, and the memory that shards share.

use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use pyo3::prelude::*;

use super::fields::{DeltaFields, delta_heads};
use crate::batch::{BlockPool, Rows};
use crate::buffer::{self, Shape};
use crate::communicator::{self, CommunicatorOptions};
use crate::element::Dtype;
use crate::matrix::q8::Q8Block;
use crate::matrix::{Int16Matrix, QUANT_BLOCK};
use crate::ops::kv_cache::{self, CacheDtype, Heads, Width};
use crate::ops::recurrent::{self, CausalConv, StateLayout};
use crate::{Error, Result};

#[pyclass(frozen)]
pub struct Buffer(pub buffer::Buffer);

/// Lets a function take a clone of the native handle as its argument.
impl<'a, 'py> FromPyObject<'a, 'py> for buffer::Buffer {
    type Error = PyErr;

    fn extract(object: Borrowed<'a, 'py, PyAny>) -> PyResult<Self> {
        Ok(object.cast::<Buffer>()?.get().0.clone())
    }
}

fn shape(capacity: usize, width: usize, for_outputs: bool) -> Shape {
    Shape {
        rows: if for_outputs {
            Rows::Outputs
        } else {
            Rows::Tokens
        },
        capacity,
        width,
    }
}

#[pymethods]
impl Buffer {
    #[new]
    fn new(capacity: usize, width: usize, for_outputs: bool) -> Result<Self> {
        buffer::Buffer::zeroed(shape(capacity, width, for_outputs)).map(Self)
    }
}

#[pyclass(frozen)]
pub struct Q8Buffer(pub buffer::Buffer<Q8Block>);

#[pymethods]
impl Q8Buffer {
    #[new]
    fn new(capacity: usize, width: usize, for_outputs: bool) -> Result<Self> {
        buffer::Buffer::zeroed(shape(capacity, width / QUANT_BLOCK, for_outputs)).map(Self)
    }
}

#[pyclass(frozen)]
pub struct Int16Buffer(pub buffer::Buffer<u32>);

#[pymethods]
impl Int16Buffer {
    #[new]
    fn new(capacity: usize, width: usize, for_outputs: bool) -> Result<Self> {
        let words = Int16Matrix::row_words(width);
        buffer::Buffer::zeroed(shape(capacity, words, for_outputs)).map(Self)
    }
}

#[pyclass(frozen)]
pub struct KvCache(pub Arc<kv_cache::KvCache>);

/// These are the fields of [`Heads`], in their order.
pub(super) type HeadFields = (usize, usize, usize, usize);

pub(super) fn heads((query, key_value, size, latent): HeadFields) -> Heads {
    Heads {
        query,
        key_value,
        size,
        latent,
    }
}

#[pymethods]
impl KvCache {
    #[new]
    fn new(shape: HeadFields, cache_dtype: &str, windowed: bool, blocks: usize) -> Result<Self> {
        let pool = if windowed {
            BlockPool::Window
        } else {
            BlockPool::Full
        };
        let cache =
            kv_cache::KvCache::new(heads(shape), parse_cache_dtype(cache_dtype)?, pool, blocks)?;
        Ok(Self(Arc::new(cache)))
    }

    #[staticmethod]
    fn block_bytes(shape: HeadFields, cache_dtype: &str) -> Result<usize> {
        Ok(heads(shape).block_bytes(parse_cache_dtype(cache_dtype)?))
    }
}

#[pyclass(frozen)]
pub struct States(pub Arc<recurrent::States>);

#[derive(FromPyObject)]
enum StateShape {
    /// The channels and the kernel's size.
    Conv((usize, usize)),
    Delta(DeltaFields),
}

impl StateShape {
    fn layout(self) -> StateLayout {
        match self {
            Self::Conv((channels, kernel_size)) => CausalConv::layout_for(channels, kernel_size),
            Self::Delta(fields) => delta_heads(fields).layout(),
        }
    }
}

#[pymethods]
impl States {
    #[new]
    fn new(shape: StateShape, count: usize, ring_size: usize) -> Result<Self> {
        let states = recurrent::States::new(shape.layout(), count, ring_size)?;
        Ok(Self(Arc::new(states)))
    }

    #[staticmethod]
    fn state_bytes(shape: StateShape, ring_size: usize) -> usize {
        shape.layout().bytes(ring_size)
    }
}

#[pyclass(frozen)]
pub struct ShmCommunicator(pub Arc<communicator::ShmCommunicator>);

#[pymethods]
impl ShmCommunicator {
    #[new]
    fn new(
        path: &str,
        rank: usize,
        world_size: usize,
        spins: bool,
        timeout: Duration,
    ) -> PyResult<Self> {
        let file = File::options().read(true).write(true).open(path)?;
        let options = CommunicatorOptions {
            rank,
            world_size,
            spins,
            timeout,
        };
        Ok(Self(Arc::new(communicator::ShmCommunicator::open(
            &file, options,
        )?)))
    }
}

fn parse_cache_dtype(name: &str) -> Result<CacheDtype> {
    match name {
        "int8" => Ok(CacheDtype::Quantized(Width::Int8)),
        "int4" => Ok(CacheDtype::Quantized(Width::Int4)),
        _ => dtype(name).map(CacheDtype::Float),
    }
}

pub(super) fn dtype(name: &str) -> Result<Dtype> {
    match name {
        "float32" => Ok(Dtype::Float32),
        "float16" => Ok(Dtype::Float16),
        "bfloat16" => Ok(Dtype::Bfloat16),
        _ => Err(Error::Invalid("unknown floating-point type")),
    }
}
