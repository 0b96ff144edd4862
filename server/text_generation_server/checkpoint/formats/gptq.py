"""GPTQ, as AutoGPTQ and GPTQModel write it. With K inputs, N outputs, G groups and b bits:

qweight  int32 [K b / 32, N]  values packed along K, in the inputs' own order
qzeros   int32 [G, N b / 32]  zero points packed along N; less one, unless the format is gptq_v2
scales   fp16  [G, N]
g_idx    int32 [K]            the group of each input, scattered by act-order; early files omit it
"""

from torch import Tensor

from text_generation_server.bits import unpack_columns, word_count
from text_generation_server.checkpoint.config import Config
from text_generation_server.checkpoint.cut import Cut
from text_generation_server.checkpoint.formats.grouping import Grouping, input_order, read_grouped
from text_generation_server.checkpoint.tensors import FLOATS, INT32, TensorFiles
from text_generation_server.errors import UserError
from text_generation_server.matrix import PackedMatrix

GPTQ_WIDTHS = (2, 3, 4, 8)

_ONE_IN_EVERY_FIELD = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}


class GptqReader:
    def __init__(self, tensors: TensorFiles, settings: Config) -> None:
        self._tensors = tensors
        self._bits = settings.integer("bits")
        if self._bits not in GPTQ_WIDTHS:
            raise settings.invalid("bits", "2, 3, 4 or 8")
        self._grouping = Grouping.read(settings, "group_size")
        layout = settings.text("checkpoint_format", settings.text("format", "gptq"))
        self._stores_true_zeros = layout.lower() == "gptq_v2"
        meta = settings.section("meta")
        self._by_gptqmodel = bool(meta and "gptqmodel" in str(meta.values.get("quantizer")).lower())

    def matrix(self, module: str, in_features: int, out_features: int, cut: Cut) -> PackedMatrix:
        tensors, bits, count = self._tensors, self._bits, self._grouping.count(in_features)

        def read(inputs: slice, groups: slice) -> tuple[Tensor, Tensor, Tensor]:
            shape = (word_count(in_features, bits), out_features)
            rows = slice(word_count(inputs.start, bits), word_count(inputs.stop, bits))
            words = tensors.read(f"{module}.qweight", shape, INT32, (rows, cut.columns))
            shape, part = (count, out_features), (groups, cut.columns)
            scales = tensors.read_scales(f"{module}.scales", shape, FLOATS, part)
            return words, scales, self._zeros(f"{module}.qzeros", shape, groups, cut)

        return read_grouped(read, bits, self._group_of_input(module, in_features), cut.rows)

    def input_order(self, module: str, in_features: int) -> Tensor | None:
        return input_order(self._group_of_input(module, in_features))

    def _zeros(self, name: str, shape: tuple[int, int], groups: slice, cut: Cut) -> Tensor:
        bits, (count, out_features) = self._bits, shape
        columns, kept = cut.packed_columns(out_features, bits)
        stored_shape = (count, word_count(out_features, bits))
        words = self._tensors.read(name, stored_shape, INT32, (groups, columns))
        if self._stores_true_zeros:
            return unpack_columns(words, bits)[:, kept]
        if self._by_gptqmodel and bits in _ONE_IN_EVERY_FIELD:
            # It subtracts from whole words, so a zero point of 0 borrows from the next field.
            return unpack_columns(words + _ONE_IN_EVERY_FIELD[bits], bits)[:, kept]
        zeros = (unpack_columns(words, bits)[:, kept] + 1) & ((1 << bits) - 1)
        # Some of its versions used other offsets at 3 bits. Only symmetric zeros can show which.
        if self._by_gptqmodel and (zeros != 1 << (bits - 1)).any():
            raise UserError(
                f"Tensor {name} in {self._tensors.header(name).path} holds 3-bit v1 zero points by "
                "GPTQModel, which some of its versions wrote wrongly; use a copy saved as gptq_v2"
            )
        return zeros

    def _group_of_input(self, module: str, in_features: int) -> Tensor:
        name, count = f"{module}.g_idx", self._grouping.count(in_features)
        if name not in self._tensors:
            return self._grouping.in_order(in_features)
        groups = self._tensors.read(name, (in_features,), (*INT32, "I64")).long()
        if groups.min() < 0 or groups.max() >= count:
            raise self._tensors.invalid(name, f"names groups outside 0 to {count - 1}")
        return groups
