//! A constructor for each operation. The output is always the last argument.

use std::num::NonZeroUsize;

use numpy::PyReadonlyArray2;
use pyo3::prelude::*;

use super::data::{HeadFields, Int16Buffer, KvCache, Q8Buffer, ShmCommunicator, States, heads};
use super::fields::{
    ActivationFields, DeltaFields, Floats, InputFields, OutputFields, act_fn, activation,
    delta_heads, input_transform, output_transform, owned,
};
use super::matrix::Matrix;
use super::weights::{Lora, MoeWeights, MoeWorkspace};
use crate::Result;
use crate::buffer::Buffer;
use crate::ops::elementwise::{Add, Columns, Concat, Gate, RowFunction, SoftCap};
use crate::ops::head_linear::head_linear;
use crate::ops::inputs::EmbeddingIndex;
use crate::ops::linear::{self, Gemm, Output};
use crate::ops::norm::{HeadNorm, Norm, QkNorm};
use crate::ops::recurrent::{CausalConv, GatedDelta, Recurrence};
use crate::ops::{self, attention, collective, inputs, kv_cache, lora, moe, quantize};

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
            Input::Int16(input) => Gemm::Int16(matrix.0.clone(), input.0.clone()),
        });
        Self::single(linear::linear(gemms.collect(), bias.map(owned), output))
    }
}

type Gemms<'py> = Vec<(PyRef<'py, Matrix>, Input<'py>)>;

/// Attention's scale, whether it allows bidirectional spans, its window, soft cap and temperature.
type ScoreFields = (
    f32,
    bool,
    Option<usize>,
    Option<f32>,
    Option<(f32, NonZeroUsize)>,
);

#[derive(FromPyObject)]
enum Input<'py> {
    Floats(Buffer),
    Q8(PyRef<'py, Q8Buffer>),
    Int16(PyRef<'py, Int16Buffer>),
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
        shape: HeadFields,
        query_weight: Floats,
        key_weight: Floats,
        epsilon: f32,
        input: Buffer,
        output: Buffer,
    ) -> Result<Self> {
        let [query, key] =
            [query_weight, key_weight].map(|weight| Norm::rms(owned(weight), epsilon));
        let heads = heads(shape);
        Self::elementwise(QkNorm { heads, query, key }, input, output)
    }

    #[staticmethod]
    fn activation(fields: ActivationFields, input: Buffer, output: Buffer) -> Result<Self> {
        Self::elementwise(activation(fields)?, input, output)
    }

    #[staticmethod]
    fn head_norm(
        weights: PyReadonlyArray2<f32>,
        epsilon: f32,
        input: Buffer,
        output: Buffer,
    ) -> Result<Self> {
        let weights = weights.as_array();
        let norms = (weights.outer_iter()).map(|weight| Norm::rms(weight.to_vec(), epsilon));
        Self::elementwise(HeadNorm(norms.collect()), input, output)
    }

    #[staticmethod]
    fn gate(name: &str, gates: Buffer, input: Buffer, output: Buffer) -> Result<Self> {
        Self::single(Gate(act_fn(name)?).into_op([gates, input], output))
    }

    #[staticmethod]
    fn columns(start: usize, stop: usize, input: Buffer, output: Buffer) -> Result<Self> {
        Self::elementwise(Columns(start..stop), input, output)
    }

    #[staticmethod]
    fn concat(left: Buffer, right: Buffer, output: Buffer) -> Result<Self> {
        Self::single(Concat.into_op([left, right], output))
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
    fn round_to_int16(input: Buffer, output: &Int16Buffer) -> Result<Self> {
        Self::single(quantize::round_to_int16(input, output.0.clone()))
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
    fn head_linear(
        matrices: Vec<PyRef<Matrix>>,
        passed: usize,
        input: Buffer,
        output: Buffer,
    ) -> Result<Self> {
        let matrices = matrices.iter().map(|matrix| matrix.0.clone()).collect();
        Self::single(head_linear(matrices, passed, input, output))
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
    fn rotate(size: usize, input: Buffer, cos_sin: Buffer, output: Buffer) -> Result<Self> {
        Self::single(kv_cache::RotateHeads { size }.into_op([input, cos_sin], output))
    }

    #[staticmethod]
    fn causal_conv(
        weight: PyReadonlyArray2<f32>,
        bias: Option<Floats>,
        name: &str,
        states: &States,
        input: Buffer,
        output: Buffer,
    ) -> Result<Self> {
        let (weight, bias) = (weight.as_array(), bias.map(owned));
        let taps: Vec<f32> = weight.iter().copied().collect();
        let conv = CausalConv::new(weight.ncols(), &taps, bias.as_deref(), act_fn(name)?)?;
        Self::single(conv.into_op(states.0.clone(), [input], output))
    }

    #[staticmethod]
    fn gated_delta(
        shape: DeltaFields,
        decay_rate: Floats,
        dt_bias: Floats,
        states: &States,
        qkv: Buffer,
        gates: Buffer,
        output: Buffer,
    ) -> Result<Self> {
        let rule = GatedDelta::new(delta_heads(shape), owned(decay_rate), owned(dt_bias))?;
        Self::single(rule.into_op(states.0.clone(), [qkv, gates], output))
    }

    #[staticmethod]
    fn attend(
        cache: &KvCache,
        fields: ScoreFields,
        sinks: Option<Floats>,
        queries: Buffer,
        output: Buffer,
    ) -> Result<Self> {
        let (scale, allows_bidirectional, window, soft_cap, temperature) = fields;
        let params = attention::AttentionParams {
            scale,
            allows_bidirectional,
            window,
            soft_cap,
            temperature,
            sinks: sinks.map(owned),
        };
        let ops = attention::attend(queries, cache.0.clone(), params, output)?;
        Ok(Self(ops.into()))
    }
}
