"""What a step computed, as its response. Nothing is reported for a slot after it has failed."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from text_generation_server.pb.shard_pb2 import StepResponse, TopTokens
from text_generation_server.runner.slots import Pick, Slot
from text_generation_server.runner.vocabulary import Mask, Vocabulary

NOT_FINITE = (
    "The model produced NaN or infinite logits. Its weights may be damaged; "
    "if its values overflow 16 bits, serve it with --dtype bfloat16 or float32"
)
NOTHING_ALLOWED = (
    "The grammar allows none of the model's tokens at this point; "
    "change it so that the tokenizer can spell what it requires"
)


class Outcome(NamedTuple):
    """What one row of logits says of a token."""

    token_id: int
    logprob: float
    """NaN if the row is no distribution, and then the rest means nothing."""
    top_ids: Sequence[int] = ()
    """Best first. There may be more than were asked for, and some that were ruled out."""
    top_logprobs: Sequence[float] = ()


def report_prompt(slot: Slot, outcomes: Sequence[Outcome], response: StepResponse) -> None:
    if slot.failed:
        return
    logprobs = [outcome.logprob for outcome in outcomes]
    if any(map(math.isnan, logprobs)):
        slot.fail(NOT_FINITE, response)
        return
    scores = response.prompt_logprobs.add(slot=slot.number, logprobs=logprobs)
    if count := slot.prompt_top_n_tokens:
        scores.top_tokens.extend(_top_tokens(slot, outcome, count) for outcome in outcomes)


def report_picks(
    picks: Sequence[Pick],
    outcomes: Sequence[Outcome],
    masks: Mapping[int, Mask],
    vocabulary: Vocabulary,
    response: StepResponse,
) -> None:
    """Gives each slot its first pick, and each further one whose guesses were right."""
    for (slot, position, assumed), outcome in zip(picks, outcomes, strict=True):
        if slot.failed or (assumed and slot.token_ids[position - len(assumed) :] != assumed):
            continue
        if math.isnan(outcome.logprob):
            stuck = slot.number in masks and not vocabulary.allows_any(masks[slot.number])
            slot.fail(NOTHING_ALLOWED if stuck else NOT_FINITE, response)
            continue
        slot.record(position, outcome.token_id)
        response.slots.append(slot.number)
        response.token_ids.append(outcome.token_id)
        response.logprobs.append(outcome.logprob)
        if slot.top_n_tokens:
            response.top_tokens.append(_top_tokens(slot, outcome, slot.top_n_tokens))


def _top_tokens(slot: Slot, outcome: Outcome, count: int) -> TopTokens:
    kept = [logprob for logprob in outcome.top_logprobs[:count] if logprob > -math.inf]
    return TopTokens(slot=slot.number, token_ids=outcome.top_ids[: len(kept)], logprobs=kept)
