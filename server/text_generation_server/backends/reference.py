"""Plain torch in float32: slow, and the oracle that the other backends are tested against."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from text_generation_server.backends import host_memory
from text_generation_server.backends.base import (
    Activation,
    AttentionSpec,
    Backend,
    Batch,
    BatchOperation,
    Draw,
    Experts,
    Logits,
    LowRank,
    LowRankUpdate,
    Mlp,
    Nonlinearity,
    Operation,
    PagedAttention,
    Weights,
)
from text_generation_server.distributed.group import ALONE, Group
from text_generation_server.weights import DenseMatrix

NONLINEARITIES: dict[Nonlinearity, Operation] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}


class ReferenceBackend(Backend):
    """`dtype` is the type of the KV cache."""

    device_type = "cpu"
    description = "plain torch"
    block_size = 32
    preferred_step_tokens = 512
    preferred_step_milliseconds = 150

    def __init__(
        self, dtype: str = "float32", threads: int | None = None, group: Group = ALONE
    ) -> None:
        self.dtype, self.group = dtype, group
        self._cache_dtype: torch.dtype = getattr(torch, dtype)
        if threads is not None:
            torch.set_num_threads(threads)

    def embedding(
        self, table: DenseMatrix, scale: float, first_id: int | None = None
    ) -> BatchOperation:
        if first_id is None:
            return lambda batch: table.weight[batch.token_ids].float() * scale
        return lambda batch: look_up(table.weight, torch.tensor(batch.token_ids) - first_id) * scale

    def rotary(self, frequencies: Tensor, magnitude: float = 1.0) -> BatchOperation:
        def angles(batch: Batch) -> Tensor:
            positions = torch.cat([torch.arange(span.start, span.stop) for span in batch.spans])
            radians = positions[:, None] * frequencies
            return torch.cat([radians.cos(), radians.sin()], dim=1) * magnitude

        return angles

    def linear(self, weights: Weights) -> Operation:
        matrices, bias = weights

        def multiply(x: Tensor) -> Tensor:
            products = torch.cat([x @ matrix.dequantize() for matrix in matrices], dim=1)
            return products if bias is None else products + bias

        return multiply

    def experts(self, mlps: Iterable[Mlp], chosen: int, renormalize: bool) -> Experts:
        experts = [self.mlp(*mlp) for mlp in mlps]
        return lambda x, logits: mix_experts(experts, x, *route(logits, chosen, renormalize))

    def adapters(self, batch: Batch) -> Tensor:
        return torch.cat([torch.full((s.stop - s.start, 1), s.adapter) for s in batch.spans])

    def low_rank(self, updates: Sequence[LowRank]) -> LowRankUpdate:
        def update(x: Tensor, y: Tensor, adapters: Tensor) -> Tensor:
            for adapter, first, a, b in updates:
                rows = adapters[:, 0] == adapter
                y[rows, first : first + b.shape[1]] += x[rows] @ a @ b
            return y

        return update

    def norm(self, weight: Tensor, bias: Tensor | None, epsilon: float, centred: bool) -> Operation:
        def normalize(x: Tensor) -> Tensor:
            if centred:
                x = x - x.mean(dim=1, keepdim=True)
            x = x * torch.rsqrt(x.square().mean(dim=1, keepdim=True) + epsilon) * weight
            return x if bias is None else x + bias

        return normalize

    def head_norm(
        self, spec: AttentionSpec, query_weight: Tensor, key_weight: Tensor, epsilon: float
    ) -> Operation:
        def normalize(qkv: Tensor) -> Tensor:
            queries, keys, values = _split_heads(spec, qkv)
            queries = functional.rms_norm(queries, [spec.head_size], query_weight, epsilon)
            keys = functional.rms_norm(keys, [spec.head_size], key_weight, epsilon)
            return torch.cat([queries, keys, values], dim=1).flatten(1)

        return normalize

    def activation(self, activation: Activation) -> Operation:
        kind, gated, factors = activation

        def activate(x: Tensor) -> Tensor:
            gate, up = x.chunk(2, dim=1) if gated else (x, 1)
            return NONLINEARITIES[kind](gate) * up * (1 if factors is None else factors)

        return activate

    def add(self, left: Tensor, right: Tensor) -> Tensor:
        return left + right

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return _soft_cap(x, cap)

    def select_outputs(self, x: Tensor, batch: Batch) -> Tensor:
        return x[batch.output_rows]

    def on_host(self, x: Tensor, update: Callable[[Tensor], object]) -> Tensor:
        update(x)
        return x

    def attention(self, spec: AttentionSpec, num_blocks: int) -> PagedAttention:
        return _Attention(spec, num_blocks, self.block_size, self._cache_dtype)

    def kv_block_bytes(self, spec: AttentionSpec) -> int:
        return 2 * self.block_size * spec.kv_heads * spec.head_size * self._cache_dtype.itemsize

    def free_bytes(self) -> int:
        return host_memory.free_bytes(processes=self.group.info.local_world_size)

    def compile(self, forward: BatchOperation, max_tokens: int, max_outputs: int) -> BatchOperation:
        return forward

    def sample(self, logits: Logits, draws: Sequence[Draw]) -> list[tuple[int, float]]:
        rows = torch.from_numpy(logits)
        return [_choose(row, draw) for row, draw in zip(rows, draws, strict=True)]


class _Attention:
    def __init__(
        self, spec: AttentionSpec, num_blocks: int, block_size: int, dtype: torch.dtype
    ) -> None:
        self._spec = spec
        self._block_size = block_size
        shape = (2, num_blocks * block_size, spec.kv_heads, spec.head_size)
        self._keys, self._values = torch.empty(shape, dtype=dtype)

    def __call__(self, qkv: Tensor, angles: Tensor, batch: Batch) -> Tensor:
        spec = self._spec
        queries, keys, values = _split_heads(spec, qkv)
        queries, keys = rotate(queries, angles), rotate(keys, angles)

        outputs, row = [], 0
        for start, stop, blocks, _ in batch.spans:
            rows = slice(row, row := row + stop - start)
            positions = torch.arange(stop)
            places = torch.tensor(blocks)[positions // self._block_size] * self._block_size
            places += positions % self._block_size
            self._keys[places[start:]] = keys[rows].to(self._keys.dtype)
            self._values[places[start:]] = values[rows].to(self._values.dtype)
            outputs.append(attend(spec, queries[rows], self._keys[places], self._values[places]))
        return torch.cat(outputs).flatten(1)


def look_up(table: Tensor, indices: Tensor) -> Tensor:
    """The table's rows in float32, and zeros for the indices that are outside it."""
    inside = indices.clamp(0, len(table) - 1)
    return table.index_select(0, inside).float().masked_fill_((inside != indices)[:, None], 0)


