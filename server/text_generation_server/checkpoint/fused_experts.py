"""An MoE's experts as transformers 5 may save them, seen as the matrices that they stack.

With E experts, hidden size H and intermediate size I, a layer has two tensors:

experts.gate_up_proj  [E, 2 I, H]  each expert's gate projection, then its up projection
experts.down_proj     [E, H, I]

In FP8 each has its scales beside it, named with `_scale_inv`. In MXFP4 each is replaced by a pair
named with `_blocks` and `_scales`, in which the gate's and the up projection's rows alternate.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from text_generation_server.checkpoint.storage import Header

if TYPE_CHECKING:
    from text_generation_server.checkpoint.slicing import Index

_FUSED = re.compile(
    r"(?P<experts>.+\.experts)\.(?P<name>gate_up_proj|down_proj)"
    r"(?P<part>|_scale_inv|_blocks|_scales)"
)
_INTERLEAVED = ("_blocks", "_scales")
_PROJECTIONS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def locate(expert: tuple[int, range], part: Sequence[Index]) -> list[Index]:
    """Translates a part of one matrix into a part of the fused tensor, whose first axis is kept."""
    (number, own_rows), (rows, *columns) = expert, part or [slice(None)]
    if isinstance(rows, slice):
        own = own_rows[rows]
        rows = slice(own.start, own.stop, own.step)
    else:
        rows = rows * own_rows.step + own_rows.start
    return [slice(number, number + 1), rows, *columns]


def split(header: Header) -> list[tuple[str, Header]]:
    """The matrices in a fused tensor, under the names they have apart. Others stay whole."""
    match = _FUSED.fullmatch(header.stored_name)
    names = _PROJECTIONS[match["name"]] if match else ()
    axes = 4 if match and match["part"] == "_blocks" else 3
    # An empty tensor could claim any number of experts.
    if not match or len(header.shape) != axes or not header.nbytes or header.shape[1] % len(names):
        return [(header.stored_name, header)]
    count, all_rows, *columns = header.shape
    rows = all_rows // len(names)
    matrix = header._replace(shape=(rows, *columns))

    def own_rows(index: int) -> range:
        if match["part"] in _INTERLEAVED:
            return range(index, all_rows, len(names))
        return range(index * rows, (index + 1) * rows)

    return [
        (
            f"{match['experts']}.{expert}.{name}.weight{match['part']}",
            matrix._replace(expert=(expert, own_rows(index))),
        )
        for expert in range(count)
        for index, name in enumerate(names)
    ]
