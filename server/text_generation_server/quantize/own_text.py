"""Calibration text that the model writes itself, from prompts of many kinds."""

import random
from collections.abc import Iterator
from itertools import chain

from loguru import logger
from torch import Tensor

from text_generation_server.checkpoint.tokenizer.settings import eos_token_ids
from text_generation_server.quantize.generation import choose_rounding, generate
from text_generation_server.quantize.layerwise import LayerwiseModel
from text_generation_server.quantize.layerwise_generation import generate_layerwise
from text_generation_server.quantize.prompts import CHATS, TEXTS
from text_generation_server.quantize.text import Tokenizer, pack_windows
from text_generation_server.utils.errors import UserError

_PASSAGE_TOKENS = 192
"""Many short passages have more range than a few long ones, and need a smaller KV cache."""


def own_windows(model: LayerwiseModel, tokenizer: Tokenizer, samples: int, seed: int) -> Tensor:
    """Token ids of shape [samples, the model's length]."""
    checkpoint, length, prefix = model.checkpoint, model.length, tokenizer.prefix
    longest = max(min(length, _PASSAGE_TOKENS), len(prefix) + 2)
    # The end of a long prompt, such as one with tools, says most about what follows.
    room = (longest - len(prefix)) * 3 // 4
    endings = [tokenizer.encode_passage(text)[-room:] for text in _prompts(tokenizer)]
    prompts, tokens = _in_rounds([prefix + each for each in endings], seed), samples * length
    if rounding := choose_rounding(model.decoder):
        rounded, stops = checkpoint.quantized_at_load(rounding), eos_token_ids(checkpoint.directory)
        passages = generate(rounded, prompts, tokens, longest, stops, seed, len(prefix))
    else:
        logger.warning(
            "The model does not fit in the free memory even at 4 bits, so it is read again for "
            "every token that it writes; --calibration with --own-samples 0 is much faster"
        )
        model = LayerwiseModel(checkpoint, longest, model.device.type)
        count = -(-tokens // (longest - len(prefix)))
        passages = generate_layerwise(model, prompts, count, longest, seed)
    random.Random(seed).shuffle(passages)
    separator = tokenizer.encode("\n\n")
    token_ids = chain.from_iterable(passage[len(prefix) :] + separator for passage in passages)
    return pack_windows(tokenizer, token_ids, samples, length)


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
