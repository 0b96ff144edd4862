"""Clients that send the soak's requests, and check the replies."""

import asyncio
import json
import random
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from benchmarks.commands import BenchmarkError
from benchmarks.soak.cases import Case

RIGHT = "equal to the solo answer"

# These differ between two right answers to one request.
_INCIDENTAL_KEYS = ("id", "created")
_SHARE_THAT_LEAVES = 0.1
_MAX_SECONDS_TO_LEAVE = 1.0
_SECONDS_TO_RETRY = (1, 5)


@dataclass(frozen=True)
class Reply:
    status: int
    messages: list[Any]
    """The body, or the events of a stream."""

    @property
    def error_type(self) -> str | None:
        last = self.messages[-1]
        return last.get("error_type") if isinstance(last, dict) else None


@dataclass
class Tally:
    outcomes: Counter[str] = field(default_factory=Counter)
    overloads: int = 0
    faults: list[str] = field(default_factory=list)


async def solo_replies(url: str, cases: Sequence[Case]) -> dict[Case, Reply]:
    async with open_session(url) as session:
        replies = {case: await send(session, case) for case in cases}
    for case, reply in replies.items():
        if reply.status != 200 or "error" in reply.messages[-1]:
            raise BenchmarkError(f"An idle server answered {case} with {reply}")
    return replies


async def overload(
    url: str,
    cases: Sequence[Case],
    solo: Mapping[Case, Reply],
    num_clients: int,
    tally: Tally,
    on_progress: Callable[[int], None],
) -> None:
    rng = random.Random(0)

    async def admitted(session: aiohttp.ClientSession, case: Case) -> Reply:
        while (reply := await send(session, case)).error_type == "overloaded":
            tally.overloads += 1
            await asyncio.sleep(rng.uniform(*_SECONDS_TO_RETRY))
        return reply

    async def client(session: aiohttp.ClientSession, queue: Iterator[Case]) -> None:
        for case in queue:
            leaves = case.status == 200 and rng.random() < _SHARE_THAT_LEAVES
            timeout = rng.uniform(0, _MAX_SECONDS_TO_LEAVE) if leaves else None
            try:
                reply = await asyncio.wait_for(admitted(session, case), timeout)
                outcome = _classify(case, reply, solo)
            except TimeoutError:
                outcome = "left early"
            except (aiohttp.ClientError, ValueError) as fault:
                outcome = "fault"
                tally.faults.append(f"{case.route} {case.body[:300]!r}: {fault!r}")
            tally.outcomes[outcome] += 1
            on_progress(tally.outcomes.total())

    async with open_session(url) as session:
        queue = iter(cases)
        await asyncio.gather(*(client(session, queue) for _ in range(num_clients)))


def _classify(case: Case, reply: Reply, solo: Mapping[Case, Reply]) -> str:
    if reply == solo.get(case):
        return RIGHT
    if reply.status == case.status != 200 and reply.error_type:
        return f"refused with {reply.status}"
    raise ValueError(f"got {reply}, and expected {solo.get(case, case.status)}")


def open_session(url: str) -> aiohttp.ClientSession:
    connector = aiohttp.TCPConnector(limit=0)
    return aiohttp.ClientSession(url, connector=connector, timeout=aiohttp.ClientTimeout())


async def send(session: aiohttp.ClientSession, case: Case) -> Reply:
    headers = {"Content-Type": case.content_type}
    async with session.post(case.route, data=case.body, headers=headers) as response:
        texts = [await response.text()]
        if response.content_type == "text/event-stream":
            lines = texts[0].split("\n")
            texts = [line.removeprefix("data: ") for line in lines if line.startswith("data: {")]
    return Reply(response.status, [_without_incidentals(json.loads(text)) for text in texts])


def _without_incidentals(message: dict[str, Any]) -> dict[str, Any]:
    (message.get("usage") or {}).pop("prompt_tokens_details", None)
    return {key: value for key, value in message.items() if key not in _INCIDENTAL_KEYS}
