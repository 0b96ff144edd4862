//! The tuples in which Python describes spans, activations, transforms, routing and states.

use numpy::{Element, PyReadonlyArray1};

use crate::batch::{Span, StateUpdate};
use crate::ops::elementwise::{ActFn, Activation};
use crate::ops::moe::Routing;
use crate::ops::recurrent::DeltaHeads;
use crate::ops::transform::{InputTransform, OutputPart, OutputTransform};
use crate::{Error, Result};

/// These are the fields of Python's `Span` and `StateUpdate`, in their order.
pub type SpanFields = (
    usize,
    usize,
    Vec<u32>,
    u16,
    Option<Vec<u32>>,
    UpdateFields,
    bool,
);
type UpdateFields = (usize, Option<usize>, usize, usize, Vec<(usize, usize)>);

pub fn span(fields: SpanFields) -> Span {
    let (start, stop, block_table, adapter, window_table, update, is_bidirectional) = fields;
    let (own, restored, replayed, tentative, saves) = update;
    Span {
        positions: start..stop,
        block_table,
        adapter,
        window_table: window_table.filter(|table| !table.is_empty()),
        state: StateUpdate {
            own,
            restored,
            replayed,
            tentative,
            saves,
        },
        is_bidirectional,
    }
}

/// The numbers of key heads and of value heads, and the size of each kind.
pub type DeltaFields = (usize, usize, usize, usize);

pub fn delta_heads((key_heads, value_heads, key_size, value_size): DeltaFields) -> DeltaHeads {
    DeltaHeads {
        key_heads,
        value_heads,
        key_size,
        value_size,
    }
}

/// These are the fields of [`Routing`], in their order.
pub type RoutingFields<'py> = (
    usize,
    bool,
    bool,
    usize,
    usize,
    Option<Floats<'py>>,
    Floats<'py>,
);

pub fn routing(fields: RoutingFields) -> Routing {
    let (top_k, renormalize, sigmoid, groups, top_groups, selection_bias, scales) = fields;
    Routing {
        top_k,
        renormalize,
        sigmoid,
        groups,
        top_groups,
        selection_bias: selection_bias.map(owned),
        scales: owned(scales),
    }
}

pub fn act_fn(name: &str) -> Result<ActFn> {
    Ok(match name {
        "silu" => ActFn::Silu,
        "gelu" => ActFn::Gelu,
        "gelu_tanh" => ActFn::GeluTanh,
        "relu" => ActFn::Relu,
        "sigmoid" => ActFn::Sigmoid,
        "identity" => ActFn::Identity,
        "swiglu_oai" => ActFn::SwigluOai,
        _ => return Err(Error::Invalid("unknown activation function")),
    })
}

/// The activation function's name, whether it is gated, the factors of its outputs, and its limit.
pub type ActivationFields<'py> = (String, bool, Option<Floats<'py>>, Option<f32>);

pub fn activation((name, gated, factors, limit): ActivationFields) -> Result<Activation> {
    Ok(Activation {
        act_fn: act_fn(&name)?,
        gated,
        factors: factors.map(owned),
        limit: limit.unwrap_or(f32::INFINITY),
    })
}

/// The order of the inputs, and the scales that come before a Hadamard transform.
pub type InputFields<'py> = (Option<Indices<'py>>, Option<Floats<'py>>);

pub fn input_transform((order, scales): InputFields) -> InputTransform {
    InputTransform {
        order: order.map(owned),
        hadamard_scales: scales.map(owned),
    }
}

/// Each matrix's stored columns, Hadamard scales and kept columns, and then the bias.
pub type OutputFields<'py> = (
    Vec<(usize, Option<Floats<'py>>, Option<Indices<'py>>)>,
    Option<Floats<'py>>,
);

pub fn output_transform((parts, bias): OutputFields) -> Result<OutputTransform> {
    let parts = (parts.into_iter()).map(|(stored_columns, scales, columns)| OutputPart {
        stored_columns,
        hadamard_scales: scales.map(owned),
        columns: columns.map(owned),
    });
    OutputTransform::new(parts.collect(), bias.map(owned))
}

type Indices<'py> = PyReadonlyArray1<'py, u32>;

pub type Floats<'py> = PyReadonlyArray1<'py, f32>;

pub fn owned<T: Element + Clone>(array: PyReadonlyArray1<T>) -> Vec<T> {
    array.as_array().to_vec()
}
