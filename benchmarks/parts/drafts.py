"""Greedy answers with a draft model, against the same server without. They must be the same."""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from statistics import median

from benchmarks import models, servers
from benchmarks.commands import Argument
from benchmarks.models import Model
from benchmarks.parts.prompts import CHAT, CODE
from benchmarks.parts.subject import Subject
from benchmarks.results import Contrast, Feature, round_ratios
from benchmarks.servers import Server
from benchmarks.streams import Stream, read_reply, read_stream, require_same
from benchmarks.turns import alone, in_turns

_TOKENS = 100


def measure(subject: Subject, client_rounds: int) -> Iterator[Contrast]:
    """Rates are over whole requests, so they include the draft model's pass over the prompt."""

    def serve(name: str, *flags: Argument) -> AbstractContextManager[Server]:
        # Prompts recur here, and must be computed each time.
        return subject.serve(name, "--prefix-caching", "false", *flags)

    trained, untrained = models.dense_checkpoint(Model.SMALL), models.untrained_draft()
    with (
        serve("plain") as plain,
        serve("drafting", "--draft-model", trained) as drafting,
        serve("missing", "--draft-model", untrained) as missing,
    ):
        comparer = _Comparer(subject, plain, [plain, drafting, missing])
        chat, code = ([_render(plain, message) for message in each] for each in (CHAT, CODE))
        for server in comparer.servers:
            # A new server times its first steps, to learn what a draft costs.
            _answer(server, _render(server, "Describe how a bicycle's gears work."))
        yield comparer.one_by_one(Feature.DRAFT_CHAT, drafting, chat)
        yield comparer.one_by_one(Feature.DRAFT_CODE, drafting, code)
        yield comparer.one_by_one(Feature.DRAFT_MISSES, missing, [*chat[:3], *code[:3]])
        yield comparer.all_at_once(Feature.DRAFT_CLIENTS, drafting, [*chat, *code], client_rounds)


class _Comparer:
    def __init__(self, subject: Subject, plain: Server, all_servers: list[Server]) -> None:
        self._subject, self._plain, self.servers = subject, plain, all_servers

    def one_by_one(self, feature: Feature, drafting: Server, prompts: Sequence[str]) -> Contrast:
        """Each prompt is a round."""
        streams: dict[Server, list[Stream]] = {drafting: [], self._plain: []}
        before = servers.metrics(drafting)
        for number, server in in_turns([*streams], len(prompts)):
            with alone(server, self.servers, f"{feature} {number + 1}/{len(prompts)}") as figures:
                stream = _answer(server, prompts[number])
                figures.append(f"{len(stream.events)} tokens at {stream.rate:.1f}")
            streams[server].append(stream)
        ours, theirs = streams.values()
        require_same(ours, theirs, feature)
        decode = round_ratios([s.decode_rate for s in ours], [s.decode_rate for s in theirs])
        accepted = servers.describe_drafts(drafting, before)
        note = f"{accepted}; {median(decode):.2f}x after the first token"
        rates = [s.rate for s in ours], [s.rate for s in theirs]
        return self._subject.contrast(feature, "tokens/s", *rates, note)

    def all_at_once(
        self, feature: Feature, drafting: Server, prompts: Sequence[str], rounds: int
    ) -> Contrast:
        streams: dict[Server, list[Stream]] = {drafting: [], self._plain: []}
        rates: dict[Server, list[float]] = {server: [] for server in streams}
        before = servers.metrics(drafting)
        for number, server in in_turns([*streams], rounds):
            with alone(server, self.servers, f"{feature} {number + 1}/{rounds}") as figures:
                started = time.perf_counter()
                with ThreadPoolExecutor(len(prompts)) as pool:
                    answers = list(pool.map(_answer, [server] * len(prompts), prompts))
                rate = sum(len(each.events) for each in answers) / (time.perf_counter() - started)
                figures.append(f"{rate:.1f} tokens/s")
            streams[server] += answers
            rates[server].append(rate)
        require_same(streams[drafting], streams[self._plain], feature)
        note = servers.describe_drafts(drafting, before)
        return self._subject.contrast(
            feature, "tokens/s", rates[drafting], rates[self._plain], note
        )


def _render(server: Server, message: str) -> str:
    body = {"messages": [{"role": "user", "content": message}]}
    return str(read_reply(f"{server.url}/chat_tokenize", body)["templated_text"])


def _answer(server: Server, prompt: str) -> Stream:
    body = {"inputs": prompt, "parameters": {"do_sample": False, "max_new_tokens": _TOKENS}}
    return read_stream(f"{server.url}/generate_stream", body)
