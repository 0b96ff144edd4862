"""Times one stream, for requests that `text-generation-benchmark` does not send."""

import json
import time
from dataclasses import dataclass
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from benchmarks.commands import BenchmarkError


@dataclass(frozen=True)
class Stream:
    events: list[dict[str, Any]]
    arrivals: list[float]
    """In seconds from the request."""

    @property
    def decode_rate(self) -> float:
        return (len(self.arrivals) - 1) / (self.arrivals[-1] - self.arrivals[0])


def read_stream(url: str, body: dict[str, Any]) -> Stream:
    request = Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    lines, arrivals, sent = [], [], time.perf_counter()
    try:
        with urlopen(request) as response:
            for line in response:
                if line.startswith(b"data: {"):
                    arrivals.append(time.perf_counter() - sent)
                    lines.append(line)
    except HTTPError as error:
        raise BenchmarkError(f"{url} answered {error.code}: {error.read().decode()}") from None
    # Parsed afterwards, since the client shares its cores with the server.
    events = [json.loads(line.removeprefix(b"data: ")) for line in lines]
    if "error" in events[-1]:
        raise BenchmarkError(f"{url} ended a stream with {events[-1]}")
    return Stream(events, arrivals)
