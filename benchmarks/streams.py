"""Sends and times the requests that `text-generation-benchmark` does not."""

import json
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPResponse
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from benchmarks.commands import BenchmarkError


@dataclass(frozen=True)
class Stream:
    events: list[dict[str, Any]]
    arrivals: list[float]
    """The seconds from the request to each event."""

    @property
    def rate(self) -> float:
        """Events a second, the wait for the first included."""
        return len(self.arrivals) / self.arrivals[-1]

    @property
    def decode_rate(self) -> float:
        return (len(self.arrivals) - 1) / (self.arrivals[-1] - self.arrivals[0])


def read_reply(url: str, body: dict[str, Any]) -> Any:
    with _post(url, body) as response:
        return json.load(response)


def read_stream(url: str, body: dict[str, Any]) -> Stream:
    lines, arrivals, sent = [], [], time.perf_counter()
    with _post(url, body) as response:
        for line in response:
            if line.startswith(b"data: {"):
                arrivals.append(time.perf_counter() - sent)
                lines.append(line)
    # Parsed afterwards, since the client shares its cores with the server.
    events = [json.loads(line.removeprefix(b"data: ")) for line in lines]
    if "error" in events[-1]:
        raise BenchmarkError(f"{url} ended a stream with {events[-1]}")
    return Stream(events, arrivals)


def require_same(first: Sequence[Stream], second: Sequence[Stream], subject: str) -> None:
    """Compares each token's text and log-probability."""
    for number, (one, other) in enumerate(zip(first, second, strict=True)):
        if one.events != other.events:
            raise BenchmarkError(f"The two sides of '{subject}' differ in answer {number + 1}")


@contextmanager
def _post(url: str, body: dict[str, Any]) -> Iterator[HTTPResponse]:
    request = Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    try:
        with urlopen(request) as response:
            yield response
    except HTTPError as error:
        raise BenchmarkError(f"{url} answered {error.code}: {error.read().decode()}") from None
