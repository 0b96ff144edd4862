"""Comparisons of kernels with the reference backend, on a model's own shapes.

They run on the user's GPU before it serves, with the types, strides and alignment of real passes.
So they also compile what those passes will launch.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor

from text_generation_server.backends import reference
from text_generation_server.backends.base import Operation
from text_generation_server.backends.cuda.attention.base import AttentionKernel
from text_generation_server.backends.cuda.elementwise.base import (
    ElementwiseKernel,
    HeadNorm,
    Norm,
    RowLayout,
)
from text_generation_server.backends.cuda.embedding.kernels import LookUp
from text_generation_server.backends.cuda.gemm.base import Gemm, GemmKernel, side_by_side
from text_generation_server.backends.cuda.gemm.layout import STEP_ROWS
from text_generation_server.backends.cuda.gemm.tiles import tiling_for
from text_generation_server.backends.cuda.grouped_gemm.base import (
    GroupedGemm,
    GroupedGemmKernel,
    GroupedWeights,
    SortedPairs,
)
from text_generation_server.backends.cuda.kernel import Target
from text_generation_server.backends.cuda.kv_cache import KvCache
from text_generation_server.backends.cuda.operand import Operand, OperandFormat
from text_generation_server.backends.cuda.sampling.kernels import TILE, TruncationKernel
from text_generation_server.backends.cuda.sampling.truncation import Rule, truncate_by_sorting
from text_generation_server.backends.cuda.staging import BatchLayout, table_entries
from text_generation_server.backends.specs import (
    ActFn,
    Activation,
    AttentionSpec,
    Batch,
    Qkv,
    Span,
    Temperature,
)
from text_generation_server.weights import Weight

# These are relative to a row's largest value. Rounding stays far below, and a wrong index above.
_TOLERANCES = {
    torch.float32: 2**-9,
    torch.float16: 2**-6,
    torch.bfloat16: 2**-5,
    torch.float8_e4m3fn: 2**-3,
    torch.float8_e5m2: 2**-2,
}
_COMPARED_COLUMNS = 128
_ROWS = 3
_LONGEST_WINDOW = 8192
_NAN_BLOCK = 2


class MismatchError(Exception):
    """Its arguments are the fault, which many cases may share, and this case's figures."""


class Placement(NamedTuple):
    """A GEMM writes from column `start` of an output that is `width` wide."""

    start: int
    width: int
    dtype: torch.dtype


