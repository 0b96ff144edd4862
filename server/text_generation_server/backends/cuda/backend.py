"""The backend's operations, each built from the kernels that were chosen for it.

The residual stream and all that is added to it are float32, as are Q, K and V before they are
rotated, and the logits. The inputs of GEMMs and of attention have the backend's dtype.
"""

from collections.abc import Iterable, Sequence
from functools import cache, partial
from typing import cast

import torch
from loguru import logger
from torch import Tensor

from text_generation_server.backends.base import (
    BatchOperation,
    CausalConv,
    Experts,
    GatedDelta,
    LoraUpdate,
    Operation,
    Routing,
    StagedRows,
)
from text_generation_server.backends.cache import Cache, CacheSpec
from text_generation_server.backends.cuda.attention.base import AttentionKernel
from text_generation_server.backends.cuda.deferred import (
    pending_activation,
    pending_gate,
    pending_norm,
    pending_sum,
    value,
)
from text_generation_server.backends.cuda.devices import Gpu, Interpreter, find_device
from text_generation_server.backends.cuda.dtypes import (
    all_reduce_dtype,
    choose_cache_dtype,
    choose_dtype,
)
from text_generation_server.backends.cuda.elementwise.base import (
    ElementwiseKernel,
    HeadNorm,
    Norm,
    RowLayout,
)
from text_generation_server.backends.cuda.gemm import GEMM_KERNELS
from text_generation_server.backends.cuda.graph_sizes import describe_sizes, graph_sizes
from text_generation_server.backends.cuda.graphs import CudaGraphRunner
from text_generation_server.backends.cuda.kernel import Target
from text_generation_server.backends.cuda.kernel_set import SMALLEST_BLOCK, KernelSet
from text_generation_server.backends.cuda.kv_cache import KvCache
from text_generation_server.backends.cuda.linear import Linear
from text_generation_server.backends.cuda.lora import Lora, LoraIds
from text_generation_server.backends.cuda.moe import MoE
from text_generation_server.backends.cuda.recurrent.base import StatePool
from text_generation_server.backends.cuda.sampling import sampler
from text_generation_server.backends.cuda.staging import CacheKinds, DeviceBatch
from text_generation_server.backends.cuda.triton_cache import use_writable_cache
from text_generation_server.backends.device import DeviceBackend
from text_generation_server.backends.options import BackendOptions
from text_generation_server.backends.reference import look_up
from text_generation_server.backends.specs import (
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
    StateSpec,
)
from text_generation_server.distributed.group import ALONE, Group
from text_generation_server.utils.errors import UserError
from text_generation_server.weights import DenseWeight, PackedWeight, Weight

_POINTER_ALIGNMENT = 16


