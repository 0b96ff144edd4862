"""What the user asks of the quantizer. The command line imports this, so it needs no torch."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path


class FormatName(StrEnum):
    EXL2 = "exl2"
    GPTQ = "gptq"
    AWQ = "awq"


DEFAULT_FORMAT = FormatName.GPTQ
DEFAULT_LENGTH = 512


@dataclass(frozen=True)
class Calibration:
    file: Path | None = None
    """None has the model write its own text."""
    samples: int = 32
    length: int | None = None
    """None is `DEFAULT_LENGTH`, or the model's context if that is shorter."""
    seed: int = 0
    damping: float = 0.01
    """Added to each Hessian's diagonal, as a share of its mean."""
    measurement: Path | None = None
    device: str | None = None
    scaling: bool = True
    """Without it, activations stay those that the original's adapters were trained on."""


@dataclass(frozen=True)
class Options:
    format: FormatName
    bits: float
    group_size: int | None = None
    act_order: bool | None = None
    """None orders the inputs if there is calibration and the format can."""
    head_bits: int | None = None
    calibration: Calibration | None = None
    """None rounds to nearest."""
