"""JSON values from a stream of text, of which only the current value is kept in memory."""

import json
import re
from collections.abc import Iterator
from typing import Any

_SPACE = re.compile(r"[\s\ufeff]*")  # Files joined with `cat` keep their byte-order marks.
_LONGEST_TOKEN = 16
"""An error this close to the buffer's end may be a number, literal or escape that was cut."""


class JsonError(Exception):
    """The message is the fault and its line."""


class JsonStream:
    def __init__(self, chunks: Iterator[str]) -> None:
        self._chunks, self._decoder = chunks, json.JSONDecoder()
        self._buffer, self._position = "", 0
        self.line = 1
        """The line of the next character."""
        self.start = 1
        """The line on which the latest value began."""

    def peek(self) -> str:
        """Skips white space and returns the next character, or "" at the end."""
        while True:
            space = _SPACE.match(self._buffer, self._position)
            assert space is not None  # It matches the empty string too.
            self._advance(space.end())
            if self._position < len(self._buffer) or not self._read_more():
                return self._buffer[self._position : self._position + 1]

    def elements(self) -> Iterator[Any]:
        """The values of the array whose `[` is the next character."""
        self._position += 1
        separator = "]" if self._take("]") else ","
        while separator == ",":
            yield self.value()
            separator = self._take(",]")
        if separator != "]":
            self.start = self.line
            found = repr(self.peek()) if self.peek() else "the end of the file"
            raise JsonError(f"Expecting ',' or ']' on line {self.line:,}, but found {found}")

    def value(self) -> Any:
        """The next value. A number that is not inside another value may be cut short."""
        self.peek()
        self.start = self.line
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                is_near_end = error.pos > len(self._buffer) - _LONGEST_TOKEN
                if (is_near_end or error.msg.startswith("Unterminated")) and self._read_more():
                    continue
                line = self.line + self._buffer.count("\n", self._position, error.pos)
                raise JsonError(f"{error.msg.removesuffix(' at')} on line {line:,}") from error
            except (ValueError, RecursionError) as error:
                raise JsonError("It is nested too deeply, or a number is too long") from error
            self._advance(end)
            return value

    def _take(self, allowed: str) -> str:
        """Consumes and returns the next character if it is allowed, and else returns nothing."""
        character = self.peek() if self.peek() in allowed else ""
        self._position += len(character)
        return character

    def _advance(self, position: int) -> None:
        self.line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """At least doubles the unread text, so that a long value is parsed only a few times."""
        parts, wanted = [self._buffer[self._position :]], len(self._buffer) - self._position
        while wanted >= 0 and (chunk := next(self._chunks, "")):
            parts.append(chunk)
            wanted -= len(chunk)
        if len(parts) > 1:
            self._buffer, self._position = "".join(parts), 0
        return len(parts) > 1
