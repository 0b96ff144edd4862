"""The GEMM of trellis weights in Triton: fused for few tokens, and through cuBLAS for many.

The launch settings follow from the sizes of registers and shared memory. They have not been timed.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from text_generation_server.backends.cuda.gemm import trellis_jit
from text_generation_server.backends.cuda.gemm.base import Gemm, GemmKernel, side_by_side
from text_generation_server.backends.cuda.gemm.cublas import DENSE_BYTES, dense_gemm
from text_generation_server.backends.cuda.gemm.layout import columns_of, tile_chunks
from text_generation_server.backends.cuda.gemm.tiles import MAX_REGISTERS, tiling_for
from text_generation_server.backends.cuda.gemm.trellis_stack import (
    THREADS,
    Member,
    TrellisStack,
    stack_trellises,
)
from text_generation_server.backends.cuda.gemm.triton_kernel import output_arguments
from text_generation_server.backends.cuda.kernel import Target
from text_generation_server.backends.cuda.operand import Operand
from text_generation_server.weights import TrellisWeight
from text_generation_server.weights.hadamard import HADAMARD_SIZE

_INPUT_OPTIONS = {"RUN": 32, "num_warps": 8}
_OUTPUT_RUN = 4
_DECODE_OPTIONS = {"num_warps": THREADS // 32, "maxnreg": MAX_REGISTERS}
_OCCUPANCY = 3
"""This many programs of 168 registers fit in a multiprocessor. At 128, some rates spill."""
_MIN_STEPS = 2
"""A shorter split would spend more on its sums than on its weights."""


class TokenTile(NamedTuple):
    """One program's tokens, in GEMMs of up to `max_tokens` tokens."""

    max_tokens: int
    tokens: int
    stages: int = 1
    max_registers: int = MAX_REGISTERS

    def launch_options(self) -> dict[str, object]:
        own = {"TOKENS": self.tokens, "STAGES": self.stages, "maxnreg": self.max_registers}
        return {**_DECODE_OPTIONS, **own}


_TENSOR_CORE_TILES = (
    TokenTile(8, tokens=8, stages=3, max_registers=168),
    TokenTile(128, tokens=32, stages=2, max_registers=168),
)
_MULTIPLY_ADD_TILES = (TokenTile(1, tokens=1), TokenTile(32, tokens=4))


