"""The backend's operations, each expressed in the kernels that were chosen for it.

The residual stream and all that is added to it are float32, as are Q, K and V before they are
rotated, and the logits. The inputs of products and of attention have the backend's dtype.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import cast

import torch
from loguru import logger
from torch import Tensor

from text_generation_server.backends.base import (
    BatchOperation,
    Experts,
    LoraUpdate,
    Operation,
    Routing,
)
from text_generation_server.backends.cache import Cache, CacheSpec
from text_generation_server.backends.cuda import sampling
from text_generation_server.backends.cuda.devices import Gpu, Interpreter, find_device
from text_generation_server.backends.cuda.dtypes import choose_cache_dtype, choose_dtype
from text_generation_server.backends.cuda.experts import Mixture
from text_generation_server.backends.cuda.graphs import Passes, useful_sizes
from text_generation_server.backends.cuda.kernel import AttentionKernel, Target
from text_generation_server.backends.cuda.kernel_set import SMALLEST_BLOCK, KernelSet
from text_generation_server.backends.cuda.low_rank import Adapters, LowRankUpdates
from text_generation_server.backends.cuda.self_check import Norm, Placement, empty_cache
from text_generation_server.backends.cuda.staging import StagedBatch, stage
from text_generation_server.backends.device import DeviceBackend
from text_generation_server.backends.options import BackendOptions
from text_generation_server.backends.reference import look_up, route
from text_generation_server.backends.specs import (
    Activation,
    AttentionSpec,
    Batch,
    LinearWeights,
    LoraWeights,
    MlpWeights,
    Qkv,
    RoutingSpec,
    SamplingParams,
)
from text_generation_server.distributed.group import ALONE, Group
from text_generation_server.utils.errors import UserError
from text_generation_server.weights import DenseWeight, PackedWeight


@dataclass
class _Sum:
    """What `add` returns: a sum that is left for the next norm to compute on its way."""

    x: Tensor
    addend: Tensor | None


class CudaBackend(DeviceBackend):
    device_type = "cuda"
    encodings = (DenseWeight.encoding, PackedWeight.encoding)
    device: Gpu | Interpreter

    def __init__(self, options: BackendOptions, group: Group = ALONE) -> None:
        device = self.device = find_device(options.cuda_memory_fraction)
        self.group = group
        if not device.is_simulated:
            group.connect_gpus(device.torch_device)
        self.dtype = choose_dtype(options, device)
        dtype = getattr(torch, self.dtype)
        cache_dtype = choose_cache_dtype(options) or dtype
        self.target = Target(
            device.torch_device, dtype, cache_dtype, device.capability, device.multiprocessors
        )
        self.description = device.name
        self.block_size = SMALLEST_BLOCK
        self.preferred_step_tokens = 64 if device.is_simulated else 2048
        self._kernels = KernelSet(self.target, device, options)
        self._attention_kernels: dict[AttentionSpec, AttentionKernel] = {}
        self._for_rotation = cache(self._kernels.for_rotation)
        self._rotary_widths: set[int] = set()
        self._graph_sizes = list(options.cuda_graphs)
        self._captured_sizes: list[int] = []
        if options.threads is not None:
            torch.set_num_threads(options.threads)

    def embedding(
        self, table: DenseWeight, scale: float, first_id: int | None = None
    ) -> BatchOperation:
        weight = self._kernels.table(table)

        def embed(batch: Batch) -> Tensor:
            ids = self._staged(batch).ids
            if first_id is None:
                rows = weight.index_select(0, ids).float()
            else:
                rows = look_up(weight, ids - first_id)
            return rows if scale == 1 else rows.mul_(scale)

        return embed

    def position_embedding(self, table: DenseWeight) -> BatchOperation:
        weight = self._kernels.table(table)
        return lambda batch: weight.index_select(0, self._staged(batch).on_device.positions).float()

    def cos_sin(self, inv_freq: Tensor, mscale: float = 1.0) -> BatchOperation:
        self._rotary_widths.add(2 * len(inv_freq))
        on_device = self._vector(inv_freq)

        def cos_sin(batch: Batch) -> Tensor:
            radians = self._staged(batch).on_device.positions[:, None] * on_device
            table = torch.cat([radians.cos(), radians.sin()], dim=1)
            return table if mscale == 1 else table.mul_(mscale)

        return cos_sin

    def linear(self, weights: LinearWeights) -> Operation:
        return self._linear(weights, torch.float32)

    def mlp(self, up: LinearWeights, activation: Activation, down: LinearWeights) -> Operation:
        # This is the widest tensor of a pass, so it alone is kept in 16 bits.
        expand = self._linear(up, self.target.dtype)
        activate = self._activation(activation, sum(m.out_features for m in up.matrices))
        reduce = self.linear(down)
        return lambda x: reduce(activate(expand(x)))

    def route(self, spec: RoutingSpec, logits: Tensor) -> Routing:
        return route(_value(logits), *spec)

    def experts(self, mlps: Iterable[MlpWeights], spec: RoutingSpec) -> Experts:
        # A kernel that fails its check is replaced, so the host keeps the layer until then.
        mix = Mixture(self._kernels, self.target, list(mlps))
        return lambda x, routing: mix(self._operand(x).contiguous(), *routing)

    def lora_ids(self, batch: Batch) -> Tensor:
        return cast(Tensor, Adapters(self._staged(batch).adapters))

    def lora(self, updates: Sequence[LoraWeights]) -> LoraUpdate:
        if not updates:
            return lambda x, y, adapters: y
        add_updates = LowRankUpdates(self._kernels, self.target, updates)

        def update(x: Tensor, y: Tensor, adapters: Tensor) -> Tensor:
            x, y = self._operand(x).contiguous(), _value(y).float().contiguous()
            return add_updates(x, y, cast(Adapters, adapters))

        return update

    def norm(
        self, weight: Tensor, bias: Tensor | None, epsilon: float, is_layer_norm: bool
    ) -> Operation:
        kernels = self._kernels.for_norm(Norm(weight, bias, epsilon, is_layer_norm))
        weight, bias = self._vector(weight), None if bias is None else self._vector(bias)

        def normalize(x: Tensor | _Sum) -> Tensor:
            terms = x if isinstance(x, _Sum) else _Sum(x, None)
            terms.x, normed = kernels.norm(
                terms.x, terms.addend, weight, bias, epsilon, is_layer_norm, self.target.dtype
            )
            terms.addend = None
            return normed

        return normalize

    def qk_norm(
        self, spec: AttentionSpec, query_weight: Tensor, key_weight: Tensor, epsilon: float
    ) -> Operation:
        weights = torch.stack([query_weight, key_weight]).float()
        kernels = self._kernels.for_qk_norm(spec, weights, epsilon)
        on_device = self._vector(weights)
        return lambda qkv: kernels.qk_norm(spec, _value(qkv), on_device, epsilon)

    def activation(self, activation: Activation) -> Operation:
        # Only a pass shows the width. Choosing waits for the device, so later ones must not.
        for_width = cache(partial(self._activation, activation))
        return lambda x: for_width(x.shape[1])(x.to(self.target.dtype))

    def add(self, left: Tensor, right: Tensor) -> Tensor:
        # Models only pass activations from one operation to the next, and never look inside.
        return cast(Tensor, _Sum(_value(left), _value(right)))

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return (_value(x) / cap).tanh_().mul_(cap)

    def select_outputs(self, x: Tensor, batch: Batch) -> Tensor:
        rows = self._staged(batch).outputs
        if rows is None:
            return x
        if isinstance(x, Adapters):
            return cast(Tensor, Adapters(x.numbers.index_select(0, rows)))
        return _value(x).index_select(0, rows)

    def on_host(self, x: Tensor, update: Callable[[Tensor], object]) -> Tensor:
        """A graph replays what `update` queued on the device, and nothing else that it did."""
        update(x := _value(x))
        return x

    def finish_loading(self, specs: Sequence[AttentionSpec]) -> None:
        self._attention_kernels, self.block_size = self._kernels.for_attention(specs)
        for spec in self._attention_kernels:
            for width in self._rotary_widths:
                self._kernels.for_rotation(spec, width, self.block_size)
        self.description = f"{self.device.name} ({self._kernels.report()})"
        if not all(kernel.capturable for kernel in self._attention_kernels.values()):
            self._drop_graphs("attention in plain torch cannot be captured")
        if jobs := self._kernels.uncapturable_jobs():
            self._drop_graphs(f"{' and '.join(jobs)} in plain torch cannot be captured")

    def write_cache(self, spec: AttentionSpec, qkv: Qkv, cache: Cache, batch: Batch) -> Tensor:
        heads, cos_sin = qkv
        cos_sin = heads[:, :0] if cos_sin is None else cos_sin
        kernels = self._for_rotation(spec, cos_sin.shape[1], self.block_size)
        slots = self._staged(batch).on_device.cache_slots
        return kernels.rotate_and_cache(spec, heads, cos_sin, cache[0], cache[1], slots)

    def attention(self, spec: AttentionSpec, queries: Tensor, cache: Cache, batch: Batch) -> Tensor:
        kernel, on_device = self._attention_kernels[spec], self._staged(batch).on_device
        return kernel.attend(spec, queries, cache[0], cache[1], on_device).flatten(1)

    def cache_block_bytes(self, spec: CacheSpec) -> int:
        return self.block_size * spec.values_per_token * self.target.cache_dtype.itemsize

    def allocate_cache(self, spec: CacheSpec, num_blocks: int) -> Cache:
        return empty_cache(self.target, spec.attention, num_blocks, self.block_size)

    def compile(self, forward: BatchOperation, max_tokens: int, max_outputs: int) -> BatchOperation:
        return Passes(forward, self.device, self.block_size, latest_tokens=None)

    def compile_steps(
        self, forward: BatchOperation, latest_tokens: Tensor, max_context: int
    ) -> BatchOperation:
        passes = Passes(forward, self.device, self.block_size, latest_tokens)
        sizes = useful_sizes(self._graph_sizes, len(latest_tokens))
        # A graph pads its batch, so shards with different graphs would reduce different shapes.
        self.group.require_same("their CUDA graphs", sizes, "set --cuda-graphs 0")
        if not sizes:
            return passes
        if (capture := self.device.graph_capture()) is None:
            self._drop_graphs("they need a GPU")
        elif not passes.capture(capture, sizes, max_context, self.target.dtype):
            if self.group.size > 1:
                raise UserError("A shard could not capture its CUDA graphs; set --cuda-graphs 0")
            self._graph_sizes = []
        elif sizes != self._captured_sizes:  # Warm-up captures them more than once.
            self._captured_sizes = sizes
            logger.info(f"Captured CUDA graphs for batches of {', '.join(map(str, sizes))}")
        return passes

    def sample_on_device(
        self, logits: Tensor, params: Sequence[SamplingParams]
    ) -> tuple[Tensor, Tensor]:
        token_ids, logprobs = sampling.sample(logits, params)
        self.group.broadcast(token_ids)  # Two GPUs need not round a draw alike.
        return token_ids, logprobs

    def _linear(self, weights: LinearWeights, dtype: torch.dtype) -> Operation:
        width = sum(matrix.out_features for matrix in weights.matrices)
        products, start = [], 0
        for matrix in weights.matrices:
            columns = slice(start, start := start + matrix.out_features)
            bias = None if weights.bias is None else weights.bias[columns]
            placement = Placement(columns.start, width, dtype)
            products.append((self._kernels.product(matrix, bias, placement), columns))

        def multiply(x: Tensor) -> Tensor:
            x = self._operand(x)
            output = x.new_empty((len(x), width), dtype=dtype)
            for product, columns in products:
                product(x, output[:, columns])
            return output

        return multiply

    def _activation(self, activation: Activation, width: int) -> Operation:
        kernels = self._kernels.for_activation(activation, width)
        kind, gated, factors = activation
        factors = None if factors is None else self._vector(factors)
        return lambda x: kernels.activation(x, kind, gated, factors)

    def _operand(self, x: Tensor) -> Tensor:
        return _value(x).to(self.target.dtype)

    def _vector(self, vector: Tensor) -> Tensor:
        return vector.to(self.target.device, torch.float32).contiguous()

    def _staged(self, batch: Batch) -> StagedBatch:
        """A compiled pass stages its batch once, beforehand."""
        if isinstance(batch, StagedBatch):
            return batch
        return stage(batch, self.block_size, self.device)

    def _drop_graphs(self, reason: str) -> None:
        if self._graph_sizes:
            logger.info(f"Decoding without CUDA graphs: {reason}")
        self._graph_sizes = []


def _value(x: Tensor | _Sum) -> Tensor:
    if not isinstance(x, _Sum):
        return x
    if x.addend is not None:
        x.x, x.addend = x.x + x.addend, None
    return x.x
