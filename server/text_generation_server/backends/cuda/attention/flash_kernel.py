"""Attention by the optional flash-attn package, which is imported only when it first runs.

It comes after Triton's kernel, so it runs only if it is forced or that one fails. Over a paged
cache, flash-attn 2.8 has three costs that Triton's kernel does not:

- It splits a decode step's contexts into equal shares of `max_context_length`. In a graph that is
  the model's limit, so a short context falls into the first few splits and the rest stay idle.
- In a step with any longer span it neither splits contexts nor packs a GQA group's heads. Each
  decoding request's keys are then read once for every query head.
- Its blocks hold 256 tokens. All steps share the cache, so using it only for prefill would still
  make every prefix hit up to 255 tokens shorter, and every request's last block as much emptier.

It reads whole tiles of keys, from the one in which a window begins. A tile lies within one block,
so it never follows a stale entry of the table.

A call has one mask for all spans, so a batch with both causal and bidirectional spans takes two.
"""

from functools import partial
from importlib import import_module, metadata

import torch
from torch import Tensor

from text_generation_server.backends.cuda.attention.base import AttentionKernel, AttentionMetadata
from text_generation_server.backends.cuda.kv_cache import KvCache
from text_generation_server.backends.specs import AttentionSpec

_OLDEST = (2, 7)


class FlashAttention(AttentionKernel):
    name = "flash-attn"
    block_size = 256

    def refusal(self, spec: AttentionSpec) -> str | None:
        target = self.target
        try:
            version = metadata.version("flash-attn")
        except metadata.PackageNotFoundError:
            return "it is not installed"
        if tuple(map(int, version.split(".")[:2])) < _OLDEST:
            return f"version {version} is older than {_OLDEST[0]}.{_OLDEST[1]}"
        if target.device.type != "cuda" or target.capability < (8, 0):
            return "it needs a GPU of compute capability 8.0 or later"
        if target.dtype not in (torch.float16, torch.bfloat16):
            return f"it computes in float16 or bfloat16, not {target.dtype}"
        if target.cache_dtype != target.dtype:
            return f"it needs a cache in the queries' {target.dtype}, not {target.cache_dtype}"
        if spec.has_sinks:
            return "it has no attention sinks"
        if spec.latent_size:
            return "it has no latent attention"
        if spec.temperature:
            return "it has one scale for all positions"
        # flash-attn pads any other size, by copying the whole cache in every call.
        if spec.head_size % 8 or spec.head_size > 256:
            return f"it needs a head size that is a multiple of 8 up to 256, not {spec.head_size}"
        return None

    def attend(
        self,
        spec: AttentionSpec,
        queries: Tensor,
        cache: KvCache,
        batch: AttentionMetadata,
        sinks: Tensor | None = None,
    ) -> Tensor:
        assert sinks is None
        # With a block table, flash-attn reads only the differences between these offsets.
        key_starts = torch.zeros_like(batch.query_starts)
        torch.cumsum(batch.context_lengths, dim=0, dtype=torch.int32, out=key_starts[1:])
        # flash-attn's window excludes the token itself. A window that hides nothing is left out,
        # because any window turns off its GQA packing and split-KV in decode steps.
        window = spec.window or batch.max_context_length
        is_windowed = window < batch.max_context_length
        attend: partial[Tensor] = partial(
            import_module("flash_attn").flash_attn_varlen_func,
            queries,
            *cache,
            cu_seqlens_q=batch.query_starts,
            cu_seqlens_k=key_starts,
            max_seqlen_q=batch.max_query_length,
            max_seqlen_k=batch.max_context_length,
            softmax_scale=spec.scale,
            softcap=spec.soft_cap or 0.0,
            block_table=batch.block_tables,
        )
        causal = partial(
            attend, causal=True, window_size=(window - 1, 0) if is_windowed else (-1, -1)
        )
        flags = batch.bidirectional_in(spec)
        if flags is None:
            return causal()
        output = attend(causal=False, window_size=(window - 1 if is_windowed else -1, -1))
        if batch.bidirectional_spans == len(flags):
            return output
        by_row = flags.repeat_interleave(batch.query_starts.diff(), output_size=len(queries))
        return torch.where(by_row.bool()[:, None, None], output, causal())
