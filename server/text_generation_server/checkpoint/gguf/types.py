"""GGUF's tensor types. A row of a tensor is a run of blocks, each with a fixed size."""

from typing import NamedTuple


class TensorType(NamedTuple):
    name: str
    block_values: int
    block_bytes: int

    @property
    def is_dense(self) -> bool:
        return self.block_values == 1

    @property
    def bits(self) -> int:
        """The width that its name gives, which leaves out the scales."""
        return int("".join(filter(str.isdigit, self.name.partition("_")[0])))

    def row_bytes(self, values: int) -> int:
        return values // self.block_values * self.block_bytes


SUPPORTED = {
    0: TensorType("F32", 1, 4),
    1: TensorType("F16", 1, 2),
    30: TensorType("BF16", 1, 2),
    2: TensorType("Q4_0", 32, 18),
    3: TensorType("Q4_1", 32, 20),
    6: TensorType("Q5_0", 32, 22),
    7: TensorType("Q5_1", 32, 24),
    8: TensorType("Q8_0", 32, 34),
    10: TensorType("Q2_K", 256, 84),
    11: TensorType("Q3_K", 256, 110),
    12: TensorType("Q4_K", 256, 144),
    13: TensorType("Q5_K", 256, 176),
    14: TensorType("Q6_K", 256, 210),
    19: TensorType("IQ1_S", 256, 50),
    29: TensorType("IQ1_M", 256, 56),
    16: TensorType("IQ2_XXS", 256, 66),
    17: TensorType("IQ2_XS", 256, 74),
    22: TensorType("IQ2_S", 256, 82),
    18: TensorType("IQ3_XXS", 256, 98),
    21: TensorType("IQ3_S", 256, 110),
    20: TensorType("IQ4_NL", 32, 18),
    23: TensorType("IQ4_XS", 256, 136),
    34: TensorType("TQ1_0", 256, 54),
    35: TensorType("TQ2_0", 256, 66),
    39: TensorType("MXFP4", 32, 17),
    40: TensorType("NVFP4", 64, 36),
}
"""By the number that the file stores."""

BY_NAME = {each.name: each for each in SUPPORTED.values()}

# Their names are known only so that a refusal can give them. llama.cpp has dropped some.
_UNSUPPORTED = {
    4: "Q4_2",
    5: "Q4_3",
    9: "Q8_1",
    15: "Q8_K",
    24: "I8",
    25: "I16",
    26: "I32",
    27: "I64",
    28: "F64",
    31: "Q4_0_4_4",
    32: "Q4_0_4_8",
    33: "Q4_0_8_8",
    36: "IQ4_NL_4_4",
    37: "IQ4_NL_4_8",
    38: "IQ4_NL_8_8",
    41: "Q1_0",
    42: "Q2_0",
    43: "F8_E4M3",
}


def unsupported_name(number: int) -> str:
    return _UNSUPPORTED.get(number, f"number {number}")
