"""Comparisons of kernels with the reference backend, on a model's own shapes.

They run on the user's GPU before it serves, with the types, strides and alignment of real passes.
So they also compile what those passes will launch.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from text_generation_server.backends import reference
from text_generation_server.backends.cuda.kernel import AttentionKernel, Product, Target
from text_generation_server.backends.cuda.routed.base import RoutedProduct, RoutedWeights, Routes
from text_generation_server.backends.cuda.rowwise import RowKernels
from text_generation_server.backends.cuda.staging import Layout, table_entries
from text_generation_server.backends.specs import (
    Activation,
    AttentionSpec,
    Batch,
    LinearWeights,
    Span,
)
from text_generation_server.weights import Weight

# Shares of a row's largest value. Rounding stays well below them, and a wrong index far above.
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


class MismatchError(Exception):
    """Its arguments are the fault, which many cases may share, and this case's figures."""


class Placement(NamedTuple):
    """Where a product goes: from column `start` of an output that is `width` wide."""

    start: int
    width: int
    dtype: torch.dtype


class Norm(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    epsilon: float
    is_layer_norm: bool


class SelfCheck:
    """Each method raises if the kernel does, or if it disagrees.

    `brief` keeps to the smallest cases, for the interpreter, which is slow and compiles nothing.
    """

    def __init__(self, target: Target, brief: bool) -> None:
        self._target, self._brief = target, brief
        self._reference = reference.ReferenceBackend()
        self._generator = torch.Generator().manual_seed(0)

    def product(
        self,
        product: Product,
        token_counts: list[int],
        matrix: Weight,
        bias: Tensor | None,
        placement: Placement,
    ) -> None:
        width, columns = matrix.out_features, self._some_columns(matrix)
        sample = LinearWeights(
            [matrix.select_columns(columns)], None if bias is None else bias[columns]
        )
        token_counts = token_counts[:1] if self._brief else token_counts
        x = self._random(max(token_counts), matrix.in_features, dtype=self._target.dtype)
        expected = self._reference.linear(sample)(x.float())
        for tokens in token_counts:
            inputs = self._put(x[:tokens])
            wide = inputs.new_full((tokens, placement.width), math.nan, dtype=placement.dtype)
            output = wide[:, placement.start : placement.start + width]
            product(inputs, output)
            if not output.isfinite().all() or wide.isfinite().sum() != output.numel():
                raise MismatchError("it did not write exactly its own columns", tokens)
            require_close(output[:, self._put(columns)], expected[:tokens], self._target.dtype)

    def routed(
        self,
        product: RoutedProduct,
        slot_counts: Sequence[int],
        weights: RoutedWeights,
        members: Sequence[int],
    ) -> None:
        """The slots choose `members` in turn."""
        x = self._random(len(members), weights.inputs, dtype=self._target.dtype)
        covered = torch.zeros(len(members), weights.width, dtype=torch.bool)
        samples = []
        for row, member in enumerate(members):
            for piece in weights.members[member]:
                covered[row, piece.columns] = True
                columns = self._some_columns(piece.matrix)
                sample = self._reference.linear(
                    LinearWeights([piece.matrix.select_columns(columns)])
                )
                expected = sample(x[row, None, piece.inputs].float()) + weights.adds
                samples.append((row, piece.first_column + columns, expected))

        for slots in slot_counts[:1] if self._brief else slot_counts:
            rows = torch.arange(max(slots, len(members))) % len(members)
            routes = Routes.of(self._put(torch.tensor(members)[rows]), len(weights.members))
            inputs, blank = self._put(x[rows]), 1.0 if weights.adds else math.nan
            output = inputs.new_full((len(rows), weights.width), blank, dtype=weights.dtype)
            product(inputs, routes, output)
            output, own = output.cpu(), covered[rows]
            if not output[own].isfinite().all() or output[~own].nan_to_num(1.0).ne(1).any():
                raise MismatchError("it did not write exactly its own columns", slots)
            for row, columns, expected in samples:
                actual = output[rows == row][:, columns]
                require_close(actual, expected.expand_as(actual), self._target.dtype)

    def norm(self, kernels: RowKernels, norm: Norm) -> None:
        dtype, width = self._target.dtype, len(norm.weight)
        on_device = self._put(norm.weight), None if norm.bias is None else self._put(norm.bias)
        x = self._random(_ROWS, width) + 1
        for addend in (None, self._random(_ROWS, width), self._random(_ROWS, width, dtype=dtype)):
            added = None if addend is None else self._put(addend)
            total, normed = kernels.norm(
                self._put(x), added, *on_device, norm.epsilon, norm.is_layer_norm, dtype
            )
            expected = x if addend is None else x + addend
            require_close(total, expected, torch.float32)
            require_close(normed, self._reference.norm(*norm)(expected), dtype)

    def qk_norm(
        self, kernels: RowKernels, spec: AttentionSpec, weights: Tensor, epsilon: float
    ) -> None:
        qkv = self._random(_ROWS, (spec.query_heads + 2 * spec.kv_heads) * spec.head_size)
        actual = kernels.qk_norm(spec, self._put(3 * qkv), self._put(weights), epsilon)
        expected = self._reference.qk_norm(spec, weights[0], weights[1], epsilon)(3 * qkv)
        require_close(actual, expected, torch.float32)

    def activation(self, kernels: RowKernels, activation: Activation, width: int) -> None:
        kind, gated, factors = activation
        x = self._random(_ROWS, width, dtype=self._target.dtype)
        actual = kernels.activation(
            self._put(x), kind, gated, None if factors is None else self._put(factors)
        )
        require_close(actual, self._reference.activation(activation)(x.float()), x.dtype)

    def rotation(
        self, kernels: RowKernels, spec: AttentionSpec, rotary_width: int, block_size: int
    ) -> None:
        counts = [spec.query_heads, spec.kv_heads, spec.kv_heads]
        heads = self._random(_ROWS, sum(counts), spec.head_size)
        radians = self._random(_ROWS, rotary_width // 2)
        angles = torch.cat([radians.cos(), radians.sin()], dim=1)
        slots = torch.tensor([block_size + 1, -1, 0], dtype=torch.int32)
        cache = empty_cache(self._target, spec, 2, block_size)
        actual = kernels.rotate_and_cache(
            spec, self._put(heads.flatten(1)), self._put(angles), *cache, self._put(slots)
        )

        queries, keys, values = heads.split_with_sizes(counts, dim=1)
        require_close(actual, reference.rotate(queries, angles), self._target.dtype)
        for stored, new in zip(cache, (reference.rotate(keys, angles), values), strict=True):
            expected = torch.zeros(2 * block_size, spec.kv_heads, spec.head_size)
            expected[slots[slots >= 0]] = new[slots >= 0]
            require_close(stored.flatten(0, 1), expected, self._target.cache_dtype)

    def attention(self, kernel: AttentionKernel, spec: AttentionSpec, block_size: int) -> None:
        # Past a block and, unless brief, past the window and long enough to be split.
        beyond = 24 if self._brief else min(spec.window or 1024, _LONGEST_WINDOW) + 200
        context = block_size + beyond
        count = 2 * math.ceil(context / block_size)
        shape = (count, block_size, spec.kv_heads, spec.head_size)
        keys, values = (self._random(*shape, dtype=self._target.cache_dtype) for _ in range(2))
        blocks = list(range(count - 1, 0, -2))  # Out of order, with strangers in between.
        in_order = [cache.float()[blocks].flatten(0, 1) for cache in (keys, values)]
        keys, values = self._put(keys), self._put(values)

        for length in sorted({*kernel.warm_up_query_lengths(), 1 if self._brief else 150}):
            length = min(length, context)
            spans = [Span(context - length, context, blocks), Span(6, 7, blocks)]
            batch = Batch([0] * (length + 1), spans, [])
            # Scores spread by 3, so that a few keys decide each output.
            queries = self._random(length + 2, spec.query_heads, spec.head_size)
            queries = (queries * 3 / (spec.scale * spec.head_size**0.5)).to(self._target.dtype)
            parts = queries[:-1].float().tensor_split([length])
            expected = [
                reference.attend(spec, part, in_order[0][: span.stop], in_order[1][: span.stop])
                for part, span in zip(parts, spans, strict=True)
            ]
            # A graph knows only a loose bound on the context.
            for bound in (context,) if self._brief or length > 1 else (context, 2**17):
                entries = table_entries(bound, block_size)
                layout = Layout(length + 2, 3, 1, entries, block_size)  # With a row of padding.
                on_device = layout.view(
                    self._put(layout.pack(batch)), length, bound, True
                ).on_device
                actual = kernel.attend(spec, self._put(queries), keys, values, on_device)
                require_close(actual[:-1], torch.cat(expected), self._target.dtype)

    def _some_columns(self, matrix: Weight) -> Tensor:
        """The reference would take minutes over whole matrices, so it gets a sample."""
        width = matrix.out_features
        columns = torch.randint(width, (_COMPARED_COLUMNS,), generator=self._generator)
        columns[0], columns[-1] = 0, width - 1
        return columns

    def _random(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(dtype)

    def _put(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._target.device)


def empty_cache(
    target: Target, spec: AttentionSpec, num_blocks: int, block_size: int
) -> tuple[Tensor, Tensor]:
    """Keys and values. They start as zeros, because padding rows read block 0."""
    shape = (num_blocks, block_size, spec.kv_heads, spec.head_size)
    keys = torch.zeros(shape, dtype=target.cache_dtype, device=target.device)
    return keys, torch.zeros_like(keys)


def require_close(
    actual: Tensor, expected: Tensor, dtype: torch.dtype, oracle: str = "the reference backend"
) -> None:
    fault = f"it disagrees with {oracle}"
    if actual.shape != expected.shape:
        raise MismatchError(fault, actual.shape, expected.shape)
    actual, expected = (tensor.cpu().float().flatten(1) for tensor in (actual, expected))
    # Where damaged weights give NaN in both, the kernel is not at fault.
    errors = (actual - expected).abs().masked_fill_(actual.isnan() & expected.isnan(), 0)
    allowed = _TOLERANCES[dtype] * expected.nan_to_num().abs().amax(dim=1, keepdim=True)
    if not (errors <= allowed).all():
        raise MismatchError(fault, f"by up to {errors.max():.3g}")
