"""Recognizes the layouts of EXL3 that have no reader by their tensors' names, without torch."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

from text_generation_server.utils.errors import UserError

if TYPE_CHECKING:
    from text_generation_server.checkpoint.config import Config

_UNSUPPORTED = {
    re.compile(r"(^|\.)(embed_tokens\.trellis|signs)$"): (
        "a quantized embedding table",
        "use a copy of the model that was converted with a dense one, as is the default",
    ),
    re.compile(r"\.slice\.\d+\."): (
        "an MLP that is cut into slices",
        "use a copy of the model in another format",
    ),
}


def refuse_other_layouts(names: Iterable[str], origin: object) -> None:
    """`origin` is the file that has the names."""
    for name in names:
        for pattern, (layout, remedy) in _UNSUPPORTED.items():
            if pattern.search(name):
                raise UserError(
                    f"The checkpoint has {layout} ({name} in {origin}), which is not supported "
                    f"for EXL3; {remedy}"
                )


def check_listed_tensors(settings: Config) -> None:
    """The converter lists every tensor in the settings, so a refusal needs no download."""
    if storage := settings.section("tensor_storage"):
        for module in filter(None, map(storage.section, storage.values)):
            if listed := module.section("stored_tensors"):
                refuse_other_layouts(listed.values, "`tensor_storage` of the settings")
