"""EXL2, as exllamav2 writes it. With K inputs, G groups, and N outputs padded to 32:

q_weight     int32 [packed rows, N]  the groups' values in turn, each at its own width
q_groups     int16 [2 G]             per group: its width, then its first row in q_weight
q_scale      int32 [G, N / 8]        4-bit scale codes, packed along N
q_scale_max  fp16  [G]               the scale that code 15 stands for
q_invperm    int32 [K]               the stored row of each input
"""

import torch
from torch import Tensor

from text_generation_server.checkpoint.config import Config
from text_generation_server.checkpoint.matrix_header import MatrixHeader, packed_header
from text_generation_server.checkpoint.slicing import WeightSlice
from text_generation_server.checkpoint.tensors import INT32, TensorFiles
from text_generation_server.weights import (
    BLOCK_ROWS,
    WIDTHS,
    CodedScales,
    Group,
    PackedWeight,
    RowSlice,
)
from text_generation_server.weights.bits import unpack_columns

CODE_BITS = 4

_SUFFIXES = ("q_weight", "q_groups", "q_scale", "q_scale_max", "q_invperm")


def padded_columns(out_features: int) -> int:
    return -(-out_features // 32) * 32


def scale_units(scale_max: Tensor) -> Tensor:
    """The scale of code 0, rounded to fp16 as the quantizer did, though it is often subnormal."""
    return (scale_max.float() / 256).half()


class Exl2Reader:
    row_alignment = PackedWeight.row_alignment

    def __init__(self, tensors: TensorFiles, settings: Config) -> None:
        self._tensors = tensors  # EXL2's settings hold only average widths, so they go unused.

    def matrix(
        self, module: str, in_features: int, out_features: int, region: WeightSlice
    ) -> PackedWeight:
        tensors, rows = self._tensors, region.rows or range(in_features)
        all_groups, permutation = self._check(module, in_features, out_features)
        groups, touched, word_rows = RowSlice.of(all_groups, rows.start, rows.stop)
        columns = region.columns
        if isinstance(columns, slice):  # An open-ended slice would include the padding.
            columns = slice(*columns.indices(out_features))

        words = tensors.load(f"{module}.q_weight", (word_rows, columns))
        code_words, kept = region.packed_columns(out_features, CODE_BITS)
        codes = tensors.load(f"{module}.q_scale", (touched, code_words))
        scale_max = tensors.load_finite(f"{module}.q_scale_max")[touched]
        units = scale_units(scale_max)[:, None].expand(-1, words.shape[1])
        scales = CodedScales(unpack_columns(codes, CODE_BITS)[:, kept], units)
        return PackedWeight(
            words, groups, scales, None, None if region.rows else permutation, len(rows)
        )

    def header(self, module: str, in_features: int, out_features: int) -> MatrixHeader:
        groups, permutation = self._check(module, in_features, out_features)
        size = self._tensors.measure([f"{module}.{suffix}" for suffix in _SUFFIXES])
        return packed_header(size, groups, permutation, in_features, out_features)

    def _check(
        self, module: str, in_features: int, out_features: int
    ) -> tuple[tuple[Group, ...], Tensor | None]:
        """Checks the module's tensors, and returns its groups and permutation."""
        tensors, padded = self._tensors, padded_columns(out_features)
        tensors.check(f"{module}.q_weight", (None, padded), INT32)
        packed_rows = tensors.header(f"{module}.q_weight").shape[0]
        permutation = self.input_order(module, in_features)
        groups = self._groups(f"{module}.q_groups", packed_rows, in_features)
        tensors.check(f"{module}.q_scale", (len(groups), padded // 8), INT32)
        tensors.check(f"{module}.q_scale_max", (len(groups),), ("F16",))
        return groups, permutation

    def input_order(self, module: str, in_features: int) -> Tensor | None:
        name = f"{module}.q_invperm"
        stored_rows = self._tensors.read(name, (in_features,), INT32).long()
        in_order = torch.arange(in_features)
        sorted_rows, permutation = stored_rows.sort()
        if not torch.equal(sorted_rows, in_order):
            raise self._tensors.invalid(name, f"is not a permutation of {in_features} inputs")
        return None if torch.equal(permutation, in_order) else permutation

    def _groups(self, name: str, packed_rows: int, in_features: int) -> tuple[Group, ...]:
        table = [entry & 0xFFFF for entry in self._tensors.read(name, (None,), ("I16",)).tolist()]
        if not table or len(table) % 2 or table[1] != 0:
            raise self._tensors.invalid(name, "is not a list of widths and offsets from 0")
        groups = []
        ends = [*table[3::2], packed_rows]
        for index, (bits, start, end) in enumerate(zip(table[::2], table[1::2], ends, strict=True)):
            if bits not in WIDTHS or end <= start or (end - start) % bits:
                problem = f"gives group {index} {end - start} packed rows of {bits} bits"
                raise self._tensors.invalid(name, problem)
            groups.append(Group((end - start) // bits * BLOCK_ROWS, bits))
        if (rows := sum(group.rows for group in groups)) != in_features:
            raise self._tensors.invalid(name, f"covers {rows} rows, not {in_features}")
        return tuple(groups)
