"""An MoE's experts as transformers 5 may save them, seen as the matrices that they stack.

With E experts, hidden size H and intermediate size I, a layer has two tensors:

experts.gate_up_proj  [E, 2 I, H]  each expert's gate projection, then its up projection
experts.down_proj     [E, H, I]
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from text_generation_server.checkpoint.storage import Header

if TYPE_CHECKING:
    from text_generation_server.checkpoint.slicing import Index

_FUSED = re.compile(r"(?P<experts>.+\.experts)\.(?P<name>gate_up_proj|down_proj)")
_PROJECTIONS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def locate(expert: tuple[int, range], part: Sequence[Index]) -> list[Index]:
    """Translates a part of one matrix into a part of the fused tensor, whose first axis is kept."""
    (number, own_rows), (rows, *columns) = expert, part or [slice(None)]
    if isinstance(rows, slice):
        own = own_rows[rows]
        rows = slice(own.start, own.stop, own.step)
    else:
        rows = rows + own_rows.start
    return [slice(number, number + 1), rows, *columns]


def split(header: Header) -> list[tuple[str, Header]]:
    """The matrices in a fused tensor, under the names they have apart. Others stay whole."""
    match = _FUSED.fullmatch(header.stored_name)
    names = _PROJECTIONS[match["name"]] if match else ()
    # An empty tensor could claim any number of experts.
    if not match or len(header.shape) != 3 or not header.nbytes or header.shape[1] % len(names):
        return [(header.stored_name, header)]
    count, rows, columns = header.shape[0], header.shape[1] // len(names), header.shape[2]
    matrix = header._replace(shape=(rows, columns))
    return [
        (
            f"{match['experts']}.{expert}.{name}.weight",
            matrix._replace(expert=(expert, range(index * rows, (index + 1) * rows))),
        )
        for expert in range(count)
        for index, name in enumerate(names)
    ]
