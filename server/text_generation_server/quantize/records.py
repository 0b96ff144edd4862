"""Reads a file of plain text, or of JSON records that hold text or chats."""

import json
from pathlib import Path
from typing import Any

from text_generation_server.errors import UserError

Chat = list[dict[str, Any]]

_TEXT_KEYS = ("text", "content")
_CHAT_KEYS = ("messages", "conversations", "conversation")
_EXCHANGE_KEYS = (("prompt", "completion"), ("prompt", "response"), ("instruction", "output"))
_ROLES = {"human": "user", "gpt": "assistant"}
_EXPECTED = 'give each record a "text" string, or "messages" that have a "role" and "content"'


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise UserError(
            f"{path} is not UTF-8 text (byte {error.start}); decompress or convert it"
        ) from error
    if not text.strip():
        raise UserError(f"{path} is empty; name a file with text in it")
    return text


def read_records(path: Path) -> list[str | Chat]:
    """Plain text is one record."""
    text = read_text(path)
    # Not `splitlines`, which also breaks at separators that JSON allows inside strings.
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    is_named_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson")
    if not is_named_json and not isinstance(_parsed(lines[0][1]), dict):
        return [text]
    whole = _parsed(text)
    if isinstance(whole, dict) or (isinstance(whole, list) and not _is_chat(whole)):
        values = whole if isinstance(whole, list) else [whole]
        return [_record(value, f"Record {n} of {path}") for n, value in enumerate(values, 1)]
    return [_record(_parsed(line), f"Line {number} of {path}") for number, line in lines]


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return None


def _record(value: Any, place: str) -> str | Chat:
    if value is None:
        raise UserError(f"{place} is not a JSON record; correct or remove it")
    if isinstance(value, dict):
        value = _unwrapped(value)
    if isinstance(value, str):
        return value
    if not _is_chat(value):
        raise UserError(f"{place} holds neither text nor a chat; {_EXPECTED}")
    return [_message(message, place) for message in value]


def _unwrapped(record: dict[str, Any]) -> Any:
    for key in (*_CHAT_KEYS, *_TEXT_KEYS):
        if record.get(key) is not None:
            return record[key]
    for question, answer in _EXCHANGE_KEYS:
        asked, answered = record.get(question), record.get(answer)
        if _is_chat(asked) and _is_chat(answered):
            return [*record[question], *record[answer]]
        if isinstance(asked, str) and isinstance(answered, str):
            asked += f"\n\n{record['input']}" if record.get("input") else ""
            return [{"role": "user", "content": asked}, {"role": "assistant", "content": answered}]
    return None


def _is_chat(value: Any) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(each, dict) and ("role" in each or "from" in each) for each in value)
    )


def _message(message: dict[str, Any], place: str) -> dict[str, Any]:
    role = message.get("role", message.get("from"))
    content = message.get("content", message.get("value")) or ""
    if isinstance(content, list):
        texts = (part.get("text") if isinstance(part, dict) else part for part in content)
        content = "".join(text for text in texts if isinstance(text, str))
    if not isinstance(role, str) or not isinstance(content, str):
        raise UserError(f"{place} has a message that is not text; {_EXPECTED}")
    return message | {"role": _ROLES.get(role, role), "content": content}