class SelfCheck:
    """Each method raises if the kernel raises, or if it disagrees with the reference.

    `brief` keeps to the smallest cases, for the interpreter, which is slow and compiles nothing.
    """

    def __init__(self, target: Target, brief: bool) -> None:
        self._target, self._brief = target, brief
        self._reference = reference.ReferenceBackend()
        self._generator = torch.Generator().manual_seed(0)

    def gemm(
        self,
        kernel: GemmKernel[Any],
        gemm: Gemm,
        matrices: Sequence[Weight],
        bias: Tensor | None,
        placement: Placement,
    ) -> None:
        token_counts = kernel.warm_up_token_counts[: 1 if self._brief else None]
        x = self._random(max(token_counts), matrices[0].in_features, dtype=self._target.dtype)
        places, samples = side_by_side(matrices), [self._some_columns(x, it) for it in matrices]
        columns = torch.cat([at.start + own for at, (own, _) in zip(places, samples, strict=True)])
        expected = torch.cat([product for _, product in samples], dim=1)
        if bias is not None:
            expected += bias[columns]
        for tokens in token_counts:
            inputs = self._put(x[:tokens])
            wide = inputs.new_full((tokens, placement.width), math.nan, dtype=placement.dtype)
            output = wide[:, placement.start : placement.start + places[-1].stop]
            gemm(inputs, output)
            if not output.isfinite().all() or wide.isfinite().sum() != output.numel():
                raise MismatchError("it did not write exactly its own columns", tokens)
            require_close(output[:, self._put(columns)], expected[:tokens], self._target.dtype)

    def grouped_gemm(
        self,
        kernel: GroupedGemmKernel,
        gemm: GroupedGemm,
        weights: GroupedWeights,
        experts: Sequence[int],
    ) -> None:
        """The rows are routed to `experts` in turn."""
        x = self._random(len(experts), weights.inputs, dtype=self._target.dtype)
        covered = torch.zeros(len(experts), weights.width, dtype=torch.bool)
        samples = []
        for row, expert in enumerate(experts):
            for matrix in weights.experts[expert]:
                covered[row, matrix.columns] = True
                columns, expected = self._some_columns(x[row, None, matrix.inputs], matrix.weight)
                # An output that is accumulated into starts as ones.
                samples.append((row, matrix.first_column + columns, expected + weights.accumulates))

        for count in kernel.warm_up_pair_counts(len(weights.experts))[: 1 if self._brief else None]:
            rows = torch.arange(max(count, len(experts))) % len(experts)
            pairs = SortedPairs.of(self._put(torch.tensor(experts)[rows]), len(weights.experts))
            inputs, blank = self._put(x[rows]), 1.0 if weights.accumulates else math.nan
            output = inputs.new_full((len(rows), weights.width), blank, dtype=weights.output_dtype)
            gemm(inputs, pairs, output)
            output, own = output.cpu(), covered[rows]
            if not output[own].isfinite().all() or output[~own].nan_to_num(1.0).ne(1).any():
                raise MismatchError("it did not write exactly its own columns", count)
            for row, columns, expected in samples:
                actual = output[rows == row][:, columns]
                require_close(actual, expected.expand_as(actual), self._target.dtype)

    def embedding(self, look_up: LookUp, table: Weight) -> None:
        """A shard is also asked for the ids on either side of its own, and gives zeros."""
        count = table.out_features
        some = torch.randint(count, (0 if self._brief else 32,), generator=self._generator)
        ids = torch.cat([torch.tensor([-1, count, 0, count - 1]), some])
        expected = table.select_columns(ids.clamp(0, count - 1)).dequantize().T
        expected[:2] = 0
        require_close(look_up(self._put(ids.int())), expected, torch.float32)

    def norm(self, norm: Norm, on_device: Norm, kernel: ElementwiseKernel) -> None:
        dtype, width = self._target.dtype, len(norm.weight)
        x = self._random(_ROWS, width) + 1
        for addend in (None, self._random(_ROWS, width), self._random(_ROWS, width, dtype=dtype)):
            added = None if addend is None else self._put(addend)
            expected = x if addend is None else x + addend
            for form in self._operand_formats(width):
                total, normed = kernel.norm(self._put(x), added, on_device, form)
                require_close(total, expected, torch.float32)
                self._require_operand(normed, reference.normalize(expected, *norm), form)

    def head_norm(self, norm: HeadNorm, on_device: HeadNorm, kernel: ElementwiseKernel) -> None:
        width = norm.weights.numel()
        x = 3 * self._random(_ROWS, width + norm.copied * norm.weights.shape[1])
        normed = reference.head_norm(x[:, :width], norm.weights, norm.epsilon)
        expected = torch.cat([normed, x[:, width:]], dim=1)
        require_close(kernel.head_norm(self._put(x), on_device), expected, torch.float32)

    def head_linear(self, head_linear: Operation, weights: Tensor, passed: int) -> None:
        x = self._random(_ROWS, len(weights) * (passed + weights.shape[1]))
        expected = reference.head_linear(x, weights.float(), passed)
        for rows in (1, _ROWS):
            require_close(head_linear(self._put(x[:rows])), expected[:rows], self._target.dtype)

    def activation(
        self, activation: Activation, on_device: Activation, width: int, kernel: ElementwiseKernel
    ) -> None:
        # With a limit, about a third of the inputs exceed it.
        x = ((activation.limit or 1) * self._random(_ROWS, width)).to(self._target.dtype)
        expected = self._reference.activation(activation)(x.float())
        for form in self._operand_formats(expected.shape[1]):
            self._require_operand(kernel.activation(self._put(x), on_device, form), expected, form)

    def gate(
        self, act_fn: ActFn, gates: RowLayout, x: RowLayout, kernel: ElementwiseKernel
    ) -> None:
        inputs = [
            self._put(self._random(_ROWS, max(it.stride, it.width), dtype=it.dtype))[:, : it.width]
            for it in (gates, x)
        ]
        expected = self._reference.gate(act_fn, *(each.cpu().float() for each in inputs))
        for form in self._operand_formats(x.width):
            actual = kernel.gate(act_fn, inputs[0], inputs[1], form)
            self._require_operand(actual, expected, form)

    def rotate_and_cache(
        self, spec: AttentionSpec, block_size: int, kernel: ElementwiseKernel
    ) -> None:
        count = spec.query_heads + (1 if spec.latent_size else 2) * spec.kv_heads
        heads, cos_sin = self._random(_ROWS, count * spec.head_size), self._random_cos_sin(spec)
        qkv = Qkv(self._put(heads), self._put(cos_sin) if spec.rotary_dim else None)
        slots = torch.tensor([block_size + 1, -1, 0], dtype=torch.int32)
        cache = KvCache.zeros(self._target, spec, 2, block_size)
        actual = kernel.rotate_and_cache(spec, qkv, cache, self._put(slots))

        queries, keys, values = reference.split_heads(spec, heads)
        require_close(actual, reference.rotate(queries, cos_sin), self._target.dtype)
        keys = reference.rotate(keys, cos_sin)
        values = keys[..., -spec.latent_size :] if spec.latent_size else values
        for stored, new in zip(cache, (keys, values), strict=True):
            expected = torch.zeros(2 * block_size, *new.shape[1:])
            expected[slots[slots >= 0]] = new[slots >= 0]
            require_close(stored.flatten(0, 1), expected, self._target.cache_dtype)

    def rotate_queries(self, spec: AttentionSpec, kernel: ElementwiseKernel) -> None:
        queries = self._random(_ROWS, spec.query_heads * spec.head_size)
        cos_sin = self._random_cos_sin(spec)
        actual = kernel.rotate_queries(spec, self._put(queries), self._put(cos_sin))
        expected = self._reference.rope_queries(spec, queries, cos_sin)
        require_close(actual, expected, self._target.dtype)

    def attention(self, spec: AttentionSpec, least_block: int, kernel: AttentionKernel) -> None:
        block_size = math.lcm(least_block, kernel.block_size)
        # The context exceeds a block. Unless brief, it also exceeds the window, and gets split.
        beyond = 24 if self._brief else min(spec.window or 1024, _LONGEST_WINDOW) + 200
        context = block_size + beyond
        if spec.temperature:  # A model's own period is longer than that. It changes no binary.
            spec = replace(spec, temperature=Temperature(0.25, 7))
        # These range from sinks that few keys outweigh to sinks that outweigh a long context.
        sinks = torch.linspace(3, 12, spec.query_heads) if spec.has_sinks else None
        count = 2 * math.ceil(context / block_size)
        cache = self._random_cache(spec, count, block_size)
        blocks = list(range(count - 1, 0, -2))  # They are out of order, with unused ones between.
        keys, values = (half.cpu().float()[blocks].flatten(0, 1) for half in cache)

        lengths = sorted({*kernel.warm_up_query_lengths, 1 if self._brief else 150})
        cases = [(length, False) for length in lengths]
        if spec.allows_bidirectional:
            cases += [(length, True) for length in lengths if length > 1]
        for length, is_bidirectional in cases:
            length = min(length, context)
            stale = max(context - length + 1 - (spec.window or context), 0) // block_size
            table = [_NAN_BLOCK] * stale + blocks[stale:]
            first = Span(context - length, context, table, is_bidirectional=is_bidirectional)
            spans = [first, Span(6, 7, blocks)]
            batch = Batch([0] * (length + 1), spans, [])
            # The scores have a standard deviation of 3, so that a few keys decide each output.
            queries = self._random(length + 2, spec.query_heads, spec.head_size)
            queries = (queries * 3 / (spec.scale * spec.head_size**0.5)).to(self._target.dtype)
            parts = queries[:-1].float().tensor_split([length])
            expected = [
                reference.attend(
                    spec,
                    part,
                    keys[: span.stop],
                    values[: span.stop],
                    sinks,
                    0,
                    span.is_bidirectional,
                )
                for part, span in zip(parts, spans, strict=True)
            ]
            # A graph knows only a loose bound on the context.
            for bound in (context,) if self._brief or length > 1 else (context, 2**17):
                entries = table_entries(bound, block_size)
                sizes = length + 2, 3, 1, entries, block_size  # With a row of padding.
                layout = BatchLayout(*sizes, bidirectional_spans=int(is_bidirectional))
                staged = layout.view(self._put(layout.pack(batch)), length, bound, True)
                on_device = self._put(queries), cache, staged.attention
                actual = kernel.attend(spec, *on_device, self._target.floats(sinks))
                require_close(actual[:-1], torch.cat(expected), self._target.dtype)

    def truncation(self, kernel: TruncationKernel) -> None:
        """The logits are whole numbers, so ties are many, and rounding cannot move a threshold."""
        size = 20 if self._brief else 2 * TILE + 3
        logits = self._random(2, size).mul_(2).round_()
        logits[:, ::7] = -math.inf
        logits -= logits.amax(dim=1, keepdim=True)
        for rule in get_args(Rule):
            settings = torch.tensor([[1], [size // 3 if rule == "top_k" else 0.8]]).double()
            expected, actual = logits.clone(), self._put(logits.clone())
            truncate_by_sorting(expected, rule, settings)
            kernel.truncate(actual, rule, self._put(settings))
            # No logit is positive, so 1 can stand for a token that was cut.
            actual, expected = (it.nan_to_num(math.nan, neginf=1) for it in (actual, expected))
            require_close(actual, expected, torch.float32, "a sort on the CPU")

    def _operand_formats(self, width: int) -> list[OperandFormat | None]:
        """A plain tensor, and each kind of operand that Triton's GEMM asks for."""
        rows = width + -width % STEP_ROWS
        order = torch.randperm(rows, generator=self._generator, dtype=torch.int32)
        order = self._put(order.masked_fill_(order >= width, -1))
        tiling = tiling_for(self._target)
        kinds = dict.fromkeys(
            [(tiling.operand_dtype, tiling.is_scaled), (self._target.dtype, False)]
        )
        return [None, *(OperandFormat(order, *kind) for kind in kinds)]

    def _require_operand(
        self, actual: Operand, expected: Tensor, form: OperandFormat | None
    ) -> None:
        if form is not None:
            order = form.order.cpu()
            expected = expected[:, order] * (order >= 0)
        require_close(actual.unscaled(), expected, self._target.dtype)

    def _some_columns(self, x: Tensor, matrix: Weight) -> tuple[Tensor, Tensor]:
        """A sample of the columns, and `x @ matrix` in them. Whole matrices would take minutes."""
        width = matrix.out_features
        columns = torch.randint(width, (_COMPARED_COLUMNS,), generator=self._generator)
        columns[0], columns[-1] = 0, width - 1
        return columns, x.float() @ matrix.select_columns(columns).dequantize()

    def _random_cache(self, spec: AttentionSpec, num_blocks: int, block_size: int) -> KvCache:
        cache = KvCache.zeros(self._target, spec, num_blocks, block_size)
        for half in cache:
            numbers = self._random(*half.shape)
            numbers[_NAN_BLOCK] = math.nan
            half.copy_(numbers.to(half.dtype))
        return cache

    def _random_cos_sin(self, spec: AttentionSpec) -> Tensor:
        radians = self._random(_ROWS, spec.rotary_dim // 2)
        return torch.cat([radians.cos(), radians.sin()], dim=1)

    def _random(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(dtype)

    def _put(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._target.device)


def require_close(
    actual: Tensor, expected: Tensor, dtype: torch.dtype, oracle: str = "the reference backend"
) -> None:
    fault = f"it disagrees with {oracle}"
    if actual.shape != expected.shape:
        raise MismatchError(fault, actual.shape, expected.shape)
    actual, expected = actual.float().flatten(1), expected.to(actual.device).float().flatten(1)
    # Where damaged weights give NaN in both, the kernel is not at fault.
    errors = (actual - expected).abs().masked_fill_(actual.isnan() & expected.isnan(), 0)
    allowed = _TOLERANCES[dtype] * expected.nan_to_num().abs().amax(dim=1, keepdim=True)
    if not (errors <= allowed).all():
        raise MismatchError(fault, f"by up to {errors.max():.3g}")
