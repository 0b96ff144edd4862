"""Writes a step's results into its response. A slot that has failed reports nothing more."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from text_generation_server.pb.shard_pb2 import StepResponse, TopTokens
from text_generation_server.runner.slots import SamplingPosition, Slot
from text_generation_server.runner.vocabulary import Mask, Vocabulary

NOT_FINITE = (
    "The model produced NaN or infinite logits. Its weights may be damaged; "
    "if its values overflow 16 bits, serve it with --dtype bfloat16 or float32"
)
NOTHING_ALLOWED = (
    "The grammar allows none of the model's tokens at this point; "
    "change it so that the tokenizer can spell what it requires"
)


class TokenResult(NamedTuple):
    """A token and its log-probability, from one row of logits."""

    token_id: int
    logprob: float
    """NaN if the logits were not finite or all masked. The other fields then mean nothing."""
    top_ids: Sequence[int] = ()
    """Likeliest first. There may be more than were asked for, including filtered tokens."""
    top_logprobs: Sequence[float] = ()


def report_prompt(slot: Slot, results: Sequence[TokenResult], response: StepResponse) -> None:
    if slot.failed:
        return
    logprobs = [result.logprob for result in results]
    if any(map(math.isnan, logprobs)):
        slot.fail(NOT_FINITE, response)
        return
    scores = response.prompt_logprobs.add(slot=slot.number, logprobs=logprobs)
    if count := slot.prompt_top_n_tokens:
        scores.top_tokens.extend(_top_tokens(slot, result, count) for result in results)


def report_samples(
    positions: Sequence[SamplingPosition],
    results: Sequence[TokenResult],
    masks: Mapping[int, Mask],
    vocabulary: Vocabulary,
    response: StepResponse,
) -> None:
    """Reports each slot's first sample, and each later one whose draft tokens were accepted."""
    for (slot, position, drafts), result in zip(positions, results, strict=True):
        if slot.failed or (drafts and slot.token_ids[position - len(drafts) :] != drafts):
            continue
        if math.isnan(result.logprob):
            stuck = slot.number in masks and not vocabulary.allows_any(masks[slot.number])
            slot.fail(NOTHING_ALLOWED if stuck else NOT_FINITE, response)
            continue
        slot.record(position, result.token_id)
        response.slots.append(slot.number)
        response.token_ids.append(result.token_id)
        response.logprobs.append(result.logprob)
        if slot.top_n_tokens:
            response.top_tokens.append(_top_tokens(slot, result, slot.top_n_tokens))


def _top_tokens(slot: Slot, result: TokenResult, count: int) -> TopTokens:
    kept = [logprob for logprob in result.top_logprobs[:count] if logprob > -math.inf]
    return TopTokens(slot=slot.number, token_ids=result.top_ids[: len(kept)], logprobs=kept)
