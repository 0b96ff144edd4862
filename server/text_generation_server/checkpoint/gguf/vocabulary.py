"""The `tokenizer.*` keys of a GGUF file, checked as they are read."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any, TypeVar

from text_generation_server.utils.errors import UserError

T = TypeVar("T")

PREFIX = "tokenizer.ggml."
_TOKENS, _TYPES = PREFIX + "tokens", PREFIX + "token_type"

_NO_ID = (-1, 2**32 - 1)
"""How early converters wrote that a model has no such token."""

_NOUNS = {str: "a string", bool: "true or false", int: "a whole number", float: "a number"}


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


@dataclass(frozen=True)
class Vocabulary:
    metadata: Mapping[str, Any]
    origin: str
    """The file, for error messages."""

    def value(self, key: str, kind: type[T], default: T) -> T:
        value: T = self.metadata.get(key, default)
        if type(value) not in _types_of(kind):
            raise self.damaged(key, f"is not {_NOUNS[kind]}")
        return value

    def array(self, key: str, kind: type[T], length: int | None = None) -> list[T]:
        if key not in self.metadata:
            raise self.damaged(key, "is missing")
        if isinstance(value := self.metadata[key], str) or not isinstance(value, Sequence):
            raise self.damaged(key, "is not an array")
        items = list(value)
        if not set(map(type, items)) <= _types_of(kind):
            raise self.damaged(key, f"has an item that is not {_NOUNS[kind]}")
        if length is not None and len(items) != length:
            raise self.damaged(key, f"has {len(items)} items for {length} tokens")
        return items

    @cached_property
    def tokens(self) -> list[str]:
        if not (tokens := self.array(_TOKENS, str)):
            raise self.damaged(_TOKENS, "is empty")
        return tokens

    @cached_property
    def types(self) -> list[int]:
        """A `TokenType` for each token."""
        if _TYPES not in self.metadata:
            return [TokenType.NORMAL] * len(self.tokens)
        types = self.array(_TYPES, int, len(self.tokens))
        if unknown := set(types) - set(TokenType):
            raise self.damaged(_TYPES, f"has the unknown type {min(unknown)}")
        return types

    def token_id(self, name: str, default: int | None = None) -> int | None:
        """The id under a key such as `bos_token_id`."""
        key = f"{PREFIX}{name}_token_id"
        if (index := self.value(key, int, -1 if default is None else default)) in _NO_ID:
            return None
        if not 0 <= index < len(self.tokens) or not self.tokens[index]:
            raise self.damaged(key, f"is {index}, which none of its {len(self.tokens)} tokens has")
        return index

    def ids(self, needed: set[int]) -> dict[str, int]:
        """By text. What only pads the embedding table is no token, unless it is `needed`."""
        unused = TokenType.UNUSED.value
        listed = [
            (text, index)
            for index, (text, kind) in enumerate(zip(self.tokens, self.types, strict=True))
            if text and (kind != unused or index in needed)
        ]
        if len(ids := dict(listed)) < len(listed):
            ((text, _),) = Counter(text for text, _ in listed).most_common(1)
            raise self.damaged(_TOKENS, f"has {text[:100]!r} more than once")
        return ids

    def damaged(self, key: str, problem: str) -> UserError:
        return UserError(
            f"`{key}` in {self.origin} {problem}; fetch the file again, or use another conversion "
            "of the model"
        )


def _types_of(kind: type) -> set[type]:
    return {int, float} if kind is float else {kind}
