"""Warm-up on a device: rehearse the largest step, and give the KV cache the memory that is left."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import cycle, islice

import torch

from text_generation_server.backends.device import DeviceBackend
from text_generation_server.pb.shard_pb2 import (
    Masks,
    Sampling,
    StepRequest,
    WarmupRequest,
    Watermark,
)
from text_generation_server.runner.model import Model
from text_generation_server.runner.queued import QueuedRunner
from text_generation_server.utils.errors import UserError

# Every logit processor at once, which takes the most memory.
_COSTLIEST = Sampling(
    logit_bias={0: 1.0},
    watermark=Watermark(gamma=0.5, delta=2.0),
    repetition_penalty=1.1,
    frequency_penalty=0.1,
    temperature=0.9,
    top_k=50,
    top_p=0.9,
    typical_p=0.9,
    seed=0,
)
_MORE_MEMORY = "raise --cuda-memory-fraction, free the GPU of other programs"


def warm_up(model: Model, backend: DeviceBackend, limits: WarmupRequest) -> QueuedRunner:
    return _WarmUp(model, backend, limits).run()


class _WarmUp:
    def __init__(self, model: Model, backend: DeviceBackend, limits: WarmupRequest) -> None:
        self._model, self._backend, self._limits = model, backend, limits
        self._device = backend.device
        self._block_bytes = model.caches.block_bytes
        self._blocks = model.caches.blocks_for

    def run(self) -> QueuedRunner:
        tokens = self._limits.max_step_tokens
        self._device.release_unused()
        free = self._device.free_bytes()
        with self._backend.group.dummy_run():  # One shard may run out of memory, and not all.
            needed = self._measure(tokens, free)
            if needed is None or needed >= free:
                raise self._shortage(free)
        fitting = self._blocks(tokens) + (free - needed) // self._block_bytes
        count = min(fitting, self._blocks(self._limits.max_cache_tokens))
        try:
            # Again, since graphs hold the cache's addresses. It also proves that everything fits.
            runner = self._rehearse(tokens, count)
        except torch.OutOfMemoryError as error:
            raise UserError(
                f"A KV cache of {count * self._block_bytes} bytes no longer fits, though "
                f"{free - needed} were free a moment ago; another program may be using the GPU, "
                f"so set --max-batch-total-tokens {count * self._backend.block_size // 2}"
            ) from error
        return runner

    def _measure(self, tokens: int, free: int) -> int | None:
        """The bytes that steps of `tokens` and a cache for as many take. None if they ran out."""
        if self._device.is_simulated:
            return self._blocks(tokens) * self._block_bytes
        try:
            runner = self._rehearse(tokens, self._blocks(tokens))
            needed = max(free - self._device.free_bytes(), 0)
            del runner
        except torch.OutOfMemoryError:
            needed = None
        self._device.release_unused()
        return needed

    def _shortage(self, free: int) -> UserError:
        """Finds a step size that fits by trying it."""
        wanted = tokens = self._limits.max_step_tokens
        while tokens := tokens // 2:
            if (needed := self._measure(tokens, free)) is not None and needed < free:
                return UserError(
                    f"Steps of {wanted} tokens need up to {needed * wanted // tokens} bytes with "
                    f"their KV cache, but {free} are free beside the weights; {_MORE_MEMORY}, or "
                    f"set --max-batch-prefill-tokens {tokens}, which fits in {needed}"
                )
        return UserError(
            f"Even a step of one token needs more than the {free} bytes that are free beside the "
            f"weights, {self._block_bytes} of them for its KV cache; {_MORE_MEMORY}, lower "
            "--max-batch-size, set --cuda-graphs 0, or use a smaller model"
        )

    def _rehearse(self, tokens: int, num_blocks: int) -> QueuedRunner:
        runner = QueuedRunner(self._model, self._backend, self._limits, num_blocks)
        runner.try_one_token()
        if not self._device.is_simulated:
            for step in self._largest_steps(tokens, runner):
                runner.rehearse(step, partial(_masks_for, step, runner))
        return runner

    def _largest_steps(self, tokens: int, runner: QueuedRunner) -> Iterator[StepRequest]:
        """One of each kind. No answer is kept, so blocks are shared."""
        context, rows = runner.max_context, min(self._limits.num_slots, tokens)
        adapters = cycle(range(1, len(self._model.adapters) + 1) or [0])

        def step(
            spans: list[tuple[int, int]], draft_tokens: int = 0, **admission: object
        ) -> StepRequest:
            request = StepRequest()
            for slot, (start, stop) in enumerate(spans):
                fields = {"token_ids": [0] * stop, "prompt_length": stop, **admission}
                request.admissions.add(slot=slot, adapter=next(adapters), **fields)
                request.slots.append(slot)
                request.starts.append(start)
                request.lengths.append(stop - start)
                share = math.ceil((draft_tokens - len(request.draft_tokens)) / (len(spans) - slot))
                request.draft_counts.append(guessed := min(share, context - stop))
                request.draft_tokens.extend([0] * guessed)
                request.new_block_counts.append(count := self._blocks(stop + guessed))
                request.new_blocks.extend(islice(cycle(range(runner.num_blocks)), count))
            return request

        # The most tokens and the most rows, with a prompt that ends at the longest context.
        lengths = [1] * rows
        spare = tokens - rows
        for row in range(rows):
            lengths[row] += (more := min(spare, context - 1))
            spare -= more
        spans = [(context - lengths[0], context), *((0, length) for length in lengths[1:])]
        costliest = step(spans, sampling=_COSTLIEST, top_n_tokens=5)
        costliest.awaits_masks = True
        yield costliest
        if draft_tokens := self._limits.max_step_draft_tokens:  # The most rows of logits.
            spans = [(0, min(length, max(context // 2, 1))) for length in lengths]
            yield step(spans, draft_tokens, sampling=_COSTLIEST, top_n_tokens=5)
        scored = min(tokens, context, runner.scoring_tokens + 1)
        yield step([(0, scored)], prompt_logprobs=True, prompt_top_n_tokens=5)


def _masks_for(step: StepRequest, runner: QueuedRunner) -> Masks:
    everything = b"\xff" * runner.vocabulary.mask_bytes
    return Masks(slots=step.slots, allowed=[everything] * len(step.slots))