class CudaBackend(DeviceBackend):
    device_type = "cuda"
    encodings = GEMM_KERNELS.keys()
    device: Gpu | Interpreter

    def __init__(self, options: BackendOptions, group: Group = ALONE) -> None:
        device = self.device = find_device(options.cuda_memory_fraction)
        self.group = group
        if not device.is_simulated:
            use_writable_cache()
            group.connect_gpus(device.torch_device)
        self.dtype = choose_dtype(options, device)
        dtype = getattr(torch, self.dtype)
        cache_dtype = choose_cache_dtype(options) or dtype
        self.target = Target(
            device.torch_device,
            dtype,
            cache_dtype,
            device.capability,
            device.multiprocessors,
            device.shared_memory,
        )
        self.description = device.name
        self.block_size = SMALLEST_BLOCK
        self.preferred_step_tokens = 64 if device.is_simulated else 2048
        self._kernels = KernelSet(self.target, device, options)
        self._truncate = self._kernels.truncation()
        # These have no weights to bind, so their kernels are chosen in the first pass.
        self._gate_for = cache(self._kernels.gate)
        self._rope_queries_for = cache(self._kernels.for_rope_queries)
        self._attention_kernels: dict[AttentionSpec, AttentionKernel] = {}
        self._cache_kernels: dict[AttentionSpec, ElementwiseKernel] = {}
        self._cache_kinds = CacheKinds()
        self._graph_sizes = options.cuda_graphs
        self._logged_graphs = ""
        if options.threads is not None:
            torch.set_num_threads(options.threads)

    def constant(self, values: Tensor) -> Tensor:
        return self.target.floats(values)

    def look_up(self, table: Weight) -> Operation:
        if isinstance(table, PackedWeight):
            return self._kernels.embedding(table)
        return partial(_select_rows, self.target.dense(_as_dense(table)))

    def embedding(self, table: Weight, scale: float, first_id: int | None = None) -> BatchOperation:
        if first_id is None or isinstance(table, PackedWeight):
            rows_of = self.look_up(table)
        else:
            rows_of = partial(look_up, self.target.dense(_as_dense(table)))

        def embed(batch: Batch) -> Tensor:
            ids = _staged(batch).token_ids
            rows = rows_of(ids - first_id if first_id else ids)
            return rows if scale == 1 else rows.mul_(scale)

        return embed

    def position_embedding(self, table: DenseWeight) -> BatchOperation:
        weight = self.target.dense(table)
        return lambda batch: weight.index_select(0, _staged(batch).positions).float()

    def cos_sin(self, inv_freq: Tensor, mscale: float = 1.0) -> BatchOperation:
        on_device = self.target.floats(inv_freq)

        def cos_sin(batch: Batch) -> Tensor:
            radians = _staged(batch).positions[:, None] * on_device
            table = torch.cat([radians.cos(), radians.sin()], dim=1)
            return table if mscale == 1 else table.mul_(mscale)

        return cos_sin

    def merge_rows(self, x: Tensor, staged: StagedRows) -> Tensor:
        return staged.merge_into(value(x), self.device.upload)

    def linear(self, weights: LinearWeights) -> Operation:
        return Linear(self._kernels, weights, torch.float32)

    def head_linear(self, weights: Tensor, passed: int = 0) -> Operation:
        head_linear = self._kernels.head_linear(weights, passed)
        return lambda x: head_linear(value(x))

    def mlp(self, up: LinearWeights, activation: Activation, down: LinearWeights) -> Operation:
        # This is the widest tensor of a pass, so it alone is kept in 16 bits.
        expand = Linear(self._kernels, up, self.target.dtype)
        activate, reduce = self._kernels.activation(activation, expand.width), self.linear(down)
        return lambda x: reduce(pending_activation(activate, expand(x)))

    def route(self, spec: RoutingSpec, logits: Tensor) -> Routing:
        return logits  # The experts have the routing kernel, which was checked as they loaded.

    def experts(self, mlps: Iterable[MlpWeights], spec: RoutingSpec) -> Experts:
        # The host keeps all experts until the self-check passes, since a fallback needs them.
        moe = MoE(self._kernels, list(mlps), spec)
        return lambda x, logits: moe(self._in_dtype(x).contiguous(), value(logits))

    def lora_ids(self, batch: Batch) -> Tensor:
        return cast(Tensor, LoraIds(_staged(batch).lora_ids))

    def lora(self, updates: Sequence[LoraWeights]) -> LoraUpdate:
        if not updates:
            return lambda x, y, lora_ids: y
        lora = Lora(self._kernels, updates)

        def update(x: Tensor, y: Tensor, lora_ids: Tensor) -> Tensor:
            x, y = self._in_dtype(x).contiguous(), value(y).float().contiguous()
            return lora(x, y, cast(LoraIds, lora_ids))

        return update

    def norm(
        self, weight: Tensor, bias: Tensor | None, epsilon: float, is_layer_norm: bool
    ) -> Operation:
        return partial(pending_norm, self._kernels.norm(Norm(weight, bias, epsilon, is_layer_norm)))

    def qk_norm(
        self, spec: AttentionSpec, query_weight: Tensor, key_weight: Tensor, epsilon: float
    ) -> Operation:
        gains = query_weight.expand(spec.query_heads, -1), key_weight.expand(spec.kv_heads, -1)
        value_heads = 0 if spec.latent_size else spec.kv_heads
        return self._kernels.head_norm(HeadNorm(torch.cat(gains).float(), epsilon, value_heads))

    def head_norm(self, weights: Tensor, epsilon: float) -> Operation:
        return self._kernels.head_norm(HeadNorm(weights.float(), epsilon))

    def activation(self, activation: Activation) -> Operation:
        if activation.factors is not None and activation[:2] == ("identity", False):
            # A plain scale may be the residual stream's, so it stays in float32.
            factors = self.constant(activation.factors)
            return lambda x: value(x) * factors
        # The width is first known in a pass. Choosing a kernel waits for the device, so only that
        # pass may do it.
        for_width = cache(partial(self._kernels.activation, activation))

        def activate(x: Tensor) -> Tensor:
            x = self._in_dtype(x)
            return pending_activation(for_width(x.shape[1]), x)

        return activate

    def gate(self, act_fn: ActFn, gates: Tensor, x: Tensor) -> Tensor:
        gates, x = value(gates), value(x)
        return pending_gate(self._gate_for(act_fn, RowLayout.of(gates), RowLayout.of(x)), gates, x)

    def columns(self, x: Tensor, start: int, stop: int) -> Tensor:
        """A view, unless its address would make Triton compile its kernels for unaligned rows."""
        view = value(x)[:, start:stop]
        is_aligned = start * view.itemsize % _POINTER_ALIGNMENT == 0
        return view if is_aligned else view.clone(memory_format=torch.contiguous_format)

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat([value(part) for part in parts], dim=1)

    def add(self, left: Tensor, right: Tensor) -> Tensor:
        return pending_sum(left, right)

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return (value(x) / cap).tanh_().mul_(cap)

    def select_outputs(self, x: Tensor, batch: Batch) -> Tensor:
        rows = _staged(batch).logits_indices
        if rows is None:
            return x
        if isinstance(x, LoraIds):
            return cast(Tensor, LoraIds(x.ids.index_select(0, rows)))
        return value(x).index_select(0, rows)

    def all_reduce(self, x: Tensor) -> Tensor:
        if self.group.size == 1:
            return x
        x = value(x)
        return super().all_reduce(x.to(all_reduce_dtype(self.target.dtype, x.numel()))).float()

    def finish_loading(self, specs: Sequence[AttentionSpec]) -> None:
        kernels = self._kernels
        self._attention_kernels, self.block_size = kernels.for_attention(specs)
        for spec in self._attention_kernels:
            self._cache_kernels[spec] = kernels.for_cache_write(spec, self.block_size)
        has_windows = any(spec.window for spec in specs)
        self._cache_kinds = self._cache_kinds._replace(has_windows=has_windows)
        self.description = f"{self.device.name} ({kernels.report()})"
        if jobs := kernels.uncapturable_jobs():
            self.drop_graphs(f"{' and '.join(jobs)} in plain torch cannot be captured")

    def rope_queries(self, spec: AttentionSpec, queries: Tensor, cos_sin: Tensor) -> Tensor:
        return self._rope_queries_for(spec).rotate_queries(spec, value(queries), cos_sin)

    def write_cache(self, spec: AttentionSpec, qkv: Qkv, cache: Cache, batch: Batch) -> Tensor:
        slot_mapping = _staged(batch).slots_for(spec)
        return self._cache_kernels[spec].rotate_and_cache(spec, qkv, cache, slot_mapping)

    def attention(
        self,
        spec: AttentionSpec,
        queries: Tensor,
        cache: Cache,
        batch: Batch,
        sinks: Tensor | None = None,
    ) -> Tensor:
        kernel, metadata = self._attention_kernels[spec], _staged(batch).attention_for(spec)
        return kernel.attend(spec, queries, cache, metadata, sinks).flatten(1)

    def causal_conv(
        self, spec: ConvSpec, weight: Tensor, bias: Tensor | None, act_fn: ActFn
    ) -> CausalConv:
        conv = self._kernels.causal_conv(spec, weight, bias, act_fn)
        return lambda x, pool, batch: conv(value(x).float(), pool, _staged(batch).states)

    def gated_delta(self, spec: DeltaSpec, decay_rate: Tensor, dt_bias: Tensor) -> GatedDelta:
        delta = self._kernels.gated_delta(spec, decay_rate, dt_bias)
        return lambda qkv, gates, pool, batch: delta(
            value(qkv).float(), value(gates).float(), pool, _staged(batch).states
        )

    def cache_block_bytes(self, spec: CacheSpec) -> int:
        return self.block_size * spec.values_per_token * self.target.cache_dtype.itemsize

    def allocate_cache(self, spec: CacheSpec, num_blocks: int) -> Cache:
        return KvCache.zeros(self.target, spec.attention, num_blocks, self.block_size)

    def allocate_states(self, spec: StateSpec, count: int, ring_size: int) -> Cache:
        self._cache_kinds = self._cache_kinds._replace(has_states=True)
        return StatePool.zeros(self.target, spec, count, ring_size)

    def compile_steps(
        self, forward: BatchOperation, latest_tokens: Tensor, max_context: int
    ) -> BatchOperation:
        runner = self.eager_steps(forward, latest_tokens)
        sizes = graph_sizes(self._graph_sizes, num_slots=len(latest_tokens))
        described = describe_sizes(sizes)
        # A graph pads its batch, so shards with different graphs would reduce different shapes.
        self.group.require_same("their CUDA graphs", described, "set --cuda-graphs 0")
        if not sizes:
            return runner
        if (capture := self.device.graph_capture()) is None:
            self.drop_graphs("they need a GPU")
        elif not runner.capture(capture, sizes, max_context, self.target.dtype):
            if self.group.size > 1:
                raise UserError("A shard could not capture its CUDA graphs; set --cuda-graphs 0")
            self._graph_sizes = ()
        elif described != self._logged_graphs:  # Warm-up captures them more than once.
            self._logged_graphs = described
            logger.info(f"Captured CUDA graphs for {described}")
        return runner

    def eager_steps(self, forward: BatchOperation, latest_tokens: Tensor) -> CudaGraphRunner:
        return CudaGraphRunner(
            forward, self.device, self.block_size, latest_tokens, self._cache_kinds
        )

    def drop_graphs(self, reason: str) -> None:
        if self._graph_sizes != ():
            logger.info(f"Decoding without CUDA graphs: {reason}")
        self._graph_sizes = ()

    def inputs_of(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor | None]:
        staged = _staged(batch)
        return staged.token_ids, staged.positions, staged.logits_indices

    def sample_on_device(
        self, logits: Tensor, params: Sequence[SamplingParams]
    ) -> tuple[Tensor, Tensor]:
        token_ids, logprobs = sampler.sample(logits, params, self._truncate)
        self.group.broadcast(token_ids)  # Rounding may make two GPUs sample different tokens.
        return token_ids, logprobs

    def _in_dtype(self, x: Tensor) -> Tensor:
        return value(x).to(self.target.dtype)


def _as_dense(table: Weight) -> DenseWeight:
    if isinstance(table, DenseWeight):
        return table
    logger.warning(f"No cuda kernel looks up {table.encoding} embeddings, so they are dequantized")
    return DenseWeight(table.dequantize().T.contiguous())


def _select_rows(table: Tensor, ids: Tensor) -> Tensor:
    return table.index_select(0, ids).float()


def _staged(batch: Batch) -> DeviceBatch:
    """`CudaGraphRunner` stages each batch before the pass, and the model only hands it on."""
    return cast(DeviceBatch, batch)
