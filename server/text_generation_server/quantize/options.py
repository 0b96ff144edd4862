"""What the user asks of the quantizer. The command line imports this, so it needs no torch."""

from dataclasses import dataclass
from enum import StrEnum


class FormatName(StrEnum):
    EXL2 = "exl2"
    GPTQ = "gptq"
    AWQ = "awq"


DEFAULT_FORMAT = FormatName.GPTQ


@dataclass(frozen=True)
class Options:
    format: FormatName
    bits: float
    group_size: int | None = None
    act_order: bool = False
