"""EXL3, as exllamav3 writes it. With K bits a weight, and I inputs and O outputs padded to 128:

trellis     int16 [I / 16, O / 16, 16 K]  tiles, as in `trellis_codes.py`; nothing else records K
suh, svh    fp16  [I], [O]                a signed scale for each input and output
su, sv      int16 [I / 16], [O / 16]      in their place, signs alone: a set bit is -1
mcg, mul1   int32 []                      the multiplier of that codebook; with neither it is 3inst
"""

import torch
from torch import Tensor

from text_generation_server.checkpoint.config import Config
from text_generation_server.checkpoint.formats.exl3_layouts import refuse_other_layouts
from text_generation_server.checkpoint.matrix_header import MatrixHeader
from text_generation_server.checkpoint.slicing import WeightSlice
from text_generation_server.checkpoint.tensors import INT32, TensorFiles
from text_generation_server.utils.errors import UserError
from text_generation_server.weights import TrellisWeight
from text_generation_server.weights.bits import unpack_columns
from text_generation_server.weights.hadamard import HADAMARD_SIZE
from text_generation_server.weights.trellis_codes import MULTIPLIERS, TILE, Codebook, rates

_MARKERS: tuple[Codebook, ...] = ("mcg", "mul1")
_INT16 = ("I16",)
_SIGNS_IN_A_WORD = 16


class Exl3Reader:
    """A matrix's rows are its inputs, in order. Its `permutation` only lays them over blocks."""

    row_alignment = TrellisWeight.row_alignment

    def __init__(self, tensors: TensorFiles, settings: Config) -> None:
        self._tensors = tensors  # EXL3's settings hold only averages and defaults.
        for name in tensors:
            refuse_other_layouts([name], tensors.header(name).path)

    def input_order(self, module: str, in_features: int) -> None:
        return None

    def matrix(
        self, module: str, in_features: int, out_features: int, region: WeightSlice
    ) -> TrellisWeight:
        codebook, input_name, output_name = self._check(module, in_features, out_features)
        inputs, outputs = region.rows or range(in_features), torch.arange(out_features)
        outputs = outputs[region.columns]
        rows = _whole_blocks(inputs.start, inputs.stop)
        columns = _whole_blocks(int(outputs.min()), int(outputs.max()) + 1)
        tiles = [slice(span.start // TILE, span.stop // TILE) for span in (rows, columns)]
        blocks = TrellisWeight(
            self._tensors.load(f"{module}.trellis", tiles),
            codebook,
            self._scales(input_name)[rows],
            self._scales(output_name)[columns],
            permutation=None,
            in_features=rows.stop - rows.start,
            columns=None,
        )
        own = blocks.select_inputs(inputs.start - rows.start, inputs.stop - rows.start)
        return own.select_columns(outputs - columns.start)

    def header(self, module: str, in_features: int, out_features: int) -> MatrixHeader:
        codebook, *scales = self._check(module, in_features, out_features)
        name = f"{module}.trellis"
        rows, columns = _padded(in_features), _padded(out_features)
        with torch.device("meta"):
            weight = TrellisWeight(
                torch.empty(self._tensors.header(name).shape, dtype=torch.int16),
                codebook,
                torch.empty(rows, dtype=torch.float16),
                torch.empty(columns, dtype=torch.float16),
                torch.empty(rows, dtype=torch.int64),
                in_features,
                torch.empty(out_features, dtype=torch.int64),
            )
        size = self._tensors.measure([name, *scales, f"{module}.{codebook}"])
        return MatrixHeader(
            weight, size, [int(weight.bits) if weight.bits % 1 == 0 else weight.bits]
        )

    def _check(self, module: str, in_features: int, out_features: int) -> tuple[Codebook, str, str]:
        """Checks the module's tensors, and returns its codebook and the names of its scales.

        Any bits are a valid tile, so no value in the trellis can lead a kernel astray.
        """
        name, rows, columns = f"{module}.trellis", _padded(in_features), _padded(out_features)
        self._tensors.check(name, (rows // TILE, columns // TILE, None), _INT16)
        codebook, bits = self._codebook(module), self._tensors.header(name).shape[2] / TILE
        if bits not in rates(codebook):
            known = ", ".join(map(str, rates(codebook)))
            problem = f"has {bits:g} bits a weight, but the {codebook} codebook has only {known}"
            raise self._tensors.invalid(name, problem)
        inputs = self._check_scales(f"{module}.suh", f"{module}.su", rows)
        return codebook, inputs, self._check_scales(f"{module}.svh", f"{module}.sv", columns)

    def _codebook(self, module: str) -> Codebook:
        found = [marker for marker in _MARKERS if f"{module}.{marker}" in self._tensors]
        if not found:
            return "3inst"
        codebook, name = found[0], f"{module}.{found[0]}"
        if len(found) > 1:
            raise self._tensors.invalid(
                name, f"names one codebook, and {module}.{found[1]} another"
            )
        self._tensors.check(name, [1] * len(self._tensors.header(name).shape), INT32)
        if (multiplier := self._tensors.read_integer(name) % 2**32) != MULTIPLIERS[codebook]:
            raise UserError(
                f"Tensor {name} in {self._tensors.header(name).path} gives its codebook the "
                f"multiplier {multiplier:#x}, but only {MULTIPLIERS[codebook]:#x} is supported; "
                "use a copy of the model that exllamav3 0.0.9 or later converted"
            )
        return codebook

    def _check_scales(self, scales: str, signs: str, count: int) -> str:
        """Returns the name of the form that is stored."""
        if signs in self._tensors and scales not in self._tensors:
            self._tensors.check(signs, (count // _SIGNS_IN_A_WORD,), _INT16)
            return signs
        self._tensors.check(scales, (count,), ("F16",))
        return scales

    def _scales(self, name: str) -> Tensor:
        stored = self._tensors.load_finite(name)
        if stored.is_floating_point():
            return stored
        return 1 - 2 * unpack_columns(stored[None], 1)[0].half()


def _padded(size: int) -> int:
    return size + -size % HADAMARD_SIZE


def _whole_blocks(start: int, stop: int) -> slice:
    return slice(start - start % HADAMARD_SIZE, _padded(stop))
