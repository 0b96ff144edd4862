"""The row-wise operations in plain torch: the last resort, at several launches each."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from text_generation_server.backends.cuda.rowwise.base import RowKernels
from text_generation_server.backends.reference import ReferenceBackend, rotate
from text_generation_server.backends.specs import ActFn, Activation, AttentionSpec


class TorchRowKernels(RowKernels):
    name = "torch"

    def norm(
        self,
        x: Tensor,
        addend: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        epsilon: float,
        is_layer_norm: bool,
        dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor]:
        total = x if addend is None else x.float() + addend
        if is_layer_norm:
            normed = functional.layer_norm(total.float(), weight.shape, weight, eps=epsilon)
        else:
            normed = functional.rms_norm(total.float(), list(weight.shape), weight, epsilon)
        return total, (normed if bias is None else normed + bias).to(dtype)

    def qk_norm(self, spec: AttentionSpec, qkv: Tensor, weights: Tensor, epsilon: float) -> Tensor:
        return ReferenceBackend().qk_norm(spec, weights[0], weights[1], epsilon)(qkv.float())

    def activation(self, x: Tensor, kind: ActFn, gated: bool, factors: Tensor | None) -> Tensor:
        activate = ReferenceBackend().activation(Activation(kind, gated, factors))
        return activate(x.float()).to(self.target.dtype)

    def rotate_and_cache(
        self,
        spec: AttentionSpec,
        qkv: Tensor,
        angles: Tensor,
        keys: Tensor,
        values: Tensor,
        cache_slots: Tensor,
    ) -> Tensor:
        heads = qkv.float().reshape(len(qkv), -1, spec.head_size)
        rotated = rotate(heads[:, : -spec.kv_heads], angles)
        _store(keys, cache_slots, rotated[:, spec.query_heads :])
        _store(values, cache_slots, heads[:, -spec.kv_heads :])
        return rotated[:, : spec.query_heads].to(self.target.dtype).contiguous()


def _store(cache: Tensor, slots: Tensor, heads: Tensor) -> None:
    if cache.dtype.itemsize == 1:
        largest = torch.finfo(cache.dtype).max
        heads = heads.clamp(-largest, largest).where(heads.isfinite(), math.nan)
        # Torch's indexing does not cover the 8-bit floats.
        cache, heads = cache.view(torch.uint8), heads.to(cache.dtype).view(torch.uint8)
    cache = cache.view(-1, *heads.shape[1:])
    # Dropping the padding rows would take a sync. Instead they repeat a real row's write or, if
    # there is none, write back what the first slot holds.
    rows = torch.arange(len(slots), device=slots.device).where(slots >= 0, slots.argmax())
    slots = slots[rows]
    places = slots.clamp(min=0).long()
    cache[places] = heads[rows].to(cache.dtype).where(slots[:, None, None] >= 0, cache[places])
