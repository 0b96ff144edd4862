"""The models, and the ways of quantizing them: each way is a row of the table."""

from enum import StrEnum
from typing import NamedTuple


class Size(StrEnum):
    SMALL = "135m"
    MEDIUM = "360m"
    LARGE = "1.7b"

    @property
    def model_name(self) -> str:
        return f"SmolLM2-{self.upper()}-Instruct"


class Row(StrEnum):
    IQ4_NL = "iq4_nl"
    IQ4_XS = "iq4_xs"
    Q4_K_M = "q4_k_m"
    EXL2 = "exl2"
    GPTQ = "gptq"
    AWQ = "awq"
    COMPRESSED_TENSORS = "compressed-tensors"
    EXL2_FILE = "exl2-file"
    GPTQ_FILE = "gptq-file"
    AWQ_FILE = "awq-file"
    GPTQ_RTN = "gptq-rtn"
    EXL2_3 = "exl2-3.0"
    EXL2_4_25 = "exl2-4.25"
    EXL2_6 = "exl2-6.0"


class Recipe(NamedTuple):
    series: str
    """Rows of one series differ only in their bitrate."""
    options: str
    """The options of `text-generation-server quantize`, without those that name files."""
    default: Row | None = None
    """Set if the row is calibrated on the file. It is the same row without the file."""
    measured: Row | None = None
    """The row whose measurement this one reuses."""


BASELINE = Row.IQ4_NL
LLAMA_CPP_ROWS = (Row.IQ4_NL, Row.IQ4_XS, Row.Q4_K_M)
RECIPES = {
    Row.EXL2: Recipe("EXL2", "--format exl2 --bits 4.5"),
    Row.GPTQ: Recipe("GPTQ", "--format gptq"),
    Row.AWQ: Recipe("AWQ", "--format awq"),
    Row.COMPRESSED_TENSORS: Recipe("compressed-tensors", "--format compressed-tensors"),
    Row.EXL2_FILE: Recipe("EXL2, `--calibration`", "--format exl2 --bits 4.5", default=Row.EXL2),
    Row.GPTQ_FILE: Recipe("GPTQ, `--calibration`", "--format gptq", default=Row.GPTQ),
    Row.AWQ_FILE: Recipe("AWQ, `--calibration`", "--format awq", default=Row.AWQ),
    Row.GPTQ_RTN: Recipe("GPTQ, `--rtn`", "--format gptq --rtn"),
    Row.EXL2_3: Recipe("EXL2", "--format exl2 --bits 3.0", measured=Row.EXL2),
    Row.EXL2_4_25: Recipe("EXL2", "--format exl2 --bits 4.25", measured=Row.EXL2),
    Row.EXL2_6: Recipe("EXL2", "--format exl2 --bits 6.0", measured=Row.EXL2),
}


def series(row: Row) -> str:
    return RECIPES[row].series if row in RECIPES else f"llama.cpp's {row.upper()}"