def route(logits: Tensor, chosen: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    """Each row's experts and their weights, both [rows, chosen]."""
    choices = logits.argsort(dim=1, descending=True, stable=True)[:, :chosen]
    weights = logits.softmax(dim=1).gather(1, choices)
    return choices, weights / weights.sum(dim=1, keepdim=True) if renormalize else weights


def mix_experts(
    experts: Sequence[Operation], x: Tensor, choices: Tensor, weights: Tensor
) -> Tensor:
    total = torch.zeros_like(x)
    for index in sorted(set(choices.flatten().tolist())):
        rows, places = torch.where(choices == index)
        total.index_add_(0, rows, experts[index](x[rows]) * weights[rows, places, None])
    return total


def attend(spec: AttentionSpec, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """One sequence's attention, all [positions, heads, size]. `queries` are its last positions."""
    grouped = queries.reshape(len(queries), spec.kv_heads, -1, spec.head_size)
    scores = torch.einsum("qhgd,khd->hgqk", grouped, keys.float()) * spec.scale
    if spec.soft_cap is not None:
        scores = _soft_cap(scores, spec.soft_cap)
    positions = torch.arange(len(keys))
    distances = positions[-len(queries) :, None] - positions
    hidden = (distances < 0) | (distances >= (spec.window or len(keys)))
    weights = scores.masked_fill(hidden, -math.inf).softmax(dim=-1)
    return torch.einsum("hgqk,khd->qhgd", weights, values.float()).flatten(1, 2)


def rotate(heads: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles[:, None].chunk(2, dim=-1)
    x, y, rest = heads.tensor_split([cos.shape[-1], angles.shape[-1]], dim=-1)
    return torch.cat([x * cos - y * sin, y * cos + x * sin, rest], dim=-1)


def _split_heads(spec: AttentionSpec, qkv: Tensor) -> tuple[Tensor, ...]:
    """Queries, keys and values, each [rows, heads, size]."""
    heads = torch.unflatten(qkv, 1, (-1, spec.head_size))
    return heads.tensor_split([spec.query_heads, spec.query_heads + spec.kv_heads], dim=1)


def _soft_cap(x: Tensor, cap: float) -> Tensor:
    return cap * torch.tanh(x / cap)


def _choose(logits: Tensor, draw: Draw) -> tuple[int, float]:
    logits -= logits.max()
    if logits.isnan().any():
        return 0, math.nan
    if draw.temperature is not None:
        logits.copy_(logits.double() / draw.temperature)
    if draw.top_k is not None and draw.top_k < len(logits):
        logits[logits < logits.topk(draw.top_k).values[-1]] = -math.inf
    if draw.top_p is not None:
        _keep_mass(logits, logits, draw.top_p)
    if draw.typical_p is not None:
        entropy = torch.special.entr(logits.softmax(dim=0)).sum()
        _keep_mass(logits, -(logits.log_softmax(dim=0) + entropy).abs(), draw.typical_p)

    if draw.noise is None:
        token = int(logits.argmax())
    else:
        cumulative = logits.double().softmax(dim=0).cumsum(dim=0)
        token = int(torch.searchsorted(cumulative, draw.noise * cumulative[-1], right=True))
    return token, float(logits.log_softmax(dim=0)[token])


def _keep_mass(logits: Tensor, keys: Tensor, mass: float) -> None:
    """Keeps the fewest tokens with the highest keys whose probabilities reach `mass`, and ties."""
    ranked, order = keys.sort(descending=True)
    short = int((logits.softmax(dim=0)[order].cumsum(dim=0) < mass).sum())
    logits[keys < ranked[min(short, len(ranked) - 1)]] = -math.inf
