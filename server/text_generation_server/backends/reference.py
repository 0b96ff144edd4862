"""Plain torch in float32: slow, and the oracle that the other backends are tested against."""

import math
from collections.abc import Iterable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from text_generation_server.backends import reference_recurrent as recurrent
from text_generation_server.backends.base import (
    BatchOperation,
    CausalConv,
    Experts,
    GatedDelta,
    HostBackend,
    Logits,
    LoraUpdate,
    Operation,
    Routing,
)
from text_generation_server.backends.cache import QUANTIZED_BITS, Cache, CacheSpec
from text_generation_server.backends.reference_cache import round_trip
from text_generation_server.backends.specs import (
    SWIGLU_OAI_ALPHA,
    ActFn,
    Activation,
    AttentionSpec,
    Batch,
    ConvSpec,
    DeltaSpec,
    LinearWeights,
    LoraWeights,
    MlpWeights,
    Qkv,
    RoutingSpec,
    SamplingParams,
    Span,
    StateSpec,
)
from text_generation_server.distributed.group import ALONE, Group
from text_generation_server.weights import DenseWeight, PackedWeight, TrellisWeight, Weight

ACT_FNS: dict[ActFn, Operation] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "sigmoid": torch.sigmoid,
    "identity": lambda x: x,
    "swiglu_oai": lambda x: x * torch.sigmoid(SWIGLU_OAI_ALPHA * x),
}


