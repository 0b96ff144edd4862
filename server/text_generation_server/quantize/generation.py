"""Samples continuations from a dense model, with the server's CPU engine.

The engine holds the whole model, rounded to a few bits, so that no weight is read twice. That
rounding changes which text is drawn, but hardly how typical of the model it is.
"""

import random
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate, islice

import numpy as np
import torch

from text_generation_server.backends import host_memory
from text_generation_server.backends.cpu import CpuBackend
from text_generation_server.backends.specs import Batch, SamplingParams, Span, StateUpdate
from text_generation_server.checkpoint import Checkpoint
from text_generation_server.inspection.sizes import weight_sizes
from text_generation_server.runner.model import Model
from text_generation_server.utils.errors import UserError
from text_generation_server.utils.progress import Progress

_SLOTS = 32
"""How many sequences are generated at once."""
_STEP_TOKENS = 512
_ROUNDINGS = ("bitsandbytes", "bitsandbytes-nf4")
"""The `--quantize` values to try, the most exact first."""
_MEMORY_SHARE = 0.7


def rounded_to_fit(checkpoint: Checkpoint) -> Checkpoint | None:
    """The checkpoint, rounded at load so that it fits in memory. None if no rounding is enough."""
    room = host_memory.free_bytes() * _MEMORY_SHARE
    candidates = map(checkpoint.quantized_at_load, _ROUNDINGS)
    return next((each for each in candidates if weight_sizes(each).stored_bytes < room), None)


@dataclass
class _Sequence:
    token_ids: list[int]
    computed: int = 0


def generate(
    checkpoint: Checkpoint,
    prompts: Iterator[list[int]],
    tokens: int,
    length: int,
    stop_ids: Collection[int],
    seed: int,
    unused: int = 0,
) -> list[list[int]]:
    """Continues prompts at temperature 1, until they and their continuations have `tokens` in all.

    Each prompt is shorter than `length`, and goes on to that length or to one of `stop_ids`.
    Its first `unused` tokens are not counted.
    """
    rng, progress = random.Random(seed), Progress("Writing calibration text", tokens)
    with _own_threads():
        model = Model(checkpoint, backend := CpuBackend("bfloat16", torch.get_num_threads()))
        slots, blocks = min(_SLOTS, -(-tokens // length)), model.caches.blocks_for(length)
        forward = model.compile(model.caches.allocate(slots * blocks, slots), _STEP_TOKENS, slots)
        running = dict(enumerate(map(_Sequence, islice(prompts, slots))))
        finished: list[list[int]] = []
        while tokens > 0:
            batch, sampled = _next_step(running, blocks)
            logits = forward(batch).numpy()[:, : model.vocab_size]
            if not np.isfinite(logits).all():
                raise UserError("The model's logits are not finite; check its weights")
            params = [SamplingParams(noise=rng.random()) for _ in sampled]
            for slot, (token, _) in zip(sampled, backend.sample(logits, params), strict=True):
                (token_ids := running[slot].token_ids).append(token)
                if token in stop_ids or len(token_ids) == length:
                    finished.append(token_ids)
                    running[slot] = _Sequence(next(prompts))
            new = len(batch.token_ids) - sum(unused for span in batch.spans if span.start == 0)
            tokens -= new
            progress.advance(new)
    return finished + [each.token_ids for each in running.values() if each.computed]


def _next_step(running: dict[int, _Sequence], blocks: int) -> tuple[Batch, list[int]]:
    """Takes as many uncomputed tokens as fit. Also returns the slots that get logits."""
    token_ids: list[int] = []
    spans = {}
    for slot, sequence in running.items():
        start = sequence.computed
        if new := sequence.token_ids[start : start + _STEP_TOKENS - len(token_ids)]:
            token_ids += new
            sequence.computed += len(new)
            table = list(range(slot * blocks, (slot + 1) * blocks))
            spans[slot] = Span(start, sequence.computed, table, state=StateUpdate(own=slot))
    ends = dict(zip(spans, accumulate(s.stop - s.start for s in spans.values()), strict=True))
    sampled = [slot for slot, span in spans.items() if span.stop == len(running[slot].token_ids)]
    return Batch(token_ids, list(spans.values()), [ends[slot] - 1 for slot in sampled]), sampled


@contextmanager
def _own_threads() -> Iterator[None]:
    """The engine takes torch's threads away, since it has a pool of its own."""
    threads = torch.get_num_threads()
    try:
        yield
    finally:
        torch.set_num_threads(threads)
