"""Reads a file of plain text, or of JSON records that hold text or chats, a passage at a time."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from loguru import logger

from text_generation_server.checkpoint.files import some_of
from text_generation_server.quantize.json_stream import JsonError, JsonStream
from text_generation_server.quantize.text_file import read_chunks
from text_generation_server.utils.errors import UserError

Chat = list[dict[str, Any]]

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv")
_JSON_START = re.compile(
    r"""[\s\[]* (?: \{\s*["'] | \[\s*" | \[\s*\d+\s*,\s*\d+\s*, )""", re.VERBOSE
)
"""An object, or an array of strings or numbers. Prose such as `[1]` or `{braces}` is neither."""
_LONGEST_WORD = 100

_TEXT_KEYS = ("text", "content")
_CHAT_KEYS = ("messages", "conversations", "conversation")
_EXCHANGE_KEYS = (("prompt", "completion"), ("prompt", "response"), ("instruction", "output"))
_ROLE_KEYS, _CONTENT_KEYS = ("role", "from"), ("content", "value")
_ROLES = {"human": "user", "gpt": "assistant"}
_EXPECTED = 'give each record a "text" string, or "messages" that have a "role" and "content"'
_MAX_UNREAD_KEYS = 100


def read_passages(path: Path, length: int, *, quiet: bool = False) -> Iterator[str | Chat]:
    """Each chat whole, and each text with a newline added, in pieces of about `length` characters.

    Unless `quiet`, the records' keys that were not used are logged at the end.
    """
    suffix = path.suffix.lower()
    if suffix in _TABLE_SUFFIXES:
        raise UserError(f"{path} is a table, which is not read; save its text as .txt or .jsonl")
    rest = read_chunks(path)
    first = next(rest)
    chunks = chain([first], rest)
    if suffix not in _JSON_SUFFIXES and not _JSON_START.match(first):
        yield from _split(chain(chunks, ["\n"]), length)
        return
    unread: set[str] = set()
    for value, place in _located_records(JsonStream(chunks), path):
        if isinstance(value, dict):
            unwrapped, keys = _unwrapped(value, place)
            if len(unread) < _MAX_UNREAD_KEYS:
                unread |= {key for key in value.keys() - keys if value[key]}
            value = unwrapped
        if isinstance(value, str):
            yield from _split([f"{value}\n"], length)
        else:
            yield _chat(value, place)
    if unread and not quiet:
        logger.info(f"These keys of the records in {path} are not used: {_names(sorted(unread))}")


def check_records(path: Path) -> None:
    """Reads the whole file, only to raise its first error."""
    for _ in read_passages(path, 1 << 16, quiet=True):
        pass


def _split(chunks: Iterable[str], length: int) -> Iterator[str]:
    """Cuts a text after each `length` characters, and the rest of the word."""
    passage = re.compile(rf".{{1,{length}}}\S{{0,{_LONGEST_WORD}}}", re.DOTALL)
    last = ""
    for chunk in chunks:
        *whole, last = passage.findall(last + chunk)  # The last may go on in the next chunk.
        yield from whole
    yield last


def _located_records(stream: JsonStream, path: Path) -> Iterator[tuple[Any, str]]:
    """The records of JSON Lines or of one array, each with its location for error messages."""
    number = 1

    def place(line: int) -> str:
        return f"Record {number:,} of {path} (line {line:,})"

    try:
        for value, line in _records(stream, path):
            yield value, place(line)
            number += 1
    except JsonError as error:
        remedy = "correct or remove it"
        if number == 1 and path.suffix.lower() not in _JSON_SUFFIXES:
            remedy += ", since a file that starts like JSON is read as JSON"
        raise UserError(f"{place(stream.start)} is not valid JSON ({error}); {remedy}") from error


def _records(stream: JsonStream, path: Path) -> Iterator[tuple[Any, int]]:
    """An array at the start is one chat if it opens with a message, and else all the records."""
    if stream.peek() == "[":
        line, elements = stream.line, stream.elements()
        head = list(islice(elements, 1))
        if not head or _is_message(head[0]):
            yield [*head, *elements], line
        else:
            yield from ((value, stream.start) for value in chain(head, elements))
            if stream.peek():
                raise UserError(
                    f"{path} goes on at line {stream.line:,}, after an array of records; "
                    "write one array, or one record on each line"
                )
    while stream.peek():
        yield stream.value(), stream.start


def _unwrapped(record: dict[str, Any], place: str) -> tuple[Any, set[str]]:
    """The text or chat in a record, and the keys that it came from."""
    for key in (*_CHAT_KEYS, *_TEXT_KEYS):
        if (value := record.get(key)) is None:
            continue
        if key in _CHAT_KEYS and isinstance(value, str) and _JSON_START.match(value):
            raise UserError(f'{place} has its "{key}" as JSON inside a string; make it a list')
        return value, {key}
    for question, answer in _EXCHANGE_KEYS:
        asked, answered = record.get(question), record.get(answer)
        if isinstance(asked, list) and isinstance(answered, list):
            return asked + answered, {question, answer}
        if isinstance(asked, str) and isinstance(answered, str):
            asked += f"\n\n{record['input']}" if record.get("input") else ""
            chat = [{"role": "user", "content": asked}, {"role": "assistant", "content": answered}]
            return chat, {question, answer, "input"}
    raise UserError(f"{place} holds neither text nor a chat ({_keys_of(record)}); {_EXPECTED}")


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and any(key in value for key in _ROLE_KEYS)


def _chat(value: Any, place: str) -> Chat:
    if not isinstance(value, list) or not value or not all(isinstance(m, dict) for m in value):
        raise UserError(f"{place} holds neither text nor a chat; {_EXPECTED}")
    return [_message(message, place) for message in value]


def _message(message: dict[str, Any], place: str) -> dict[str, Any]:
    role, content = (
        next((message[key] for key in keys if message.get(key) is not None), None)
        for keys in (_ROLE_KEYS, _CONTENT_KEYS)
    )
    if content is None and message.get("tool_calls"):
        content = ""
    if role is None or content is None:
        lacking = "role" if role is None else "content"
        raise UserError(
            f'{place} has a message with no "{lacking}" ({_keys_of(message)}); {_EXPECTED}'
        )
    if isinstance(content, list):
        content = "".join(_part_text(part, place) for part in content)
    if not isinstance(role, str) or not isinstance(content, str):
        raise UserError(f"{place} has a message that is not text; {_EXPECTED}")
    return message | {"role": _ROLES.get(role, role), "content": content}


def _part_text(part: Any, place: str) -> str:
    text = part.get("text") if isinstance(part, dict) else part
    if not isinstance(text, str):
        keys = f" ({_keys_of(part)})" if isinstance(part, dict) else ""
        raise UserError(f'{place} has a content part with no "text"{keys}; keep only text parts')
    return text


def _keys_of(values: dict[str, Any]) -> str:
    null = [key for key, value in values.items() if value is None]
    return f"keys: {_names(values)}" + (f"; null: {_names(null)}" if null else "")


def _names(keys: Iterable[str]) -> str:
    return some_of([repr(key[:40]) for key in keys]) or "none"
