"""A mixture's experts as transformers 5 may save them, seen as the matrices that they stack.

With E experts, hidden size H and intermediate size I, a layer has two tensors:

experts.gate_up_proj  [E, 2 I, H]  each expert's gate projection, then its up projection
experts.down_proj     [E, H, I]
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from text_generation_server.checkpoint.storage import Header

if TYPE_CHECKING:
    from text_generation_server.checkpoint.config import Config
    from text_generation_server.checkpoint.cut import Index

_FUSED = re.compile(r"(?P<experts>.+\.experts)\.(?P<name>gate_up_proj|down_proj)")
_PROJECTIONS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}

_MIXTRAL_MODULE = re.compile(r"\.mlp\.(?=gate\.|experts\.)")
_MIXTRAL_PROJECTION = re.compile(r"(\.experts\.\d+\.)(gate|up|down)_proj\.")
_MIXTRAL_NAMES = {"gate": "w1", "up": "w3", "down": "w2"}


class ExpertMatrix(NamedTuple):
    """Where one expert's matrix lies in a fused tensor."""

    expert: int
    rows: range

    def locate(self, part: Sequence[Index]) -> list[Index]:
        """A part of the matrix as a part of the fused tensor, whose first axis is kept."""
        rows, *columns = part or [slice(None)]
        if isinstance(rows, slice):
            own = self.rows[rows]
            rows = slice(own.start, own.stop, own.step)
        else:
            rows = rows + self.rows.start
        return [slice(self.expert, self.expert + 1), rows, *columns]


def split(header: Header) -> list[tuple[str, Header, ExpertMatrix | None]]:
    """The matrices in a fused tensor, under the names they have apart. Others stay whole."""
    match = _FUSED.fullmatch(header.stored_name)
    names = _PROJECTIONS[match["name"]] if match else ()
    # An empty tensor could claim any number of experts.
    if not match or len(header.shape) != 3 or not header.nbytes or header.shape[1] % len(names):
        return [(header.stored_name, header, None)]
    count, rows, columns = header.shape[0], header.shape[1] // len(names), header.shape[2]
    return [
        (
            f"{match['experts']}.{expert}.{name}.weight",
            header._replace(shape=(rows, columns)),
            ExpertMatrix(expert, range(index * rows, (index + 1) * rows)),
        )
        for expert in range(count)
        for index, name in enumerate(names)
    ]


def renamer(config: Config) -> Callable[[str], str]:
    """Gives Mixtral's tensors their original names, which readers of a quantized copy expect."""
    return _mixtral_name if config.text("model_type", "") == "mixtral" else str


def _mixtral_name(name: str) -> str:
    name = _MIXTRAL_MODULE.sub(".block_sparse_moe.", name)
    return _MIXTRAL_PROJECTION.sub(lambda match: f"{match[1]}{_MIXTRAL_NAMES[match[2]]}.", name)
