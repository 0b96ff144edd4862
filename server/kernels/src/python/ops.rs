//! A constructor for each operation. The output is always the last argument.

use numpy::{Element, PyReadonlyArray1};
use pyo3::prelude::*;

use super::data::{KvCache, Q8Buffer, ShmCommunicator, heads};
use super::matrix::Matrix;
use super::weights::{Lora, MoeWeights, MoeWorkspace};
use crate::buffer::Buffer;
use crate::ops::elementwise::{ActFn, Activation, Add, Norm, QkNorm, RowFunction, SoftCap};
use crate::ops::inputs::EmbeddingIndex;
use crate::ops::linear::{self, Gemm, Output};
use crate::ops::transform::{InputTransform, OutputPart, OutputTransform};
use crate::ops::{self, attention, collective, inputs, kv_cache, lora, moe, quantize};
use crate::{Error, Result};

/// One operation as Python sees it, which may take several native ones.
#[pyclass(frozen)]
pub struct Op(pub Vec<ops::Op>);

impl Op {
    fn single(op: Result<ops::Op>) -> Result<Self> {
        Ok(Self(vec![op?]))
    }

    fn lookup(table: &Matrix, scale: f32, index: EmbeddingIndex, output: Buffer) -> Result<Self> {
        Self::single(inputs::embed(table.0.clone(), scale, index, output))
    }

    fn elementwise(function: impl RowFunction<1>, input: Buffer, output: Buffer) -> Result<Self> {
        Self::single(function.into_op([input], output))
    }

    fn from_gemms(gemms: Gemms, bias: Option<Floats>, output: Output) -> Result<Self> {
        let gemms = gemms.into_iter().map(|(matrix, input)| match input {
            Input::Floats(input) => Gemm::Floats(matrix.0.clone(), input),
            Input::Q8(input) => Gemm::Q8(matrix.0.clone(), input.0.clone()),
        });
        Self::single(linear::linear(gemms.collect(), bias.map(owned), output))
    }
}

type Gemms<'py> = Vec<(PyRef<'py, Matrix>, Input<'py>)>;

/// The name of the activation function, whether it is gated, and the factors of its outputs.
pub(super) type ActivationFields<'py> = (String, bool, Option<Floats<'py>>);

pub(super) fn activation((act_fn, gated, factors): ActivationFields) -> Result<Activation> {
    Ok(Activation {
        act_fn: match act_fn.as_str() {
            "silu" => ActFn::Silu,
            "gelu" => ActFn::Gelu,
            "gelu_tanh" => ActFn::GeluTanh,
            "relu" => ActFn::Relu,
            _ => return Err(Error::Invalid("unknown activation function")),
        },
        gated,
        factors: factors.map(owned),
    })
}

/// The order of the inputs, and the scales that come before a Hadamard transform.
pub(super) type InputFields<'py> = (Option<Indices<'py>>, Option<Floats<'py>>);

pub(super) fn input_transform((order, scales): InputFields) -> InputTransform {
    InputTransform {
        order: order.map(owned),
        hadamard_scales: scales.map(owned),
    }
}

/// Each matrix's stored columns, Hadamard scales and kept columns, and then the bias.
pub(super) type OutputFields<'py> = (
    Vec<(usize, Option<Floats<'py>>, Option<Indices<'py>>)>,
    Option<Floats<'py>>,
);

pub(super) fn output_transform((parts, bias): OutputFields) -> Result<OutputTransform> {
    let parts = (parts.into_iter()).map(|(stored_columns, scales, columns)| OutputPart {
        stored_columns,
        hadamard_scales: scales.map(owned),
        columns: columns.map(owned),
    });
    OutputTransform::new(parts.collect(), bias.map(owned))
}

type Indices<'py> = PyReadonlyArray1<'py, u32>;

pub(super) type Floats<'py> = PyReadonlyArray1<'py, f32>;

pub(super) fn owned<T: Element + Clone>(array: PyReadonlyArray1<T>) -> Vec<T> {
    array.as_array().to_vec()
}

#[derive(FromPyObject)]
enum Input<'py> {
    Floats(Buffer),
    Q8(PyRef<'py, Q8Buffer>),
}

#[pymethods]
impl Op {
    #[staticmethod]
    fn embed(table: &Matrix, scale: f32, output: Buffer) -> Result<Self> {
        Self::lookup(table, scale, EmbeddingIndex::TokenId, output)
    }

    #[staticmethod]
    fn embed_part(table: &Matrix, scale: f32, first_id: usize, output: Buffer) -> Result<Self> {
        Self::lookup(table, scale, EmbeddingIndex::TokenIdFrom(first_id), output)
    }

    #[staticmethod]
    fn embed_positions(table: &Matrix, output: Buffer) -> Result<Self> {
        Self::lookup(table, 1.0, EmbeddingIndex::Position, output)
    }

    #[staticmethod]
    fn all_reduce(communicator: &ShmCommunicator, input: Buffer, output: Buffer) -> Result<Self> {
        let communicator = communicator.0.clone();
        Self::single(collective::all_reduce(communicator, input, output))
    }

