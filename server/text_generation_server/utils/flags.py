"""The flags that the launcher accepts on the shard's behalf.

`flags.json` declares them for both programs; `launcher/src/shard_flags.rs` is the other reader.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from text_generation_server.utils.errors import UserError


@dataclass(frozen=True)
class Flag:
    """An entry of `flags.json`. Its environment variable is its name in capitals."""

    name: str
    heading: str
    value_name: str
    help: str
    default: str = ""
    """The default value, or a description of how the shard chooses one."""
    type: Literal["string", "count", "number", "sizes"] = "string"
    """A count is an integer above 0, a number is finite and above 0, and sizes list integers."""
    max: float = math.inf
    allows_zero: bool = False
    """Whether a number may be 0 too."""
    choices: Sequence[str] = ()
    unsupported: Sequence[str] = ()
    """TGI's other choices. They parse, so that the refusal can say more than "invalid value"."""
    download: bool = False
    """Whether the launcher passes the flag to `download-weights` too."""
    needs_cuda: bool = False
    cuda_choices: Sequence[str] = ()
    """If any, the cuda backend takes only these choices, and the other backends only the rest."""
    launcher_only_variable: bool = False
    """Whether `text-generation-server` ignores the variable."""

    def check_number(self, value: float | None) -> None:
        if value is None or (math.isfinite(value) and 0 < value <= self.max):
            return
        if self.allows_zero and value == 0:
            return
        zero = "0 or " * self.allows_zero
        limit = f" and at most {self.max:g}" if self.max < math.inf else ""
        raise UserError(f"--{self.name} is {value:g}; give {zero}a finite number above 0{limit}")

    def parse_sizes(self, text: str) -> tuple[int, ...]:
        """The distinct sizes in ascending order; "0" stands for none."""
        words = [word.strip() for word in text.split(",")]
        if words == ["0"]:
            return ()
        if not all(word.isdecimal() and int(word) > 0 for word in words):
            raise UserError(
                f"--{self.name} is {text!r}; list batch sizes, as in 1,2,4, "
                "or give 0 alone for none"
            )
        return tuple(sorted(set(map(int, words))))


_ENTRIES = json.loads(Path(__file__).with_suffix(".json").read_text())
FLAGS = {entry["name"]: Flag(**entry) for entry in _ENTRIES}
