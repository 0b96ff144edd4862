//! A constructor for each operation. The output is always the last argument.

use numpy::{Element, PyReadonlyArray1};
use pyo3::prelude::*;

use super::data::{Blocks, Buffer, KvCache, Matrix, ShmCommunicator, heads};
use super::weights::{Experts, LowRank, Workspace};
use crate::ops::inputs::EmbeddingIndex;
use crate::ops::linear::{self, Output, Product};
use crate::ops::rowwise::{
    Activation, Add, HeadNorm, Nonlinearity, Norm, Permute, RowFunction, SoftCap,
};
use crate::ops::{self, attention, cache, collective, experts, inputs, low_rank, quantize};
use crate::{Error, Result};

/// One or more operations that belong together.
#[pyclass(frozen)]
pub struct Op(pub Vec<ops::Op>);

impl Op {
    fn single(op: Result<ops::Op>) -> Result<Self> {
        Ok(Self(vec![op?]))
    }

    fn lookup(table: &Matrix, scale: f32, index: EmbeddingIndex, output: &Buffer) -> Result<Self> {
        let (table, output) = (table.0.clone(), output.0.clone());
        Self::single(inputs::embed(table, scale, index, output))
    }

    fn mapping(function: impl RowFunction<1>, input: &Buffer, output: &Buffer) -> Result<Self> {
        Self::single(function.into_op([input.0.clone()], output.0.clone()))
    }

    fn multiplying(products: Products, bias: Option<Floats>, output: Output) -> Result<Self> {
        let products = products.into_iter().map(|(matrix, input)| match input {
            Input::Floats(input) => Product::Floats(matrix.0.clone(), input.0.clone()),
            Input::Blocks(input) => Product::Blocks(matrix.0.clone(), input.0.clone()),
        });
        Self::single(linear::linear(products.collect(), bias.map(owned), output))
    }
}

type Products<'py> = Vec<(PyRef<'py, Matrix>, Input<'py>)>;

/// The nonlinearity, whether it is gated, and the factors.
pub(super) type ActivationFields<'py> = (String, bool, Option<Floats<'py>>);

pub(super) fn activation((nonlinearity, gated, factors): ActivationFields) -> Result<Activation> {
    Ok(Activation {
        nonlinearity: match nonlinearity.as_str() {
            "silu" => Nonlinearity::Silu,
            "gelu" => Nonlinearity::Gelu,
            "gelu_tanh" => Nonlinearity::GeluTanh,
            "relu" => Nonlinearity::Relu,
            _ => return Err(Error::Invalid("unknown nonlinearity")),
        },
        gated,
        factors: factors.map(owned),
    })
}

pub(super) type Floats<'py> = PyReadonlyArray1<'py, f32>;

pub(super) fn owned<T: Element + Clone>(array: PyReadonlyArray1<T>) -> Vec<T> {
    array.as_array().to_vec()
}

