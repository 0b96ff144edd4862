"""A model with its KV cache, ready to run steps."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from loguru import logger
from torch import Tensor

from text_generation_server.backends.base import Batch, Draw, Span
from text_generation_server.errors import UserError
from text_generation_server.models.decoder import Decoder
from text_generation_server.pb.shard_pb2 import StepRequest, StepResponse, WarmupRequest
from text_generation_server.runner.sampling import NOT_FINITE, likeliest, logprobs_of
from text_generation_server.runner.slots import Row, Slots

# The rest is left to activations, the router and whatever else the machine runs.
_CACHE_SHARE_OF_FREE_MEMORY = 0.8

# A prompt is scored in passes of this many tokens, since each needs a row of logits.
_SCORING_TOKENS = 64


class Runner:
    def __init__(self, model: Decoder, limits: WarmupRequest) -> None:
        backend = self._backend = model.backend
        # Ids that only the head has, or only the tokenizer, can be neither read nor sampled.
        self._num_token_ids = min(limits.num_token_ids, model.vocab_size)
        self._unused_ids = [i for i in limits.unused_token_ids if i < self._num_token_ids]
        self.num_blocks = _count_blocks(model, limits.max_cache_tokens)
        attentions = [backend.attention(block.attention, self.num_blocks) for block in model.blocks]
        max_outputs = max(limits.num_slots, _SCORING_TOKENS)
        forward = partial(model.forward, attentions)
        self._forward = backend.compile(forward, limits.max_step_tokens, max_outputs)
        self._warm_up()

    def step(self, slots: Slots, request: StepRequest) -> StepResponse:
        response = StepResponse()
        slots.update(request, self._num_token_ids, response)

        rows = []
        for row in slots.rows(request):
            if row.start < row.slot.scored_positions:
                row = self._score_prompt(row, response)
            if row.start < row.stop and not row.slot.failed:
                rows.append(row)
        if rows:
            self._generate(rows, response)
        return response

    def _generate(self, rows: Sequence[Row], response: StepResponse) -> None:
        batch, sampling = Batch([], [], []), []
        for slot, start, stop in rows:
            batch.token_ids.extend(slot.token_ids[start:stop])
            batch.spans.append(Span(start, stop, slot.blocks))
            if stop == len(slot.token_ids):
                batch.output_rows.append(len(batch.token_ids) - 1)
                sampling.append(slot)
        logits = self._logits(batch)
        if not sampling:
            return

        for index, slot in enumerate(sampling):
            if slot.sampler.penalizes:
                slot.sampler.penalize(logits[index])
        draws = [slot.sampler.draw(len(slot.token_ids)) for slot in sampling]
        choices = self._backend.sample(logits, draws)
        for index, (slot, (token_id, logprob)) in enumerate(zip(sampling, choices, strict=True)):
            if math.isnan(logprob):
                slot.fail(NOT_FINITE, response)
                continue
            slot.append(token_id)
            response.slots.append(slot.number)
            response.token_ids.append(token_id)
            response.logprobs.append(logprob)
            if slot.top_n_tokens:
                ids = likeliest(logits[index], slot.top_n_tokens)
                logprobs = logprobs_of(logits[index], ids, choices[index])
                response.top_tokens.add(slot=slot.number, token_ids=ids.tolist(), logprobs=logprobs)

    def _score_prompt(self, row: Row, response: StepResponse) -> Row:
        """Computes the row's positions that report log-probabilities, and returns the rest."""
        slot, end = row.slot, min(row.stop, row.slot.scored_positions)
        logprobs = []
        for start in range(row.start, end, _SCORING_TOKENS):
            stop = min(start + _SCORING_TOKENS, end)
            spans, outputs = [Span(start, stop, slot.blocks)], list(range(stop - start))
            logits = self._logits(Batch(slot.token_ids[start:stop], spans, outputs))
            choices = self._backend.sample(logits, [Draw()] * len(outputs))
            targets = torch.tensor(slot.token_ids[start + 1 : stop + 1])[:, None]
            for arguments in zip(logits, targets, choices, strict=True):
                logprobs += logprobs_of(*arguments)
        if any(map(math.isnan, logprobs)):
            slot.fail(NOT_FINITE, response)
        else:
            response.prompt_logprobs.add(slot=slot.number, logprobs=logprobs)
        return Row(slot, end, row.stop)

    def _logits(self, batch: Batch) -> Tensor:
        logits = self._forward(batch)
        if self._num_token_ids < logits.shape[1]:
            logits = logits[:, : self._num_token_ids]
        if self._unused_ids:
            logits[:, self._unused_ids] = -math.inf
        return logits

    def _warm_up(self) -> None:
        """Runs a real step, so that a model that cannot generate fails before the port opens."""
        step = StepRequest(slots=[0], starts=[0], lengths=[1], new_block_counts=[1], new_blocks=[0])
        step.admissions.add(slot=0, token_ids=[0], prompt_length=1)
        for failure in self.step(Slots(), step).failures:
            raise UserError(failure.message)


def _count_blocks(model: Decoder, max_tokens: int) -> int:
    backend = model.backend
    block_bytes = sum(backend.kv_block_bytes(block.attention) for block in model.blocks)
    free = backend.free_bytes()
    fitting = int(free * _CACHE_SHARE_OF_FREE_MEMORY) // block_bytes
    count = min(fitting, math.ceil(max_tokens / backend.block_size))
    if count == 0:
        raise UserError(
            f"The KV cache needs at least {block_bytes} bytes, but {free} are free; "
            "free some memory or use a smaller model"
        )
    logger.info(
        f"KV cache: {count * backend.block_size} tokens, "
        f"{count * block_bytes / 2**20:.0f} MiB when full"
    )
    return count
