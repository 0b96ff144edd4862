"""Calibration text that the model writes itself, from prompts of many kinds."""

import random
from collections.abc import Iterator
from itertools import chain

from loguru import logger
from torch import Tensor

from text_generation_server.checkpoint.tokenizer.settings import eos_token_ids
from text_generation_server.quantize.generation import generate, rounded_to_fit
from text_generation_server.quantize.layerwise import LayerwiseModel
from text_generation_server.quantize.layerwise_generation import generate_layerwise
from text_generation_server.quantize.prompts import CHATS, TEXTS
from text_generation_server.quantize.text import Tokenizer, pack_windows
from text_generation_server.utils.errors import UserError

_PASSAGE_TOKENS = 192
"""Many short passages have more range than a few long ones, and need a smaller KV cache."""
_RANDOM_SHARE = 0.08
"""This share of the tokens that the model writes is replaced by random ones."""


def own_windows(model: LayerwiseModel, tokenizer: Tokenizer, samples: int, seed: int) -> Tensor:
    """Token ids of shape [samples, the model's length]."""
    length, prefix, rng = model.length, tokenizer.prefix, random.Random(seed)
    longest = max(min(length, _PASSAGE_TOKENS), len(prefix) + 2)
    # The end of a long prompt, such as one with tools, says most about what follows.
    room = (longest - len(prefix)) * 3 // 4
    prompts = [prefix + tokenizer.encode_passage(text)[-room:] for text in _prompts(tokenizer)]
    passages = _write(
        model, _in_rounds(prompts, seed), samples * length, longest, seed, len(prefix)
    )
    rng.shuffle(passages)
    _add_random_tokens(passages, prompts, tokenizer.ordinary_ids, rng)
    separator = tokenizer.encode("\n\n")
    token_ids = chain.from_iterable(passage[len(prefix) :] + separator for passage in passages)
    return pack_windows(tokenizer, token_ids, samples, length)


def _write(
    model: LayerwiseModel,
    prompts: Iterator[list[int]],
    tokens: int,
    longest: int,
    seed: int,
    unused: int,
) -> list[list[int]]:
    """Passages that have `tokens` in all, without the first `unused` of each."""
    checkpoint = model.checkpoint
    if rounded := rounded_to_fit(checkpoint):
        stop_ids = eos_token_ids(checkpoint.directory)
        return generate(rounded, prompts, tokens, longest, stop_ids, seed, unused)
    logger.warning(
        "The model does not fit in the free memory even at 4 bits, so it is read again for "
        "every token that it writes; --calibration with --own-samples 0 is much faster"
    )
    model = LayerwiseModel(checkpoint, longest, model.device.type)
    return generate_layerwise(model, prompts, -(-tokens // (longest - unused)), longest, seed)


def _add_random_tokens(
    passages: list[list[int]], prompts: list[list[int]], ordinary_ids: list[int], rng: random.Random
) -> None:
    """A model seldom writes rare tokens, and its quantized copy then errs most after them.

    Prompts and special tokens stay, because every real chat has the template's tokens intact.
    """
    ordinary = set(ordinary_ids)
    for passage in passages:
        start = max(len(prompt) for prompt in prompts if passage[: len(prompt)] == prompt)
        for at in range(start, len(passage)):
            if passage[at] in ordinary and rng.random() < _RANDOM_SHARE:
                passage[at] = rng.choice(ordinary_ids)


def _prompts(tokenizer: Tokenizer) -> list[str]:
    try:
        chats = [tokenizer.prompt(*chat) for chat in CHATS]
    except UserError:
        logger.info("The model has no usable chat template, so its chats are plain text")
        chats = [f"Question: {messages[0]['content']}\nAnswer:" for messages, _ in CHATS]
    return [*TEXTS, *chats]


def _in_rounds(prompts: list[list[int]], seed: int) -> Iterator[list[int]]:
    """Every prompt once in a random order, and then again."""
    rng = random.Random(seed)
    while True:
        yield from map(list, rng.sample(prompts, len(prompts)))
