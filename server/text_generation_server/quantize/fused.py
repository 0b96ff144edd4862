"""Puts back together the projections that the original keeps in one module, as Phi-3 does."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from text_generation_server.quantize.source import Projection


def rejoin(
    projections: Sequence[Projection], tensors: Iterable[tuple[str, Tensor]]
) -> Iterator[tuple[str, Tensor]]:
    """For formats whose tensors run over the outputs along their last axis, `g_idx` aside."""
    fused = {each.module: each.stored_module for each in projections if each.outputs is not None}
    members = defaultdict(list)
    for module, whole in fused.items():
        members[whole].append(module)
    waiting: dict[str, Tensor] = {}
    for name, tensor in tensors:
        module, _, suffix = name.rpartition(".")
        if module not in fused:
            yield name, tensor
            continue
        waiting[name] = tensor
        names = [f"{member}.{suffix}" for member in members[fused[module]]]
        if all(each in waiting for each in names):
            parts = list(map(waiting.pop, names))
            joined = parts[0] if suffix == "g_idx" else torch.cat(parts, dim=-1)
            yield f"{fused[module]}.{suffix}", joined
