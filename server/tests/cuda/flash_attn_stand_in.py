"""The paged, inference-only part of flash-attn 2.8.3's `flash_attn_varlen_func`, in plain torch.

It rejects what the real function rejects, and also what that would accept and then get wrong.
"""

import torch


def flash_attn_varlen_func(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
    alibi_slopes=None,
    deterministic=False,
    return_attn_probs=False,
    block_table=None,
):
    assert not dropout_p and alibi_slopes is None and not return_attn_probs
    (tokens, heads, size), (blocks, page, kv_heads, _) = q.shape, k.shape
    assert q.dtype == k.dtype == v.dtype and q.dtype in (torch.float16, torch.bfloat16)
    assert k.shape == v.shape == (blocks, page, kv_heads, size)
    assert page % 256 == 0 and size % 8 == 0 and size <= 256 and heads % kv_heads == 0
    for tensor in (q, k, v, cu_seqlens_q, cu_seqlens_k, block_table):
        assert tensor.stride(-1) == 1 and tensor.device == q.device
    assert cu_seqlens_q.dtype == cu_seqlens_k.dtype == block_table.dtype == torch.int32
    assert cu_seqlens_q.shape == cu_seqlens_k.shape == (len(block_table) + 1,)
    assert all(type(it) is int for it in (max_seqlen_q, max_seqlen_k, *window_size))
    assert isinstance(softcap, float)
    lengths, contexts = cu_seqlens_q.diff().tolist(), cu_seqlens_k.diff().tolist()
    assert cu_seqlens_q[0] == 0 and sum(lengths) == tokens
    assert max(lengths) <= max_seqlen_q
    assert max(contexts) <= min(max_seqlen_k, page * block_table.shape[1])

    before, after = window_size[0], 0 if causal else window_size[1]
    scale = size**-0.5 if softmax_scale is None else softmax_scale
    kv_head_of = torch.arange(heads, device=q.device) // (heads // kv_heads)
    outputs = []
    for queries, context, table in zip(q.split(lengths), contexts, block_table, strict=True):
        # The last query lines up with the last key, and both ends of the window are included.
        first_query = context - len(queries)
        positions = torch.arange(context, device=q.device)
        positions = positions[max(0, first_query - before) if before >= 0 else 0 :]
        keys, values = (
            cache[table[positions // page], positions % page].float()[:, kv_head_of]
            for cache in (k, v)
        )
        scores = torch.einsum("qhd,khd->hqk", queries.float(), keys) * scale
        if softcap > 0:
            scores = softcap * (scores / softcap).tanh()
        ahead = positions - torch.arange(first_query, context, device=q.device)[:, None]
        if before >= 0:
            scores.masked_fill_(ahead < -before, -torch.inf)
        if after >= 0:
            scores.masked_fill_(ahead > after, -torch.inf)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(dim=-1), values))
    return torch.cat(outputs).to(q.dtype)