class TritonTrellisGemm(GemmKernel[TrellisWeight]):
    name = "triton"

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.warm_up_token_counts = [1, *(tile.max_tokens + 1 for tile in token_tiles(target))]

    def bind(self, matrix: TrellisWeight, bias: Tensor | None) -> Gemm:
        return self.bind_together([matrix], bias)

    def bind_together(self, matrices: Sequence[TrellisWeight], bias: Tensor | None) -> Gemm:
        members = list(map(Member, matrices, (it.start for it in side_by_side(matrices))))
        stack = stack_trellises(members, 1, self.target.device)
        widths = [matrix.stored_columns // HADAMARD_SIZE for matrix in matrices]
        return partial(self._gemm, stack, widths, self.target.floats(bias))

    def _gemm(
        self,
        stack: TrellisStack,
        widths: Sequence[int],
        bias: Tensor | None,
        x: Tensor,
        output: Tensor,
    ) -> None:
        target, tokens = self.target, len(x)
        if not tokens:
            return
        x = x if x.stride(1) == 1 else x.contiguous()
        tile = next((it for it in token_tiles(target) if tokens <= it.max_tokens), None)
        if tile is None:
            dtype = torch.float32 if target.dtype == torch.float32 else torch.float16
            operand = transformed_inputs(stack, x, dtype)
            sums = _through_cublas(stack, widths, operand.values)
        else:
            operand = transformed_inputs(stack, x, tiling_for(target).operand_dtype)
            count = -(-tokens // tile.tokens)
            sums = empty_sums(target, stack, tokens, count)
            trellis_jit.trellis_gemm[count, stack.widest_part, stack.parts * len(sums)](
                *product_arguments(stack, operand, sums), **stack.constants, **tile.launch_options()
            )
        write_outputs(target, stack, sums, operand.scales, output, bias)


def token_tiles(target: Target) -> tuple[TokenTile, TokenTile]:
    """Beyond the second, expanding once for cuBLAS costs less than decoding for each token tile."""
    return _TENSOR_CORE_TILES if tiling_for(target).is_scaled else _MULTIPLY_ADD_TILES


def transformed_inputs(
    stack: TrellisStack, x: Tensor, dtype: torch.dtype, expert_ids: Tensor | None = None
) -> Operand:
    """[parts, pairs, stored rows]. In float16, each row is scaled into that type's range."""
    pairs = len(x if expert_ids is None else expert_ids)
    values = x.new_empty((stack.parts, pairs, stack.steps * HADAMARD_SIZE), dtype=dtype)
    scales = x.new_empty(values.shape[:2], dtype=torch.float32) if dtype == torch.float16 else None
    trellis_jit.transform_inputs[pairs, stack.parts](
        *(x, x.stride(0), pairs // len(x), expert_ids, stack.table.shape[1]),
        *(stack.sources, stack.input_scales, stack.steps, values, scales),
        **_INPUT_OPTIONS,
    )
    return Operand(values, scales)


def empty_sums(target: Target, stack: TrellisStack, pairs: int, tiles: int) -> Tensor:
    """[splits, pairs, columns]. The steps are split until `tiles` token tiles fill the GPU."""
    wanted = _OCCUPANCY * target.multiprocessors // (tiles * stack.widest_expert)
    splits = max(min(wanted, stack.steps // _MIN_STEPS), 1)
    shape = (splits, pairs, stack.widest_expert * HADAMARD_SIZE)
    return torch.empty(shape, dtype=torch.float32, device=target.device)


def product_arguments(stack: TrellisStack, operand: Operand, sums: Tensor) -> tuple[object, ...]:
    splits, pairs, _ = sums.shape
    weights = stack.table, stack.words, stack.steps
    return operand.values, sums, pairs, splits, stack.widest_expert, *weights


def write_outputs(
    target: Target,
    stack: TrellisStack,
    sums: Tensor,
    scales: Tensor | None,
    output: Tensor,
    bias: Tensor | None = None,
    expert_ids: Tensor | None = None,
) -> None:
    """`scales` are the operand's."""
    trellis_jit.transform_outputs[len(output), -(-stack.widest_part // _OUTPUT_RUN), stack.parts](
        *(sums, len(sums), stack.widest_expert, scales, expert_ids, stack.table.shape[1]),
        *(stack.table, stack.destinations, stack.output_scales, bias),
        *output_arguments(output, target),
        RUN=_OUTPUT_RUN,
    )


def _through_cublas(stack: TrellisStack, widths: Sequence[int], operand: Tensor) -> Tensor:
    """The sums, as one split. `widths` has the blocks of each part."""
    _, tokens, rows = operand.shape
    sums = operand.new_empty((tokens, sum(widths) * HADAMARD_SIZE), dtype=torch.float32)
    own_sums = torch.split(sums, [width * HADAMARD_SIZE for width in widths], dim=1)
    own_words = torch.split(stack.words, list(widths))
    for x, words, output in zip(operand, own_words, own_sums, strict=True):
        for chunk in tile_chunks(len(words), rows, DENSE_BYTES // x.dtype.itemsize):
            blocks = words[chunk]
            dense = x.new_empty((len(blocks) * HADAMARD_SIZE, rows))
            trellis_jit.expand_trellis[stack.steps, len(blocks)](
                dense, blocks, **stack.constants, **_DECODE_OPTIONS
            )
            dense_gemm(x, dense, output[:, columns_of(chunk)])
    return sums[None]
