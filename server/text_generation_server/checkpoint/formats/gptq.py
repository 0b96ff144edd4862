"""GPTQ, as AutoGPTQ and GPTQModel write it. With K inputs, N outputs, G groups and b bits:

qweight  int32 [K b / 32, N]  values packed along K, in the inputs' own order
qzeros   int32 [G, N b / 32]  zero points packed along N; less one, unless the format is gptq_v2
scales   fp16  [G, N]
g_idx    int32 [K]            the group of each input, scattered by act-order; early files omit it
"""

from torch import Tensor

from text_generation_server.checkpoint.config import Config
from text_generation_server.checkpoint.formats.grouped_reader import (
    GroupedReader,
    StoredRegion,
    TensorSpecs,
)
from text_generation_server.checkpoint.formats.schemes import Scheme, gptq_schemes
from text_generation_server.checkpoint.tensors import FLOATS, INT32, TensorFiles
from text_generation_server.utils.errors import UserError
from text_generation_server.weights.bits import unpack_columns, word_count

_ONE_IN_EVERY_FIELD = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}


class GptqReader(GroupedReader):
    g_idx_suffix = "g_idx"

    def __init__(self, tensors: TensorFiles, settings: Config) -> None:
        super().__init__(tensors, gptq_schemes(settings))
        layout = settings.text("checkpoint_format", settings.text("format", "gptq"))
        self._stores_true_zeros = layout.lower() == "gptq_v2"
        meta = settings.section("meta")
        self._by_gptqmodel = bool(meta and "gptqmodel" in str(meta.values.get("quantizer")).lower())

    def tensor_specs(self, scheme: Scheme, inputs: int, outputs: int | None) -> TensorSpecs:
        count = scheme.grouping.count(inputs)
        return {
            "qweight": ((word_count(inputs, scheme.bits), outputs), INT32),
            "qzeros": ((count, outputs and word_count(outputs, scheme.bits)), INT32),
            "scales": ((count, outputs), FLOATS),
        }

    def read_region(self, region: StoredRegion) -> tuple[Tensor, Tensor, Tensor]:
        columns = region.part.columns
        words = self._tensors.load(f"{region.module}.qweight", (region.input_words, columns))
        scales = self._tensors.load_finite(f"{region.module}.scales", (region.groups, columns))
        return words, scales, self._zeros(region)

    def _zeros(self, region: StoredRegion) -> Tensor:
        name, bits = f"{region.module}.qzeros", region.scheme.bits
        packed, kept = region.output_words
        words = self._tensors.load(name, (region.groups, packed))
        if self._stores_true_zeros:
            return unpack_columns(words, bits)[:, kept]
        if self._by_gptqmodel and bits in _ONE_IN_EVERY_FIELD:
            # GPTQModel subtracts from whole words, so a zero point of 0 borrows from its neighbour.
            return unpack_columns(words + _ONE_IN_EVERY_FIELD[bits], bits)[:, kept]
        zeros = (unpack_columns(words, bits)[:, kept] + 1) & ((1 << bits) - 1)
        # Some GPTQModel versions used a wrong offset at 3 bits. Only symmetric zeros rule that out.
        if self._by_gptqmodel and (zeros != 1 << (bits - 1)).any():
            raise UserError(
                f"Tensor {name} in {self._tensors.header(name).path} holds 3-bit v1 zero points by "
                "GPTQModel, which some of its versions wrote wrongly; use a copy saved as gptq_v2"
            )
        return zeros
