"""What the user asks of the quantizer. The command line imports this, so it needs no torch."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path


class FormatName(StrEnum):
    EXL2 = "exl2"
    GPTQ = "gptq"
    AWQ = "awq"
    COMPRESSED_TENSORS = "compressed-tensors"


DEFAULT_FORMAT = FormatName.GPTQ
DEFAULT_LENGTH = 512
FILE_SAMPLES = 16
OWN_SAMPLES = 64


@dataclass(frozen=True)
class Calibration:
    file: Path | None = None
    """If this is None, the model writes its own text."""
    samples: int | None = None
    """Windows from each source. None means `FILE_SAMPLES` of a file, and `OWN_SAMPLES`."""
    length: int | None = None
    """None means `DEFAULT_LENGTH`, or the model's context if that is shorter."""
    seed: int = 0
    damping: float = 0.01
    """This share of the mean of each Hessian's diagonal is added to that diagonal."""
    measurement: Path | None = None
    device: str | None = None
    scaling: bool = True
    """Whether to fold in AWQ scales, which breaks LoRA adapters trained on the original."""
    own_samples: int | None = None
    """Overrides `samples` for the windows that the model writes beside a file."""

    @property
    def file_windows(self) -> int:
        """By default, the file makes up for any windows that the model does not write."""
        default = max(FILE_SAMPLES, OWN_SAMPLES - self.own_windows)
        return (self.samples or default) if self.file else 0

    @property
    def own_windows(self) -> int:
        return (self.samples or OWN_SAMPLES) if self.own_samples is None else self.own_samples


@dataclass(frozen=True)
class Options:
    format: FormatName
    bits: float
    group_size: int | None = None
    act_order: bool | None = None
    """None means act-order if there is calibration and the format can store it."""
    head_bits: int | None = None
    calibration: Calibration | None = None
    """None means round-to-nearest (RTN)."""
    sym: bool | None = None
    """Whether zero points are fixed in the middle of the range. None means the format's default."""
    static_groups: bool = False
    """Whether each group must be a run of adjacent inputs, in whatever order they are rounded."""

    @property
    def asks_for_stored_order(self) -> bool:
        """With static groups, act-order is only the order of rounding, which no file records."""
        return bool(self.act_order) and not self.static_groups
