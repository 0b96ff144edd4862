"""GPTQ, as AutoGPTQ and GPTQModel write it. With K inputs, N outputs, G groups and b bits:

qweight  int32 [K b / 32, N]  values packed along K, in the inputs' own order
qzeros   int32 [G, N b / 32]  zero points packed along N; less one, unless the format is gptq_v2
scales   fp16  [G, N]
g_idx    int32 [K]            the group of each input, scattered by act-order; early files omit it
"""

from torch import Tensor

from text_generation_server.bits import unpack_columns, word_count
from text_generation_server.checkpoint.config import Config
from text_generation_server.checkpoint.formats.grouping import Grouping, grouped_matrix
from text_generation_server.checkpoint.tensors import INT32, TensorFiles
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

    def matrix(self, module: str, in_features: int, out_features: int) -> PackedMatrix:
        count = self._grouping.count(in_features)
        shape = (word_count(in_features, self._bits), out_features)
        words = self._tensors.read(f"{module}.qweight", shape, INT32)
        scales = self._tensors.read_scales(f"{module}.scales", (count, out_features))
        zeros = self._zeros(f"{module}.qzeros", count, out_features)
        group_of_input = self._group_of_input(f"{module}.g_idx", count, in_features)
        return grouped_matrix(words, self._bits, scales, zeros, group_of_input)

    def _zeros(self, name: str, count: int, out_features: int) -> Tensor:
        bits = self._bits
        words = self._tensors.read(name, (count, word_count(out_features, bits)), INT32)
        if self._stores_true_zeros:
            return unpack_columns(words, bits)[:, :out_features]
        if self._by_gptqmodel and bits in _ONE_IN_EVERY_FIELD:
            # It subtracts from whole words, so a zero point of 0 borrows from the next field.
            return unpack_columns(words + _ONE_IN_EVERY_FIELD[bits], bits)[:, :out_features]
        zeros = (unpack_columns(words, bits)[:, :out_features] + 1) & ((1 << bits) - 1)
        # Some of its versions used other offsets at 3 bits. Only symmetric zeros can show which.
        if self._by_gptqmodel and (zeros != 1 << (bits - 1)).any():
            raise UserError(
                f"Tensor {name} in {self._tensors.header(name).path} holds 3-bit v1 zero points by "
                "GPTQModel, which some of its versions wrote wrongly; use a copy saved as gptq_v2"
            )
        return zeros

    def _group_of_input(self, name: str, count: int, in_features: int) -> Tensor:
        if name not in self._tensors:
            return self._grouping.in_order(in_features)
        groups = self._tensors.read(name, (in_features,), (*INT32, "I64")).long()
        if groups.min() < 0 or groups.max() >= count:
            raise self._tensors.invalid(name, f"names groups outside 0 to {count - 1}")
        return groups
