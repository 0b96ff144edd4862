"""The backend's operations, each expressed as native ones."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple
from functools import cached_property, partial, reduce
from typing import Self

import numpy as np
import torch
from loguru import logger
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from text_generation_server import _kernels
from text_generation_server._kernels import Buffer, MoeWorkspace, Op
from text_generation_server.backends.base import (
    BatchOperation,
    CausalConv,
    EagerOperation,
    Experts,
    GatedDelta,
    HostBackend,
    HostRows,
    Logits,
    LoraUpdate,
    Operation,
    Routing,
    StagedRows,
    StepOperation,
)
from text_generation_server.backends.cache import Cache, CacheSpec
from text_generation_server.backends.cpu import gemm
from text_generation_server.backends.cpu.arrays import floats, optional_floats
from text_generation_server.backends.cpu.communicator import open_communicator
from text_generation_server.backends.cpu.eager import EagerPrograms
from text_generation_server.backends.cpu.instruction_set import (
    OVERRIDE_VARIABLE,
    choose_instruction_set,
)
from text_generation_server.backends.cpu.matrices import KERNELS, Repacker
from text_generation_server.backends.cpu.recorder import Recorder
from text_generation_server.backends.cpu.threads import Placement
from text_generation_server.backends.cpu.weights import (
    activation_fields,
    repack_experts,
    repack_lora,
    round_to_bytes,
)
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
from text_generation_server.distributed.numa import allowed_processors, claim_cores
from text_generation_server.weights import BLOCK_ROWS, DenseWeight, Weight


class CpuBackend(HostBackend):
    """Activations are float32, and `dtype` is the type of the KV cache unless that is quantized.

    Unless `dtype` is float32 too, the inputs of quantized matrices are rounded to 8 bits.
    """

    encodings = KERNELS.keys()
    block_size = _kernels.BLOCK_TOKENS
    preferred_step_tokens = 256
    max_steps_in_flight = 2  # The next step has arrived when one ends, so no core waits for it.
    _recorder: Recorder
    """This exists only within `_recording`, the only place where operations may be called."""

    def __init__(
        self,
        dtype: str = "float16",
        threads: int | None = None,
        instruction_set: str | None = None,
        group: Group = ALONE,
        kv_cache_dtype: str | None = None,
    ) -> None:
        share = claim_cores(group.info, threads)
        self._placement = Placement(threads, share, allowed_processors())
        threads = self._placement.threads
        instruction_set = instruction_set or choose_instruction_set()
        # Each shard samples for itself, so all must round alike.
        remedy = f"set {OVERRIDE_VARIABLE} to kernels that every machine runs"
        group.require_same("their CPU kernels", instruction_set, remedy)
        self.dtype, self.kv_cache_dtype, self.group = dtype, kv_cache_dtype, group
        self._communicator = open_communicator(group, spins=share.is_exclusive)
        self.description = f"{instruction_set} kernels on {threads} thread{'s' * (threads > 1)}"
        if kv_cache_dtype:
            self.description += f", with an {kv_cache_dtype} KV cache"
        self._engine = self._placement.start_engine(instruction_set)
        self.instruction_set = instruction_set
        self._repacker = Repacker(self._engine, quantizes_inputs=dtype != "float32")
        self.weight_layout = f"{instruction_set}, Q8 inputs {self._repacker.quantizes_inputs}"
        self._constants = WeakIdKeyDictionary()
        torch.set_num_threads(threads)

    def constant(self, values: Tensor) -> Tensor:
        constant = values.float()
        self._constants[constant] = floats(constant).copy()  # Recording allows no call to torch.
        return constant

    def embedding(self, table: Weight, scale: float, first_id: int | None = None) -> BatchOperation:
        make_op = partial(Op.embed, self._repacker.repack(table), scale)
        if first_id is not None:
            make_op = partial(Op.embed_part, self._repacker.repack(table), scale, first_id)
        return self._from_batch(make_op, table.in_features)

    def position_embedding(self, table: DenseWeight) -> BatchOperation:
        make_op = partial(Op.embed_positions, self._repacker.repack(table))
        return self._from_batch(make_op, table.in_features)

    def cos_sin(self, inv_freq: Tensor, mscale: float = 1.0) -> BatchOperation:
        make_op = partial(Op.cos_sin, floats(inv_freq), mscale)
        return self._from_batch(make_op, 2 * len(inv_freq))

    def linear(self, weights: LinearWeights) -> Operation:
        linear = gemm.linear(weights, self._repacker)
        return lambda x: linear(self._recorder, x)

    def head_linear(self, weights: Tensor, passed: int = 0) -> Operation:
        if weights.dtype == torch.float32:  # They were dequantized, and are read in every step.
            weights = weights.to(getattr(torch, self.dtype))
        matrices = [self._repacker.repack(DenseWeight(matrix.T)) for matrix in weights]
        width = len(weights) * (passed + weights.shape[2])
        return partial(self._map, partial(Op.head_linear, matrices, passed), width=width)

    def mlp(self, up: LinearWeights, activation: Activation, down: LinearWeights) -> Operation:
        fused = gemm.fused_mlp(MlpWeights(up, activation, down), self._repacker)
        if fused is None:
            return super().mlp(up, activation, down)
        return lambda x: fused(self._recorder, x)

    def route(self, spec: RoutingSpec, logits: Tensor) -> Routing:
        return logits  # The experts' kernel fuses the routing.

    def experts(self, mlps: Iterable[MlpWeights], spec: RoutingSpec) -> Experts:
        experts = repack_experts(mlps, spec, self._repacker)
        widths = experts.widths()

        def moe(x: Tensor, logits: Tensor) -> Tensor:
            recorder = self._recorder
            key = (recorder.shape(x), widths)
            workspace = recorder.scratch(key, lambda: MoeWorkspace(recorder.buffer(x), widths))
            return self._map(partial(Op.moe, experts, workspace), x, logits)

        return moe

    def lora_ids(self, batch: Batch) -> Tensor:
        return self._recorder.compute(Op.adapters, self._recorder.batch_shape(1))

    def lora(self, updates: Sequence[LoraWeights]) -> LoraUpdate:
        if not updates:
            return lambda x, y, lora_ids: y
        weights = repack_lora(updates)

        def update(x: Tensor, y: Tensor, lora_ids: Tensor) -> Tensor:
            recorder = self._recorder
            partials = recorder.allocate(recorder.shape(x)._replace(width=weights.partials_width()))
            buffers = map(recorder.buffer, (x, lora_ids, partials, y))
            recorder.submit(Op.lora(weights, *buffers))
            return y

        return update

    def expect_only_prefill(self) -> None:
        # Only x86 has a 16-bit dot product that outruns its float32 multiply-adds.
        is_faster = self.instruction_set in ("avx2", "avx512-vnni")
        self._repacker.rounds_dense = self._repacker.quantizes_inputs and is_faster

    def compact_head(self, head: Weight) -> Weight:
        # Left in 16 bits, a head can be half of all that a step reads.
        has_whole_blocks = head.in_features % BLOCK_ROWS == 0
        can_round = self._repacker.quantizes_inputs and has_whole_blocks
        if not (can_round and head.encoding == DenseWeight.encoding):
            return head
        logger.info("Rounding the unquantized head to 8 bits; --dtype float32 keeps it as stored")
        return round_to_bytes(head)

    def norm(
        self, weight: Tensor, bias: Tensor | None, epsilon: float, is_layer_norm: bool
    ) -> Operation:
        make_op = partial(Op.norm, floats(weight), optional_floats(bias), epsilon, is_layer_norm)
        return partial(self._map, make_op)

    def qk_norm(
        self, spec: AttentionSpec, query_weight: Tensor, key_weight: Tensor, epsilon: float
    ) -> Operation:
        weights = floats(query_weight), floats(key_weight)
        return partial(self._map, partial(Op.qk_norm, _heads(spec), *weights, epsilon))

    def head_norm(self, weights: Tensor, epsilon: float) -> Operation:
        return partial(self._map, partial(Op.head_norm, floats(weights), epsilon))

    def activation(self, activation: Activation) -> Operation:
        make_op = partial(Op.activation, activation_fields(activation))
        parts = 1 + activation.gated
        return lambda x: self._map(make_op, x, width=self._recorder.shape(x).width // parts)

    def gate(self, act_fn: ActFn, gates: Tensor, x: Tensor) -> Tensor:
        return self._recorder.compute(partial(Op.gate, act_fn), self._recorder.shape(x), gates, x)

    def columns(self, x: Tensor, start: int, stop: int) -> Tensor:
        return self._map(partial(Op.columns, start, stop), x, width=stop - start)

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        def join(*pair: Tensor) -> Tensor:
            width = sum(self._recorder.shape(x).width for x in pair)
            return self._map(Op.concat, *pair, width=width)

        return reduce(join, parts)

    def add(self, left: Tensor, right: Tensor) -> Tensor:
        return self._map(Op.add, left, right)

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return self._map(partial(Op.soft_cap, cap), x)

    def select_outputs(self, x: Tensor, batch: Batch) -> Tensor:
        shape = self._recorder.batch_shape(self._recorder.shape(x).width, for_outputs=True)
        return self._recorder.compute(Op.select_outputs, shape, x)

    def all_reduce(self, x: Tensor) -> Tensor:
        if self._communicator is not None:
            return self._map(partial(Op.all_reduce, self._communicator), x)
        if self.group.size > 1:
            self._recorder.submit_to_host(self.group.all_reduce, x)
        return x

    def all_gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        if self.group.size == 1:
            return x
        if self._communicator is not None:
            return self._map(
                partial(Op.all_gather, self._communicator, widths), x, width=sum(widths)
            )
        gather = partial(self.group.all_gather, widths=widths)
        output = self._recorder.allocate(self._recorder.shape(x)._replace(width=sum(widths)))
        self._recorder.submit_to_host(lambda part, whole: whole.copy_(gather(part)), x, output)
        return output

    def rope_queries(self, spec: AttentionSpec, queries: Tensor, cos_sin: Tensor) -> Tensor:
        return self._map(partial(Op.rotate, spec.head_size), queries, cos_sin)

    def write_cache(self, spec: AttentionSpec, qkv: Qkv, cache: Cache, batch: Batch) -> Tensor:
        pending = qkv.pending_cos_sin
        cos_sin = None if pending is None else self._recorder.buffer(pending)

        def make_op(heads: Buffer, queries: Buffer) -> Op:
            return Op.rotate_and_cache(cache, heads, cos_sin, queries)

        return self._map(make_op, qkv.heads, width=spec.query_heads * spec.head_size)

    def attention(
        self,
        spec: AttentionSpec,
        queries: Tensor,
        cache: Cache,
        batch: Batch,
        sinks: Tensor | None = None,
    ) -> Tensor:
        scores = spec.scale, spec.allows_bidirectional, spec.window, spec.soft_cap, spec.temperature
        logits = None if sinks is None else self._constants[sinks]
        make_op = partial(Op.attend, cache, scores, logits)
        return self._map(make_op, queries, width=spec.query_heads * spec.value_size)

    def causal_conv(
        self, spec: ConvSpec, weight: Tensor, bias: Tensor | None, act_fn: ActFn
    ) -> CausalConv:
        make_op = partial(Op.causal_conv, floats(weight), optional_floats(bias), act_fn)
        return lambda x, states, _: self._map(partial(make_op, states), x)

    def gated_delta(self, spec: DeltaSpec, decay_rate: Tensor, dt_bias: Tensor) -> GatedDelta:
        make_op = partial(Op.gated_delta, astuple(spec), floats(decay_rate), floats(dt_bias))
        scan = partial(self._map, width=spec.value_heads * spec.value_size)
        return lambda qkv, gates, states, _: scan(partial(make_op, states), qkv, gates)

    def finish_loading(self, specs: Sequence[AttentionSpec]) -> None:
        self._repacker.log_rounding()

    def cache_block_bytes(self, spec: CacheSpec) -> int:
        return _kernels.KvCache.block_bytes(_heads(spec.attention), self._cache_dtype)

    def allocate_cache(self, spec: CacheSpec, num_blocks: int) -> Cache:
        is_windowed = spec.attention.window is not None
        return _kernels.KvCache(_heads(spec.attention), self._cache_dtype, is_windowed, num_blocks)

    def state_bytes(self, spec: StateSpec, ring_size: int) -> int:
        return _kernels.States.state_bytes(astuple(spec), ring_size)

    def allocate_states(self, spec: StateSpec, count: int, ring_size: int) -> Cache:
        return _kernels.States(astuple(spec), count, ring_size)

    def unsharded(self) -> Self:
        backend = super().unsharded()
        backend._communicator = None
        return backend

    def compile(self, forward: BatchOperation, max_tokens: int, max_outputs: int) -> BatchOperation:
        # Loading is over, and from now on torch's threads would only compete with the pool.
        torch.set_num_threads(1)
        recorder = Recorder(self._engine, max_tokens, max_outputs)
        with self._recording(recorder):
            return recorder.record(forward)

    def from_host(self, rows: HostRows, batch: Batch) -> Tensor:
        x = self._recorder.allocate(self._recorder.batch_shape(rows.shape[1]))
        self._recorder.submit_to_host(lambda own: np.copyto(own.numpy(), rows[: len(own)]), x)
        return x

    def merge_rows(self, x: Tensor, staged: StagedRows) -> Tensor:
        self._recorder.submit_to_host(staged.merge_into, x)
        return x

    def to_host(self, x: Tensor, rows: HostRows) -> None:
        self._recorder.submit_to_host(partial(super().to_host, rows=rows), x)

    def eager(self, operation: StepOperation) -> EagerOperation:
        return self._eager_programs.wrap(operation)

    @contextmanager
    def in_float32(self) -> Iterator[None]:
        """Matrices that are already repacked stay as they are, rounded or not."""
        quantizes_inputs, self._repacker.quantizes_inputs = self._repacker.quantizes_inputs, False
        try:
            with super().in_float32():
                yield
        finally:
            self._repacker.quantizes_inputs = quantizes_inputs

    def sample(self, logits: Logits, params: Sequence[SamplingParams]) -> list[tuple[int, float]]:
        return self._engine.sample(logits, params)

    @property
    def _cache_dtype(self) -> str:
        return self.kv_cache_dtype or self.dtype

    @cached_property
    def _eager_programs(self) -> EagerPrograms:
        return EagerPrograms(self._engine, self._recording)

    @contextmanager
    def _recording(self, recorder: Recorder) -> Iterator[None]:
        self._recorder = recorder
        try:
            yield
        finally:
            del self._recorder

    def _map(self, make_op: Callable[..., Op], *inputs: Tensor, width: int | None = None) -> Tensor:
        """`Recorder.map`, for operations that are made before there is a recorder."""
        return self._recorder.map(make_op, *inputs, width=width)

    def _from_batch(self, make_op: Callable[[Buffer], Op], width: int) -> BatchOperation:
        """An operation that reads only the batch, and has a row of output for each token."""
        return lambda _: self._recorder.compute(make_op, self._recorder.batch_shape(width))


def _heads(spec: AttentionSpec) -> tuple[int, int, int, int]:
    return spec.query_heads, spec.kv_heads, spec.head_size, spec.latent_size