    #[staticmethod]
    fn all_gather(
        communicator: &ShmCommunicator,
        widths: Vec<usize>,
        input: Buffer,
        output: Buffer,
    ) -> Result<Self> {
        let communicator = communicator.0.clone();
        Self::single(collective::all_gather(communicator, widths, input, output))
    }

    #[staticmethod]
    fn cos_sin(inv_freq: Floats, mscale: f32, output: Buffer) -> Result<Self> {
        Self::single(inputs::cos_sin(owned(inv_freq), mscale, output))
    }

    #[staticmethod]
    fn adapters(output: Buffer) -> Result<Self> {
        Self::single(inputs::adapters(output))
    }

    #[staticmethod]
    fn select_outputs(input: Buffer, output: Buffer) -> Result<Self> {
        Self::single(inputs::select_outputs(input, output))
    }

    #[staticmethod]
    fn add(left: Buffer, right: Buffer, output: Buffer) -> Result<Self> {
        Self::single(Add.into_op([left, right], output))
    }

    #[staticmethod]
    fn norm(
        weight: Floats,
        bias: Option<Floats>,
        epsilon: f32,
        layer_norm: bool,
        input: Buffer,
        output: Buffer,
    ) -> Result<Self> {
        let norm = Norm {
            weight: owned(weight),
            bias: bias.map(owned),
            epsilon,
            layer_norm,
        };
        Self::elementwise(norm, input, output)
    }

    #[staticmethod]
    fn qk_norm(
        shape: (usize, usize, usize),
        query_weight: Floats,
        key_weight: Floats,
        epsilon: f32,
        input: Buffer,
        output: Buffer,
    ) -> Result<Self> {
        let [query, key] = [query_weight, key_weight].map(|weight| Norm {
            weight: owned(weight),
            bias: None,
            epsilon,
            layer_norm: false,
        });
        let heads = heads(shape);
        Self::elementwise(QkNorm { heads, query, key }, input, output)
    }

    #[staticmethod]
    fn activation(fields: ActivationFields, input: Buffer, output: Buffer) -> Result<Self> {
        Self::elementwise(activation(fields)?, input, output)
    }

    #[staticmethod]
    fn soft_cap(cap: f32, input: Buffer, output: Buffer) -> Result<Self> {
        Self::elementwise(SoftCap(cap), input, output)
    }

    #[staticmethod]
    fn transform_input(fields: InputFields, input: Buffer, output: Buffer) -> Result<Self> {
        Self::elementwise(input_transform(fields), input, output)
    }

    #[staticmethod]
    fn transform_output(fields: OutputFields, input: Buffer, output: Buffer) -> Result<Self> {
        Self::elementwise(output_transform(fields)?, input, output)
    }

    #[staticmethod]
    fn quantize(input: Buffer, output: &Q8Buffer) -> Result<Self> {
        Self::single(quantize::quantize(input, output.0.clone()))
    }

    #[staticmethod]
    fn linear(gemms: Gemms, bias: Option<Floats>, output: Buffer) -> Result<Self> {
        Self::from_gemms(gemms, bias, Output::Floats(output))
    }

    #[staticmethod]
    fn activated_linear(
        gemms: Gemms,
        bias: Option<Floats>,
        fields: ActivationFields,
        output: &Q8Buffer,
    ) -> Result<Self> {
        let output = Output::Activated(activation(fields)?, output.0.clone());
        Self::from_gemms(gemms, bias, output)
    }

    #[staticmethod]
    fn moe(
        weights: &MoeWeights,
        workspace: &MoeWorkspace,
        input: Buffer,
        logits: Buffer,
        output: Buffer,
    ) -> Result<Self> {
        let (weights, workspace) = (weights.0.clone(), workspace.0.clone());
        let ops = moe::fused_moe(weights, workspace, input, logits, output)?;
        Ok(Self(ops.into()))
    }

    #[staticmethod]
    fn lora(
        weights: &Lora,
        input: Buffer,
        adapters: Buffer,
        partials: Buffer,
        output: Buffer,
    ) -> Result<Self> {
        let ops = lora::add_lora(weights.0.clone(), input, adapters, partials, output)?;
        Ok(Self(ops.into()))
    }

    #[staticmethod]
    fn rotate_and_cache(
        cache: &KvCache,
        qkv: Buffer,
        cos_sin: Option<Buffer>,
        output: Buffer,
    ) -> Result<Self> {
        let cache = cache.0.clone();
        Self::single(kv_cache::rotate_and_cache(qkv, cos_sin, cache, output))
    }

    #[staticmethod]
    fn attend(
        cache: &KvCache,
        scale: f32,
        window: Option<usize>,
        soft_cap: Option<f32>,
        queries: Buffer,
        output: Buffer,
    ) -> Result<Self> {
        let params = attention::AttentionParams {
            scale,
            window,
            soft_cap,
        };
        let ops = attention::attend(queries, cache.0.clone(), params, output)?;
        Ok(Self(ops.into()))
    }
}
