"""Requests that would cost the router far more than their size, if it had no limits."""

import asyncio
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

from benchmarks.soak.cases import Case, json_case

NUM_UPLOADS = 500
_UPLOAD_BYTES = 1_900_000
_SECONDS_BETWEEN_UPLOADS = 30
_UPLOAD_SECONDS = 3


def _chat(status: int = 200, **fields: Any) -> Case:
    body = {"messages": [{"role": "user", "content": "Hello"}], "n": 4, "seed": 0, **fields}
    return json_case("/v1/chat/completions", body, status)


def wide_schema(num_objects: int = 280_000) -> Case:
    """Parsed into a JSON tree, each of these objects takes 60 times the bytes of its text."""
    schema = {"type": "no such type", "examples": [{"": 0}] * num_objects}
    return _chat(422, response_format={"type": "json", "value": schema})


def hard_regex(max_tokens: int) -> Case:
    """Its DFA has millions of states, and every mask builds thousands of new ones."""
    regex = {"type": "regex", "value": "[a-z ]*[a-m][a-z ]{24}#"}
    return _chat(response_format=regex, max_tokens=max_tokens)


def long_prompt() -> Case:
    return json_case("/generate", {"inputs": "1 a, " * 380_000}, 422)


def mixed_cases() -> list[Case]:
    truncated = {"inputs": "1 a, " * 60_000, "parameters": {"truncate": 20, "max_new_tokens": 2}}
    return [
        wide_schema(),
        # This is the largest that passes the router's limit on JSON values, and so is parsed.
        wide_schema(33_000),
        hard_regex(max_tokens=8),
        long_prompt(),
        _chat(422, messages=[{"role": "user", "content": "<|im_end|>" * 190_000}]),
        _chat(422, stop="a" * 1_900_000),
        json_case("/v1/completions", {"prompt": [1] * 900_000, "n": 4}, 422),
        json_case("/generate", truncated),
    ]


@asynccontextmanager
async def unfinished_uploads(url: str) -> AsyncIterator[None]:
    """Each connection sends all but the last byte of a large body, unless it is refused first."""
    address = urlsplit(url)
    head = (
        "POST /generate HTTP/1.1\r\nhost: soak\r\ncontent-type: application/json\r\n"
        f"content-length: {_UPLOAD_BYTES + 1}\r\n\r\n"
    )
    chunk, writers = b" " * (_UPLOAD_BYTES // 20), []

    async def upload() -> None:
        _, writer = await asyncio.open_connection(address.hostname, address.port)
        writers.append(writer)
        with suppress(ConnectionError):
            for piece in (head.encode(), *[chunk] * 20):
                writer.write(piece)
                await writer.drain()

    try:
        await asyncio.gather(*(upload() for _ in range(NUM_UPLOADS)))
        yield
    finally:
        for writer in writers:
            writer.transport.abort()


async def beside_uploads(url: str, load: Awaitable[None]) -> None:
    """Awaits `load`, while waves of unfinished uploads come."""

    async def waves() -> None:
        while True:
            async with unfinished_uploads(url):
                await asyncio.sleep(_UPLOAD_SECONDS)
            await asyncio.sleep(_SECONDS_BETWEEN_UPLOADS)

    async with asyncio.TaskGroup() as group:
        uploads = group.create_task(waves())
        await load
        uploads.cancel()