#[derive(FromPyObject)]
enum Input<'py> {
    Floats(PyRef<'py, Buffer>),
    Blocks(PyRef<'py, Blocks>),
}

#[pymethods]
impl Op {
    #[staticmethod]
    fn embed(table: &Matrix, scale: f32, output: &Buffer) -> Result<Self> {
        Self::lookup(table, scale, EmbeddingIndex::TokenId, output)
    }

    #[staticmethod]
    fn embed_part(table: &Matrix, scale: f32, first_id: usize, output: &Buffer) -> Result<Self> {
        Self::lookup(table, scale, EmbeddingIndex::TokenIdFrom(first_id), output)
    }

    #[staticmethod]
    fn embed_positions(table: &Matrix, output: &Buffer) -> Result<Self> {
        Self::lookup(table, 1.0, EmbeddingIndex::Position, output)
    }

    #[staticmethod]
    fn all_reduce(communicator: &ShmCommunicator, input: &Buffer, output: &Buffer) -> Result<Self> {
        let (input, output) = (input.0.clone(), output.0.clone());
        Self::single(collective::all_reduce(
            communicator.0.clone(),
            input,
            output,
        ))
    }

    #[staticmethod]
    fn all_gather(
        communicator: &ShmCommunicator,
        widths: Vec<usize>,
        input: &Buffer,
        output: &Buffer,
    ) -> Result<Self> {
        let (input, output) = (input.0.clone(), output.0.clone());
        Self::single(collective::all_gather(
            communicator.0.clone(),
            widths,
            input,
            output,
        ))
    }

    #[staticmethod]
    fn angles(frequencies: Floats, magnitude: f32, output: &Buffer) -> Result<Self> {
        Self::single(inputs::angles(
            owned(frequencies),
            magnitude,
            output.0.clone(),
        ))
    }

    #[staticmethod]
    fn adapters(output: &Buffer) -> Result<Self> {
        Self::single(inputs::adapters(output.0.clone()))
    }

    #[staticmethod]
    fn select_outputs(input: &Buffer, output: &Buffer) -> Result<Self> {
        Self::single(inputs::select_outputs(input.0.clone(), output.0.clone()))
    }

    #[staticmethod]
    fn add(left: &Buffer, right: &Buffer, output: &Buffer) -> Result<Self> {
        Self::single(Add.into_op([left.0.clone(), right.0.clone()], output.0.clone()))
    }

    #[staticmethod]
    fn norm(
        weight: Floats,
        bias: Option<Floats>,
        epsilon: f32,
        centred: bool,
        input: &Buffer,
        output: &Buffer,
    ) -> Result<Self> {
        let norm = Norm {
            weight: owned(weight),
            bias: bias.map(owned),
            epsilon,
            centred,
        };
        Self::mapping(norm, input, output)
    }

    #[staticmethod]
    fn head_norm(
        shape: (usize, usize, usize),
        query_weight: Floats,
        key_weight: Floats,
        epsilon: f32,
        input: &Buffer,
        output: &Buffer,
    ) -> Result<Self> {
        let [query, key] = [query_weight, key_weight].map(|weight| Norm {
            weight: owned(weight),
            bias: None,
            epsilon,
            centred: false,
        });
        let heads = heads(shape);
        Self::mapping(HeadNorm { heads, query, key }, input, output)
    }

    #[staticmethod]
    fn activation(fields: ActivationFields, input: &Buffer, output: &Buffer) -> Result<Self> {
        Self::mapping(activation(fields)?, input, output)
    }

    #[staticmethod]
    fn soft_cap(cap: f32, input: &Buffer, output: &Buffer) -> Result<Self> {
        Self::mapping(SoftCap(cap), input, output)
    }

    #[staticmethod]
    fn permute(order: PyReadonlyArray1<u32>, input: &Buffer, output: &Buffer) -> Result<Self> {
        Self::mapping(Permute(owned(order)), input, output)
    }

    #[staticmethod]
    fn quantize(input: &Buffer, output: &Blocks) -> Result<Self> {
        Self::single(quantize::quantize(input.0.clone(), output.0.clone()))
    }

    #[staticmethod]
    fn linear(products: Products, bias: Option<Floats>, output: &Buffer) -> Result<Self> {
        Self::multiplying(products, bias, Output::Floats(output.0.clone()))
    }

    #[staticmethod]
    fn activated_linear(
        products: Products,
        bias: Option<Floats>,
        fields: ActivationFields,
        output: &Blocks,
    ) -> Result<Self> {
        let output = Output::Activated(activation(fields)?, output.0.clone());
        Self::multiplying(products, bias, output)
    }

    #[staticmethod]
    fn experts(
        weights: &Experts,
        workspace: &Workspace,
        input: &Buffer,
        logits: &Buffer,
        output: &Buffer,
    ) -> Result<Self> {
        let [input, logits, output] = [input, logits, output].map(|buffer| buffer.0.clone());
        let (weights, workspace) = (weights.0.clone(), workspace.0.clone());
        let ops = experts::mix(weights, workspace, input, logits, output)?;
        Ok(Self(ops.into()))
    }

    #[staticmethod]
    fn low_rank(
        weights: &LowRank,
        input: &Buffer,
        adapters: &Buffer,
        partials: &Buffer,
        output: &Buffer,
    ) -> Result<Self> {
        let [input, adapters, partials, output] =
            [input, adapters, partials, output].map(|buffer| buffer.0.clone());
        let ops = low_rank::update(weights.0.clone(), input, adapters, partials, output)?;
        Ok(Self(ops.into()))
    }

    #[staticmethod]
    fn rotate_and_cache(
        cache: &KvCache,
        qkv: &Buffer,
        angles: Option<&Buffer>,
        output: &Buffer,
    ) -> Result<Self> {
        let [qkv, output] = [qkv, output].map(|buffer| buffer.0.clone());
        let angles = angles.map(|buffer| buffer.0.clone());
        Self::single(cache::rotate_and_cache(
            qkv,
            angles,
            cache.0.clone(),
            output,
        ))
    }

    #[staticmethod]
    fn attend(
        cache: &KvCache,
        scale: f32,
        window: Option<usize>,
        soft_cap: Option<f32>,
        queries: &Buffer,
        output: &Buffer,
    ) -> Result<Self> {
        let settings = attention::Settings {
            scale,
            window,
            soft_cap,
        };
        let (queries, cache) = (queries.0.clone(), cache.0.clone());
        let ops = attention::attend(queries, cache, settings, output.0.clone())?;
        Ok(Self(ops.into()))
    }
}
