"""The row-wise operations in Triton, at one launch each.

The number of tokens is only ever the size of a grid, so it cannot cause a compilation.
"""

import torch
from torch import Tensor

from text_generation_server.backends.cuda.rowwise import fused_jit
from text_generation_server.backends.cuda.rowwise.base import RowKernels
from text_generation_server.backends.specs import ActFn, AttentionSpec

_ACTIVATION_COLUMNS = 1024
_HEADS_PER_PROGRAM = 8
_MANTISSA_BITS = {torch.float8_e4m3fn: 3, torch.float8_e5m2: 2}


class TritonRowKernels(RowKernels):
    name = "triton"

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
        tokens, width = x.shape
        total = None if addend is None else x.new_empty(x.shape, dtype=torch.float32)
        normed = x.new_empty(x.shape, dtype=dtype)
        fused_jit.add_and_norm[(tokens,)](
            x.contiguous(),
            None if addend is None else addend.contiguous(),
            weight,
            bias,
            total,
            normed,
            epsilon,
            width=width,
            is_layer_norm=is_layer_norm,
            num_warps=4 if width <= 1024 else 8 if width <= 4096 else 16,
        )
        return x if total is None else total, normed

    def qk_norm(self, spec: AttentionSpec, qkv: Tensor, weights: Tensor, epsilon: float) -> Tensor:
        output = qkv.new_empty(qkv.shape, dtype=torch.float32)
        heads = spec.query_heads + 2 * spec.kv_heads
        fused_jit.norm_heads[len(qkv), -(-heads // _HEADS_PER_PROGRAM)](
            qkv.contiguous(),
            weights,
            output,
            epsilon,
            query_heads=spec.query_heads,
            kv_heads=spec.kv_heads,
            head_size=spec.head_size,
            tile=_HEADS_PER_PROGRAM,
        )
        return output

    def activation(self, x: Tensor, kind: ActFn, gated: bool, factors: Tensor | None) -> Tensor:
        tokens, width = len(x), x.shape[1] // 2 if gated else x.shape[1]
        output = x.new_empty((tokens, width), dtype=self.target.dtype)
        fused_jit.activate[tokens, -(-width // _ACTIVATION_COLUMNS)](
            x.contiguous(),
            factors,
            output,
            width=width,
            kind=kind,
            gated=gated,
            tile=_ACTIVATION_COLUMNS,
        )
        return output

    def rotate_and_cache(
        self,
        spec: AttentionSpec,
        qkv: Tensor,
        angles: Tensor,
        keys: Tensor,
        values: Tensor,
        cache_slots: Tensor,
    ) -> Tensor:
        shape = (len(qkv), spec.query_heads, spec.head_size)
        queries = qkv.new_empty(shape, dtype=self.target.dtype)
        mantissa_bits = _MANTISSA_BITS.get(keys.dtype)
        if mantissa_bits is not None:
            keys, values = keys.view(torch.uint8), values.view(torch.uint8)
        fused_jit.rotate_and_cache[len(qkv), spec.kv_heads](
            qkv.contiguous(),
            angles.contiguous(),
            cache_slots,
            queries,
            keys,
            values,
            kv_heads=spec.kv_heads,
            group=spec.query_heads // spec.kv_heads,
            head_size=spec.head_size,
            pairs=angles.shape[1] // 2,
            mantissa_bits=mantissa_bits,
            num_warps=2,
        )
        return queries
