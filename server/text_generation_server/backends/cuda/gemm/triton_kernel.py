"""The GEMM of packed weights in Triton: fused for few tokens, and through cuBLAS for many."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from text_generation_server.backends.cuda.compilation import (
    INTERPRETED,
    compile_in_parallel,
    occupancy,
)
from text_generation_server.backends.cuda.gemm import gemm_jit
from text_generation_server.backends.cuda.gemm.base import (
    Gemm,
    GemmKernel,
    OperandGemm,
    side_by_side,
)
from text_generation_server.backends.cuda.gemm.cublas import DENSE_BYTES, dense_gemm
from text_generation_server.backends.cuda.gemm.format import Format
from text_generation_server.backends.cuda.gemm.layout import (
    STEP_ROWS,
    TILE_COLUMNS,
    columns_of,
    input_order,
    padded_rows,
    tile_chunks,
)
from text_generation_server.backends.cuda.gemm.stack import stack
from text_generation_server.backends.cuda.gemm.tiles import (
    MAX_OCCUPANCY,
    MAX_REGISTERS,
    Tile,
    grid,
    tiling_for,
)
from text_generation_server.backends.cuda.kernel import Target
from text_generation_server.backends.cuda.operand import Operand, OperandFormat
from text_generation_server.weights import PackedWeight

OPERAND_OPTIONS = {"TILE": 4096, "num_warps": 8}
"""How a kernel that calls `gather_row` is launched."""
# Left to itself, the assembler would rather spill a float32 step than take more registers.
DEQUANTIZE_OPTIONS = {"maxnreg": MAX_REGISTERS}


class _Scratch(NamedTuple):
    """This is allocated once, since graphs keep its addresses. GEMMs on one stream share it."""

    dense: Tensor
    partials: Tensor
    arrivals: Tensor


class TritonGemm(GemmKernel[PackedWeight]):
    name = "triton"

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._tiles = tiling_for(target).tiles
        self._dense_values = DENSE_BYTES // target.dtype.itemsize
        # One count takes several of the widest tile, so that the self-check sees that grid too.
        several = 2 * self._tiles[-1].tokens + 1
        self.warm_up_token_counts = [1, several, *(tile.max_tokens + 1 for tile in self._tiles)]

    def refusal(self, matrix: PackedWeight) -> str | None:
        if padded_rows(matrix) * TILE_COLUMNS > self._dense_values:
            return f"{matrix.stored_rows} rows do not fit the buffer for dequantized weights"
        return None

    def bind(self, matrix: PackedWeight, bias: Tensor | None) -> Gemm:
        return self.bind_together([matrix], bias)

    def bind_together(self, matrices: Sequence[PackedWeight], bias: Tensor | None) -> Gemm:
        return _PackedGemm(self.target, self._scratch, matrices, bias)

    @cached_property
    def _scratch(self) -> _Scratch:
        device, programs = self.target.device, MAX_OCCUPANCY * self.target.multiprocessors
        partials = 2 * programs * self._tiles[-1].tokens * TILE_COLUMNS
        return _Scratch(
            torch.empty(self._dense_values, dtype=self.target.dtype, device=device),
            torch.empty(partials, dtype=torch.float32, device=device),
            torch.zeros(programs, dtype=torch.int32, device=device),
        )


class _PackedGemm(OperandGemm):
    """Matrices side by side that read one operand, in one launch however their widths differ."""

    def __init__(
        self,
        target: Target,
        scratch: _Scratch,
        matrices: Sequence[PackedWeight],
        bias: Tensor | None,
    ) -> None:
        self._target, self._scratch, self._tiling = target, scratch, tiling_for(target)
        self._columns = side_by_side(matrices)
        weights, tables = stack(matrices, [it.start for it in self._columns], target)
        self._weights, self._table = weights.arguments(), torch.cat(tables).to(target.device)
        self._tile_counts = list(map(len, tables))
        self._options = {tile: _launch_options(tile, weights.format) for tile in self._tiling.tiles}
        self._order = input_order(matrices[0]).to(target.device)
        self._steps = len(self._order) // STEP_ROWS
        self._has_bias = bias is not None
        # The kernel always adds a bias, which saves a variant of it.
        self._bias = target.floats(torch.zeros(self._columns[-1].stop) if bias is None else bias)
        self._resident = self._compile()

    def operand_format(self, tokens: int) -> OperandFormat:
        if self._tiling.tile_for(tokens) is None:
            return OperandFormat(self._order, self._target.dtype, is_scaled=False)
        return OperandFormat(self._order, self._tiling.operand_dtype, self._tiling.is_scaled)

    def __call__(self, x: Tensor, output: Tensor) -> None:
        if not len(x):
            return
        x = x if x.stride(1) == 1 else x.contiguous()
        operand = self.operand_format(len(x)).empty(len(x))
        gemm_jit.write_operand[(len(x),)](
            x, x.stride(0), x.shape[1], self._order, len(self._order), *operand, **OPERAND_OPTIONS
        )
        self.multiply(operand, output)

    def multiply(self, operand: Operand, output: Tensor) -> None:
        tokens = len(output)
        if (tile := self._tiling.tile_for(tokens)) is None:
            self._through_cublas(operand.values, output)
            return
        programs = grid(tile, tokens, len(self._table) * self._steps, self._resident[tile])
        gemm_jit.gemm[programs](*self._gemm_arguments(operand, output), **self._options[tile])

    def _gemm_arguments(self, operand: Operand, output: Tensor) -> tuple[object, ...]:
        return (
            *(*operand, len(output), *output_arguments(output, self._target), self._bias),
            *(self._scratch.partials, self._scratch.arrivals),
            *(self._table, len(self._table), self._steps, *self._weights),
        )

    def _dequantize_arguments(self, first_tile: int) -> tuple[object, ...]:
        return self._scratch.dense, self._table, first_tile, *self._weights

    def _through_cublas(self, x: Tensor, output: Tensor) -> None:
        dense, rows, first_tile = self._scratch.dense, x.shape[1], 0
        for columns, tiles in zip(self._columns, self._tile_counts, strict=True):
            for chunk in tile_chunks(tiles, rows, len(dense)):
                arguments = self._dequantize_arguments(first_tile + chunk.start)
                gemm_jit.dequantize[self._steps, chunk.stop - chunk.start](
                    *arguments, **DEQUANTIZE_OPTIONS
                )
                part = output[:, columns][:, columns_of(chunk)]
                dense_gemm(x, dense[: part.shape[1] * rows].view(-1, rows), part)
            first_tile += tiles
        if self._has_bias:
            output += self._bias

    def _compile(self) -> dict[Tile, int]:
        """Returns how many programs of each tile's binary the GPU holds at once."""
        target, tiles = self._target, self._tiling.tiles
        if INTERPRETED:
            return dict.fromkeys(tiles, target.multiprocessors)
        arguments = self._gemm_arguments(self.operand_format(1).empty(1), self._bias[None])
        warm_ups = [
            partial(gemm_jit.gemm.warmup, *arguments, grid=(1,), **self._options[tile])
            for tile in tiles
        ]
        warm_ups += [
            partial(
                gemm_jit.dequantize.warmup,
                *self._dequantize_arguments(0),
                grid=(1,),
                **DEQUANTIZE_OPTIONS,
            )
        ]
        *binaries, _ = compile_in_parallel("Compiling the matrix kernels", warm_ups)
        return {
            tile: min(occupancy(binary, target), MAX_OCCUPANCY) * target.multiprocessors
            for tile, binary in zip(tiles, binaries, strict=True)
        }


def _launch_options(tile: Tile, form: Format) -> dict[str, object]:
    if form.has_factors and tile.max_registers is None:
        # Without a limit, the assembler spills a few of these to stay within 128 registers.
        tile = tile._replace(max_registers=MAX_REGISTERS)
    return tile.launch_options(form.table_words)


def output_arguments(output: Tensor, target: Target) -> tuple[Tensor, int, int]:
    """A kernel's `output`, `output_stride` and `is_wide`, for `store_output`."""
    return output.view(target.dtype), output.stride(0), int(output.dtype != target.dtype)
