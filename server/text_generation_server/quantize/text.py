"""Turning text and chats into windows of a model's tokens."""

import pickle
import random
from array import array
from collections.abc import Callable, Iterable, Iterator
from datetime import date
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryFile
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from jinja2 import TemplateError, TemplateSyntaxError
from torch import Tensor

from text_generation_server.checkpoint import tokenizer as tokenizer_files
from text_generation_server.checkpoint.tokenizer.settings import DEFAULT_TEMPLATE, chat_templates
from text_generation_server.quantize.records import Chat, read_passages
from text_generation_server.utils.errors import UserError

_CHARACTERS_PER_TOKEN = 4
_USUAL_ROLES = ("system", "user", "assistant", "tool")
_FIXED_CLOCK = SimpleNamespace(now=lambda: date(2025, 1, 1))
"""Some templates print today's date, which would make each day's checkpoint different."""


class Tokenizer:
    def __init__(self, directory: Path, vocab_size: int) -> None:
        self._directory, self._vocab_size = directory, vocab_size
        self._tokenizer = tokenizer_files.load(directory)

    def encode(self, text: str) -> list[int]:
        """Adds no BOS or EOS. A special token that the text spells out becomes that token."""
        encodable = text.encode(errors="replace").decode()  # JSON can hold half a surrogate pair.
        token_ids: list[int] = self._tokenizer.encode(encodable, add_special_tokens=False).ids
        if (highest := max(token_ids, default=0)) >= self._vocab_size:
            raise UserError(
                f"The tokenizer gives token {highest}, but the model has only {self._vocab_size}; "
                f"check that the one in {self._directory} belongs to it"
            )
        return token_ids

    def encode_passage(self, text: str) -> list[int]:
        """Leaves out the prefix if a template has spelled it, since every window gets it anyway."""
        token_ids, prefix = self.encode(text), self.prefix
        return token_ids[len(prefix) :] if token_ids[: len(prefix)] == prefix else token_ids

    @cached_property
    def prefix(self) -> list[int]:
        """The special tokens that start every prompt."""
        encoding = self._tokenizer.encode("a")
        return list(encoding.ids[: [*encoding.special_tokens_mask, 0].index(0)])

    @cached_property
    def ordinary_ids(self) -> list[int]:
        """The tokens that stand for text, in order. Special and added tokens are left out."""
        added = self._tokenizer.get_added_tokens_decoder()
        token_ids = self._tokenizer.get_vocab().values()
        return sorted(each for each in token_ids if each < self._vocab_size and each not in added)

    def prompt(self, chat: Chat, tools: list[dict[str, Any]] | None) -> str:
        """The chat through the template, up to where the assistant's answer starts."""
        return self._apply_template(chat, tools=tools, add_generation_prompt=True)

    def render(self, passage: str | Chat) -> str:
        """Text stays as it is, and a chat goes through the model's template."""
        if isinstance(passage, str):
            return passage
        text = self._apply_template(passage)
        # Many templates silently skip a message whose role they do not know.
        for message in passage:
            if message["role"] not in _USUAL_ROLES and message["content"].strip() not in text:
                raise UserError(
                    f"The model's chat template leaves out messages whose role is "
                    f"{message['role'][:40]!r}; rename it to one of {', '.join(_USUAL_ROLES)}"
                )
        return text

    def _apply_template(self, chat: Chat, **options: object) -> str:
        apply_chat_template = self._apply_chat_template
        try:
            # transformers lets no argument replace a template's `strftime_now`.
            with patch("transformers.utils.chat_template_utils.datetime", _FIXED_CLOCK):
                return str(apply_chat_template(chat, **options))
        except TemplateSyntaxError as error:
            raise UserError(
                f"The model's chat template is not valid ({error.message}); "
                "calibrate it on plain text"
            ) from error
        except (TemplateError, TypeError, ValueError) as error:
            raise UserError(
                f"The model's chat template refuses a chat that starts {chat[0]['content'][:40]!r} "
                f"({error}); correct or remove it"
            ) from error

    @cached_property
    def _apply_chat_template(self) -> Callable[..., Any]:
        template = chat_templates(self._directory).by_name.get(DEFAULT_TEMPLATE)
        if template is None:
            raise UserError("The model has no chat template; calibrate it on text, not on chats")
        from transformers import PreTrainedTokenizerBase  # Slow to import; only chats need it.

        # Rendering needs no vocabulary, so transformers is never pointed at the repository.
        special_tokens = tokenizer_files.special_tokens(self._directory)
        renderer = PreTrainedTokenizerBase(**special_tokens)  # type: ignore[no-untyped-call]
        return partial(renderer.apply_chat_template, chat_template=template, tokenize=False)


def calibration_windows(
    tokenizer: Tokenizer, path: Path, samples: int, length: int, seed: int, spare: int = 0
) -> Tensor:
    """Token ids [samples, length] from random passages, and up to `spare` windows more.

    The rest of the file is not tokenized.
    """
    passages = _shuffled(read_passages(path, length * _CHARACTERS_PER_TOKEN), seed)
    width = length - len(tokenizer.prefix[: length - 1])
    token_ids: list[int] = []
    for each in passages:
        token_ids += tokenizer.encode_passage(tokenizer.render(each))
        if len(token_ids) >= (samples + spare) * width:
            break
    if (count := len(token_ids) // width) < samples:
        raise too_short(path, len(token_ids), samples, width)
    return pack_windows(tokenizer, token_ids, min(count, samples + spare), length)


def pack_windows(
    tokenizer: Tokenizer, token_ids: Iterable[int], samples: int, length: int
) -> Tensor:
    """Cuts the tokens into [samples, length], and starts each window as a prompt starts."""
    prefix, rest = tokenizer.prefix[: length - 1], iter(token_ids)
    return torch.tensor([[*prefix, *islice(rest, length - len(prefix))] for _ in range(samples)])


def leading_text(tokenizer: Tokenizer, path: Path, characters: int) -> str:
    """Joins the file's records in order, up to `characters`. The rest is not read."""
    texts: list[str] = []
    left = characters
    for passage in read_passages(path, characters):
        texts.append(tokenizer.render(passage)[:left])
        if (left := left - len(texts[-1])) == 0:
            break
    return "".join(texts)


def _shuffled(passages: Iterable[str | Chat], seed: int) -> Iterator[str | Chat]:
    """Spools the passages to a temporary file, so that memory holds only their offsets."""
    try:
        with TemporaryFile() as spool:
            offsets = array("q")
            for passage in passages:
                offsets.append(spool.tell())
                pickle.dump(passage, spool)
            random.Random(seed).shuffle(offsets)
            for offset in offsets:
                spool.seek(offset)
                yield pickle.load(spool)
    except OSError as error:
        raise UserError(
            f"Cannot copy the calibration text to a temporary file ({error.strerror}); "
            "set TMPDIR to a folder with room for it, or use less text"
        ) from error


def too_short(path: Path, tokens: int, samples: int, length: int) -> UserError:
    return UserError(
        f"{path} has {tokens:,} tokens, but {samples} windows need {samples * length:,}; "
        "use more text, or lower --samples or --length"
    )
