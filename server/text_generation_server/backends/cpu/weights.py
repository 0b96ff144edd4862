"""Weights that are more than one matrix, in the form that the kernels take, and the 8-bit head."""

from collections.abc import Iterable, Sequence

import torch

from text_generation_server import _kernels
from text_generation_server.backends.cpu.arrays import Floats, floats, optional_floats
from text_generation_server.backends.cpu.matrices import Repacker
from text_generation_server.backends.cpu.transforms import (
    InputTransform,
    OutputTransform,
    input_transform,
    split_output,
)
from text_generation_server.backends.specs import (
    Activation,
    LinearWeights,
    LoraWeights,
    MlpWeights,
    RoutingSpec,
)
from text_generation_server.backends.weight_cache import CachedWeight
from text_generation_server.weights import BLOCK_ROWS, DenseWeight, Group, PackedWeight, Weight

_COLUMNS_AT_ONCE = 256

_Projection = tuple[
    list[tuple[_kernels.Matrix, InputTransform | None]], Floats | None, OutputTransform | None
]


def repack_experts(
    mlps: Iterable[MlpWeights], spec: RoutingSpec, repacker: Repacker
) -> _kernels.MoeWeights:
    experts = [_repack_expert(mlp, repacker) for mlp in mlps]
    scales = torch.ones(len(experts)) if spec.expert_scales is None else spec.expert_scales
    choice = spec.top_k, spec.renormalize, spec.scoring == "sigmoid", spec.groups, spec.top_groups
    vectors = optional_floats(spec.selection_bias), floats(scales * spec.scale)
    return _kernels.MoeWeights(experts, (*choice, *vectors))


def _repack_expert(mlp: MlpWeights, repacker: Repacker) -> _kernels.Expert:
    features, fields = mlp.up.matrices[0].in_features, activation_fields(mlp.activation)
    up, down = _projection(mlp.up, repacker), _projection(mlp.down, repacker)
    return _kernels.Expert(features, up, fields, down, repacker.quantizes_inputs)


def repack_lora(updates: Sequence[LoraWeights]) -> _kernels.Lora:
    return _kernels.Lora(
        [
            (lora_id, first_column, floats(a.T.contiguous()), floats(b.T.contiguous()))
            for lora_id, first_column, a, b in updates
        ]
    )


def activation_fields(activation: Activation) -> tuple[str, bool, Floats | None, float | None]:
    act_fn, gated, factors, limit = activation
    return act_fn, gated, optional_floats(factors), limit


def round_to_bytes(matrix: Weight) -> Weight:
    """A dense matrix as 8-bit values, with a scale for each block of rows in each column."""
    if isinstance(matrix, CachedWeight):
        return matrix.derive("rounded to bytes", round_to_bytes)
    assert isinstance(matrix, DenseWeight)
    rows, columns = matrix.in_features, matrix.out_features
    words = torch.empty(rows // 4, columns, dtype=torch.int32)
    scales = torch.empty(rows // BLOCK_ROWS, columns, dtype=torch.float16)
    for start in range(0, columns, _COLUMNS_AT_ONCE):
        part = slice(start, start + _COLUMNS_AT_ONCE)
        blocks = matrix.weight[part].float().reshape(-1, len(scales), BLOCK_ROWS)
        steps = (blocks.abs().amax(dim=2, keepdim=True) / 127).half()
        levels = (blocks / steps).nan_to_num().round().clamp(-127, 127) + 128
        words[:, part] = levels.byte().flatten(1).view(torch.int32).T
        scales[:, part] = steps.squeeze(2).T
    return PackedWeight(words, (Group(BLOCK_ROWS, 8),) * len(scales), scales, None, None, rows)


def _projection(weights: LinearWeights, repacker: Repacker) -> _Projection:
    parts = [(repacker.repack(matrix), input_transform(matrix)) for matrix in weights.matrices]
    return parts, *split_output(weights)
