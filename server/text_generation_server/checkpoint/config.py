"""JSON settings, read through typed getters whose errors name the key and the file."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from text_generation_server.checkpoint import files
from text_generation_server.utils.errors import UserError

T = TypeVar("T")


@dataclass(frozen=True)
class Config:
    """A JSON object. A getter without a default requires its key, and null counts as absent."""

    values: Mapping[str, Any]
    origin: str = "config.json"
    """Where the values come from, for error messages."""
    read_keys: set[str] = field(default_factory=set, init=False, repr=False, compare=False)
    """The keys that the getters were asked for, from which callers can tell the ignored ones."""

    @classmethod
    def read(cls, path: Path) -> Config:
        if not isinstance(values := read_json(path), dict):
            raise UserError(f"{path} must hold a JSON object; fix or replace it")
        return cls(values, str(path))

    @classmethod
    def read_if_present(cls, path: Path) -> Config:
        return cls.read(path) if path.exists() else cls({})

    @property
    def model_type(self) -> str:
        return self.text("model_type")

    def __contains__(self, key: str) -> bool:
        self.read_keys.add(key)
        return self.values.get(key) is not None

    def integer(self, key: str, default: int | None = None) -> int:
        value = self._get(key, default, (int, float), "a whole number")
        if isinstance(value, float) and not value.is_integer():
            raise self.invalid(key, "a whole number")
        if abs(value) >= 2**31:  # Sizes and positions are 32 bits wide in the kernels.
            raise self.invalid(key, "below 2^31")
        return int(value)

    def size(self, key: str, default: int | None = None, maximum: int | None = None) -> int:
        value = self.integer(key, default)
        if value <= 0:
            raise self.invalid(key, "positive")
        if maximum is not None and value > maximum:
            raise self.invalid(key, f"at most {maximum}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self._get(key, default, (int, float), "a number")
        if not _is_finite(value):
            raise self.invalid(key, "a finite number")
        return float(value)

    def flag(self, key: str, default: bool | None = None) -> bool:
        return self._get(key, default, (bool,), "true or false")

    def text(self, key: str, default: str | None = None) -> str:
        return self._get(key, default, (str,), "a string")

    def optional_integer(self, key: str) -> int | None:
        """None for a key that is absent, null or `Infinity`."""
        return None if self._is_unlimited(key) else self.integer(key)

    def optional_number(self, key: str) -> float | None:
        return None if self._is_unlimited(key) else self.number(key)

    def texts(self, key: str) -> list[str] | None:
        if key not in self:
            return None
        value = self.values[key]
        if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
            raise self.invalid(key, "a list of strings")
        return value

    def numbers(self, key: str) -> list[float]:
        expected = "a list of finite numbers"
        items = self._get(key, None, (list,), expected)
        if not all(type(item) in (int, float) and _is_finite(item) for item in items):
            raise self.invalid(key, expected)
        return [float(item) for item in items]

    def section(self, key: str) -> Config | None:
        if key not in self:
            return None
        return Config(self._get(key, None, (dict,), "an object"), f"`{key}` of {self.origin}")

    def updated(self, changes: Mapping[str, Any]) -> Config:
        return replace(self, values={**self.values, **changes})

    def with_fallback(self, other: Config) -> Config:
        """These settings, and those of `other` where these have none."""
        given = {key: value for key, value in self.values.items() if value is not None}
        return replace(self, values={**other.values, **given})

    def invalid(self, key: str, expected: str) -> UserError:
        """The error to raise for a value that cannot be used."""
        found = json.dumps(self.values.get(key))
        return UserError(f"`{key}` in {self.origin} is {found}, but must be {expected}")

    def _is_unlimited(self, key: str) -> bool:
        # transformers 5 writes infinity as this object, because `Infinity` is not valid JSON.
        return key not in self or self.values[key] in (math.inf, {"__float__": "Infinity"})

    def _get(self, key: str, default: T | None, types: tuple[type[T], ...], expected: str) -> T:
        if key not in self:
            if default is None:
                raise UserError(f"`{key}` is missing from {self.origin}; set it to {expected}")
            return default
        value: T = self.values[key]
        if type(value) not in types:  # `isinstance` would accept a bool as an int.
            raise self.invalid(key, expected)
        return value


def read_json(path: Path) -> object:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        files.refuse_lfs_pointer(path)
        raise UserError(f"{path} is not valid JSON ({error}); fix or replace it") from error


def _is_finite(number: float) -> bool:
    return abs(number) <= sys.float_info.max  # `math.isfinite` raises for a huge integer.
