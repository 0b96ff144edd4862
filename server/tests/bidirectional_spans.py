"""Batches with bidirectional spans, and their attention from an explicit mask in plain torch."""

from itertools import pairwise

import torch
from torch.nn.functional import scaled_dot_product_attention

from text_generation_server.backends.specs import Span


def cut_into_spans(cuts, images, table):
    """A span between each two `cuts`. It is bidirectional if it ends one of the `images`."""
    ends = {stop for _, stop in images}
    return [Span(*own, table, is_bidirectional=own[1] in ends) for own in pairwise(cuts)]


def masked_attention(spec, qkv, images):
    """A whole sequence's attention, as [positions, query heads, head size].

    `qkv` is [positions, query and key and value heads, head size]. An image is (start, stop).
    """
    positions = torch.arange(len(qkv))
    visible = positions <= positions[:, None]
    for start, stop in images if spec.allows_bidirectional else ():
        visible[start:stop, start:stop] = True
    if spec.window:
        visible &= positions > positions[:, None] - spec.window
    heads = [spec.query_heads, spec.kv_heads, spec.kv_heads]
    queries, keys, values = qkv.float().transpose(0, 1).split(heads)
    if spec.temperature:
        periods = positions[:, None] // spec.temperature.period
        queries = queries * (1 + spec.temperature.beta * periods.log1p())
    attended = scaled_dot_product_attention(
        queries, keys, values, visible, scale=spec.scale, enable_gqa=True
    )
    return attended.transpose(0, 1)