class ReferenceBackend(HostBackend):
    """`dtype` is the type of the KV cache. Every operation is differentiable.

    With `kv_cache_dtype` the cache holds what a quantized one would stand for, in float32.
    """

    description = "plain torch"
    encodings = (DenseWeight.encoding, PackedWeight.encoding, TrellisWeight.encoding)
    block_size = 32
    preferred_step_tokens = 512

    def __init__(
        self,
        dtype: str = "float32",
        threads: int | None = None,
        group: Group = ALONE,
        kv_cache_dtype: str | None = None,
    ) -> None:
        self.dtype, self.kv_cache_dtype, self.group = dtype, kv_cache_dtype, group
        if threads is not None:
            torch.set_num_threads(threads)

    def embedding(self, table: Weight, scale: float, first_id: int | None = None) -> BatchOperation:
        rows = table.weight if isinstance(table, DenseWeight) else table.dequantize().T
        if first_id is None:
            return lambda batch: rows[batch.token_ids].float() * scale
        return lambda batch: look_up(rows, torch.tensor(batch.token_ids) - first_id) * scale

    def position_embedding(self, table: DenseWeight) -> BatchOperation:
        return lambda batch: table.weight[_positions(batch)].float()

    def linear(self, weights: LinearWeights) -> Operation:
        matrices, bias = weights

        def linear(x: Tensor) -> Tensor:
            outputs = torch.cat([x @ matrix.dequantize() for matrix in matrices], dim=-1)
            return outputs if bias is None else outputs + bias

        return linear

    def head_linear(self, weights: Tensor, passed: int = 0) -> Operation:
        return lambda x: head_linear(x, weights.float(), passed)

    def route(self, spec: RoutingSpec, logits: Tensor) -> Routing:
        return route(spec, logits.flatten(0, -2))

    def experts(self, mlps: Iterable[MlpWeights], spec: RoutingSpec) -> Experts:
        experts = [self.mlp(*mlp) for mlp in mlps]
        return lambda x, routing: mix_experts(experts, x.flatten(0, -2), *routing).view_as(x)

    def lora_ids(self, batch: Batch) -> Tensor:
        return torch.cat([torch.full((s.stop - s.start, 1), s.lora_id) for s in batch.spans])

    def lora(self, updates: Sequence[LoraWeights]) -> LoraUpdate:
        def update(x: Tensor, y: Tensor, lora_ids: Tensor) -> Tensor:
            for lora_id, first, a, b in updates:
                rows = lora_ids[:, 0] == lora_id
                y[rows, first : first + b.shape[1]] += x[rows] @ a @ b
            return y

        return update

    def norm(
        self, weight: Tensor, bias: Tensor | None, epsilon: float, is_layer_norm: bool
    ) -> Operation:
        return lambda x: normalize(x, weight, bias, epsilon, is_layer_norm)

    def qk_norm(
        self, spec: AttentionSpec, query_weight: Tensor, key_weight: Tensor, epsilon: float
    ) -> Operation:
        def qk_norm(qkv: Tensor) -> Tensor:
            queries, keys, values = split_heads(spec, qkv)
            queries = normalize(queries, query_weight, None, epsilon, is_layer_norm=False)
            keys = normalize(keys, key_weight, None, epsilon, is_layer_norm=False)
            return torch.cat([queries, keys, values], dim=-2).flatten(-2)

        return qk_norm

    def head_norm(self, weights: Tensor, epsilon: float) -> Operation:
        return lambda x: head_norm(x, weights, epsilon)

    def cos_sin(self, inv_freq: Tensor, mscale: float = 1.0) -> BatchOperation:
        def cos_sin(batch: Batch) -> Tensor:
            radians = _positions(batch)[:, None] * inv_freq
            return torch.cat([radians.cos(), radians.sin()], dim=1) * mscale

        return cos_sin

    def rope(self, spec: AttentionSpec, qkv: Qkv, cos_sin: Tensor) -> Qkv:
        queries, keys, values = split_heads(spec, qkv.heads)
        heads = [rotate(queries, cos_sin), rotate(keys, cos_sin), values]
        return Qkv(torch.cat(heads, dim=-2).flatten(-2))

    def rope_queries(self, spec: AttentionSpec, queries: Tensor, cos_sin: Tensor) -> Tensor:
        return rotate(torch.unflatten(queries, -1, (-1, spec.head_size)), cos_sin)

    def write_cache(self, spec: AttentionSpec, qkv: Qkv, cache: Cache, batch: Batch) -> Tensor:
        queries, keys, values = split_heads(spec, qkv.heads)
        slot_mapping = torch.cat([self._slots(spec, span, span.start) for span in batch.spans])
        if self.kv_cache_dtype:
            keys, values = map(round_trip, (keys, values), QUANTIZED_BITS[self.kv_cache_dtype])
        stored = keys[None] if spec.latent_size else torch.stack([keys, values])
        cache[:, slot_mapping] = stored.to(cache.dtype)
        return queries

    def attention(
        self,
        spec: AttentionSpec,
        queries: Tensor,
        cache: Cache,
        batch: Batch,
        sinks: Tensor | None = None,
    ) -> Tensor:
        by_span = torch.split(queries, [span.stop - span.start for span in batch.spans])
        outputs = []
        for own, span in zip(by_span, batch.spans, strict=True):
            first = max(span.start - spec.window + 1, 0) if spec.window else 0
            stored = cache[:, self._slots(spec, span, first)]
            values = stored[-1][..., -spec.value_size :]
            outputs.append(
                attend(spec, own, stored[0], values, sinks, first, span.is_bidirectional)
            )
        return torch.cat(outputs).flatten(1)

    def causal_conv(
        self, spec: ConvSpec, weight: Tensor, bias: Tensor | None, act_fn: ActFn
    ) -> CausalConv:
        rule = partial(recurrent.convolve, weight.float(), bias)
        return lambda x, states, batch: ACT_FNS[act_fn](states.advance(rule, x, batch))

    def gated_delta(self, spec: DeltaSpec, decay_rate: Tensor, dt_bias: Tensor) -> GatedDelta:
        rule = partial(recurrent.delta_rule, spec, decay_rate.float(), dt_bias.float())
        return lambda qkv, gates, states, batch: states.advance(
            rule, torch.cat([qkv, gates], dim=-1), batch
        )

    def activation(self, activation: Activation) -> Operation:
        return partial(activate, activation)

    def gate(self, act_fn: ActFn, gates: Tensor, x: Tensor) -> Tensor:
        return ACT_FNS[act_fn](gates) * x

    def columns(self, x: Tensor, start: int, stop: int) -> Tensor:
        return x[..., start:stop]

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts), dim=-1)

    def add(self, left: Tensor, right: Tensor) -> Tensor:
        return left + right

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return soft_cap(x, cap)

    def select_outputs(self, x: Tensor, batch: Batch) -> Tensor:
        return x[batch.logits_indices]

    def cache_block_bytes(self, spec: CacheSpec) -> int:
        return self.block_size * spec.values_per_token * self._cache_dtype.itemsize

    def allocate_cache(self, spec: CacheSpec, num_blocks: int) -> Cache:
        """[keys and values, slots, KV heads, head size]. Latent attention has only the keys."""
        heads = (spec.attention.kv_heads, spec.attention.head_size)
        parts = 1 if spec.attention.latent_size else 2
        return torch.empty((parts, num_blocks * self.block_size, *heads), dtype=self._cache_dtype)

    def allocate_states(self, spec: StateSpec, count: int, ring_size: int) -> Cache:
        return recurrent.States(spec, count, ring_size)

    def compile(self, forward: BatchOperation, max_tokens: int, max_outputs: int) -> BatchOperation:
        return forward

    def sample(self, logits: Logits, params: Sequence[SamplingParams]) -> list[tuple[int, float]]:
        rows = torch.from_numpy(logits)
        return [_sample_row(row, own) for row, own in zip(rows, params, strict=True)]

    @property
    def _cache_dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, "float32" if self.kv_cache_dtype else self.dtype)
        return dtype

    def _slots(self, spec: AttentionSpec, span: Span, first: int) -> Tensor:
        """The cache slot of each of the sequence's positions from `first` on."""
        positions = torch.arange(first, span.stop)
        blocks = torch.tensor(span.table_for(spec))[positions // self.block_size]
        return blocks * self.block_size + positions % self.block_size


def normalize(
    x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float, is_layer_norm: bool
) -> Tensor:
    if is_layer_norm:
        return functional.layer_norm(x, weight.shape, weight, bias, epsilon)
    x = functional.rms_norm(x, weight.shape, weight, epsilon)
    return x if bias is None else x + bias


def head_norm(x: Tensor, weights: Tensor, epsilon: float) -> Tensor:
    heads = torch.unflatten(x, -1, weights.shape)
    return (functional.rms_norm(heads, weights.shape[1:], None, epsilon) * weights).flatten(-2)


def head_linear(x: Tensor, weights: Tensor, passed: int) -> Tensor:
    heads = torch.unflatten(x, -1, (len(weights), -1))
    outputs = torch.einsum("...hi,hio->...ho", heads[..., passed:], weights)
    return torch.cat([heads[..., :passed], outputs], dim=-1).flatten(-2)


def activate(activation: Activation, x: Tensor) -> Tensor:
    act_fn, gated, factors, limit = activation
    gate, *ups = x.chunk(1 + gated, dim=-1)
    y = ACT_FNS[act_fn](gate if limit is None else gate.clamp(max=limit))
    for up in ups:
        clamped = up if limit is None else up.clamp(-limit, limit)
        y = y * (clamped + 1 if act_fn == "swiglu_oai" else clamped)
    return y if factors is None else y * factors


def look_up(table: Tensor, indices: Tensor) -> Tensor:
    """The table's rows in float32, and zeros for the indices that are outside it."""
    inside = indices.clamp(0, len(table) - 1)
    return table.index_select(0, inside).float().masked_fill_((inside != indices)[:, None], 0)


def route(spec: RoutingSpec, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's experts and their weights, both [rows, top_k]."""
    scores = logits.sigmoid() if spec.scoring == "sigmoid" else logits.softmax(dim=1)
    # The logits rank the experts as the scores do, and cannot round to a tie.
    is_plain = spec.selection_bias is None and spec.groups == 1
    ranks = logits if is_plain else scores
    if spec.selection_bias is not None:
        ranks = ranks + spec.selection_bias
    if spec.groups > 1:
        grouped = torch.unflatten(ranks, 1, (spec.groups, -1))
        order = _best_first(grouped.topk(2).values.sum(dim=-1))
        dropped = order[:, spec.top_groups :, None].expand(-1, -1, grouped.shape[-1])
        ranks = grouped.scatter(1, dropped, -math.inf).flatten(1)
    expert_ids = _best_first(ranks)[:, : spec.top_k]
    weights = scores.gather(1, expert_ids)
    if spec.renormalize:
        weights = weights / (weights.sum(dim=1, keepdim=True) + 1e-20)  # Sigmoids can all be 0.
    if spec.expert_scales is not None:
        weights = weights * spec.expert_scales[expert_ids]
    return expert_ids, weights * spec.scale


def _best_first(ranks: Tensor) -> Tensor:
    return ranks.argsort(dim=1, descending=True, stable=True)


def mix_experts(
    experts: Sequence[Operation], x: Tensor, expert_ids: Tensor, weights: Tensor
) -> Tensor:
    total = torch.zeros_like(x)
    for index in sorted(set(expert_ids.flatten().tolist())):
        rows, places = torch.where(expert_ids == index)
        total.index_add_(0, rows, experts[index](x[rows]) * weights[rows, places, None])
    return total


def attend(
    spec: AttentionSpec,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    sinks: Tensor | None = None,
    first_position: int = 0,
    is_bidirectional: bool = False,
) -> Tensor:
    """One sequence's attention, all [positions, heads, size].

    The keys start at `first_position`, and the queries are their last positions: one span.
    """
    positions = torch.arange(first_position, first_position + len(keys))
    own = positions[-len(queries) :, None]
    grouped = queries.reshape(len(queries), spec.kv_heads, -1, spec.head_size)
    scores = torch.einsum("qhgd,khd->hgqk", grouped, keys.float()) * spec.scale
    if spec.temperature:
        scores = scores * (1 + spec.temperature.beta * (own // spec.temperature.period).log1p())
    scores = soft_cap(scores, spec.soft_cap)
    distances = own - positions
    is_causal = not (is_bidirectional and spec.allows_bidirectional)
    hidden = (distances < 0) & is_causal | (distances >= (spec.window or len(keys)))
    scores = scores.masked_fill(hidden, -math.inf)
    if sinks is not None:
        sinks = sinks.view(spec.kv_heads, -1, 1, 1).expand(-1, -1, len(queries), 1)
        scores = torch.cat([scores, sinks], dim=-1)
    weights = scores.softmax(dim=-1)[..., : len(keys)]
    return torch.einsum("hgqk,khd->qhgd", weights, values.float()).flatten(1, 2)


def rotate(heads: Tensor, cos_sin: Tensor) -> Tensor:
    """RoPE on [..., positions, heads, size], which pairs element i with i + width / 2."""
    cos, sin = cos_sin[:, None].chunk(2, dim=-1)
    x, y, rest = heads.tensor_split([cos.shape[-1], cos_sin.shape[-1]], dim=-1)
    return torch.cat([x * cos - y * sin, y * cos + x * sin, rest], dim=-1)


def split_heads(spec: AttentionSpec, qkv: Tensor) -> tuple[Tensor, ...]:
    """Queries, keys and values, each [..., heads, size]."""
    heads = torch.unflatten(qkv, -1, (-1, spec.head_size))
    return heads.tensor_split([spec.query_heads, spec.query_heads + spec.kv_heads], dim=-2)


def soft_cap(x: Tensor, cap: float | None) -> Tensor:
    return cap * torch.tanh(x / cap) if cap else x


def _positions(batch: Batch) -> Tensor:
    return torch.cat([torch.arange(span.start, span.stop) for span in batch.spans])


def _sample_row(logits: Tensor, params: SamplingParams) -> tuple[int, float]:
    logits -= logits.max()
    if logits.isnan().any():
        return 0, math.nan
    if params.temperature is not None:
        logits.copy_(logits.double() / params.temperature)
    if params.top_k is not None and params.top_k < len(logits):
        logits[logits < logits.topk(params.top_k).values[-1]] = -math.inf
    if params.top_p is not None:
        _keep_mass(logits, logits, params.top_p)
    if params.min_p:
        logits[logits < math.log(params.min_p)] = -math.inf
    if params.typical_p is not None:
        entropy = torch.special.entr(logits.softmax(dim=0)).sum()
        _keep_mass(logits, -(logits.log_softmax(dim=0) + entropy).abs(), params.typical_p)

    if params.noise is None:
        token = int(logits.argmax())
    else:
        cumulative = logits.double().softmax(dim=0).cumsum(dim=0)
        token = int(torch.searchsorted(cumulative, params.noise * cumulative[-1], right=True))
    return token, float(logits.log_softmax(dim=0)[token])


def _keep_mass(logits: Tensor, keys: Tensor, mass: float) -> None:
    """Keeps the fewest tokens with the highest keys whose probabilities reach `mass`, and ties."""
    ranked, order = keys.sort(descending=True)
    short = int((logits.softmax(dim=0)[order].cumsum(dim=0) < mass).sum())
    logits[keys < ranked[min(short, len(ranked) - 1)]] = -math.inf
