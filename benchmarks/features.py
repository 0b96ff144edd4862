"""What a feature costs or saves, as Shardline against itself on the 135M model."""

import random
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from benchmarks import models, servers
from benchmarks.commands import Argument, BenchmarkError, progress
from benchmarks.models import Format, Model
from benchmarks.results import Contrast, Feature
from benchmarks.servers import Server
from benchmarks.streams import Stream, read_stream, require_same
from benchmarks.workloads import Capacity

_CAPACITY = Capacity(sequences=2, tokens=8192)
# The rounds are many and short, because the differences are smaller than a machine's drift.
_ROUNDS = 15
_TOKENS = 128
_DRAFT_TOKENS = 4

_LONG_PROMPT, _SHORT_PROMPT, _OVERTAKING_ROUNDS = 4096, 10, 5
# The short request follows within this many seconds, so it arrives at a random point of a step.
_MAX_DELAY = 0.3

_STORY = "The Lighthouse Keeper\n\nA novel in forty chapters.\n\nChapter 1\n\nIt was late in"
_PASSAGE = (
    "Tom kept the lighthouse, and he kept a diary of the weather and the passing ships. In winter "
    "the boat came once a month with oil, flour and letters, and he read each one twice before he "
    "put it away. One morning in March he saw a small red sail far to the north, where no ship had "
    "any business to be. He watched it through his glass until noon, when the fog came down and "
    "hid it. That night he left the lamp burning brighter than usual, and set a second plate on "
    "the table, although he could not have said why. At dawn somebody knocked on the door, and Tom "
    "went down the stairs with his boots in his hand. On the step stood a child in a wet coat, who "
    "asked him whether this was Norway, and seemed very sorry to hear that it was not."
)
_RETELLING = (
    f"{_PASSAGE}\n\nThe same passage, word for word, but about Anna:\n\n"
    "Anna kept the lighthouse, and she kept a diary of the weather and the passing ships. In winter"
)
_PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "home_town": {"type": "string", "maxLength": 40},
        "retired": {"type": "boolean"},
    },
    "required": ["name", "age", "home_town", "retired"],
    "additionalProperties": False,
}
_PEOPLE = {"type": "json", "value": {"type": "array", "items": _PERSON, "minItems": 20}}


@dataclass(frozen=True)
class _Generation:
    server: Server
    prompt: str
    parameters: dict[str, Any]

    def run(self, seed: int) -> Stream:
        parameters = {**self.parameters, "seed": seed, "max_new_tokens": _TOKENS}
        body = {"inputs": self.prompt, "parameters": parameters}
        return read_stream(f"{self.server.url}/generate_stream", body)


def measure_features(threads: int) -> list[Contrast]:
    def serve(format_: Format, *flags: Argument) -> AbstractContextManager[Server]:
        flags = ("--backend", "cpu", "--threads", threads, *flags)
        return servers.shardline(models.checkpoint(Model.SMALL, format_), _CAPACITY, flags)

    with serve(Format.EXL2) as plain:
        greedy = _Generation(plain, _STORY, {})
        contrasts = [
            _cost(Feature.TOP_P, _Generation(plain, _STORY, {"top_p": 0.9}), greedy),
            _cost(Feature.GRAMMAR, _Generation(plain, _STORY, {"grammar": _PEOPLE}), greedy),
            _overtaking(plain),
        ]
    # Rounded to 4 bits, so small a model falls into a loop instead of retelling the passage.
    wide = Format.EXL2_WIDE
    with serve(wide) as plain, serve(wide, "--speculate", _DRAFT_TOKENS) as speculating:
        return [
            *contrasts,
            _speculation(Feature.DRAFTS_ACCEPTED, speculating, plain, _RETELLING, {}),
            _speculation(Feature.DRAFTS_REJECTED, speculating, plain, _STORY, {"do_sample": True}),
        ]


def _rounds(
    feature: Feature, subject: _Generation, baseline: _Generation
) -> Iterator[tuple[Stream, Stream]]:
    """Yields pairs of streams, alternating which runs first, and skips any that ends early."""
    progress.print(f"Timing {feature}")
    subject.run(0), baseline.run(0)
    num_rounds = 0
    for seed in range(10 * _ROUNDS):
        order = 1 if num_rounds % 2 else -1
        ours, theirs = [side.run(seed) for side in (subject, baseline)[::order]][::order]
        if len(ours.events) == len(theirs.events) == _TOKENS:
            yield ours, theirs
            num_rounds += 1
        if num_rounds == _ROUNDS:
            return
    raise BenchmarkError(f"The model ends its text before {_TOKENS} tokens in {feature}")


def _cost(feature: Feature, subject: _Generation, baseline: _Generation) -> Contrast:
    return _contrast(Format.EXL2, feature, list(_rounds(feature, subject, baseline)))


def _speculation(
    feature: Feature, speculating: Server, plain: Server, prompt: str, parameters: dict[str, Any]
) -> Contrast:
    sides = (_Generation(server, prompt, parameters) for server in (speculating, plain))
    before = servers.metrics(speculating)
    rounds = list(_rounds(feature, *sides))
    require_same([ours for ours, _ in rounds], [theirs for _, theirs in rounds], feature)
    note = servers.describe_drafts(speculating, before)
    return _contrast(Format.EXL2_WIDE, feature, rounds, note)


def _contrast(
    format_: Format, feature: Feature, rounds: list[tuple[Stream, Stream]], note: str = ""
) -> Contrast:
    ours, theirs = ([stream.decode_rate for stream in side] for side in zip(*rounds, strict=True))
    return Contrast(Model.SMALL, format_, feature, "tokens/s", ours, theirs, note)


def _overtaking(server: Server) -> Contrast:
    def time_to_first_token(length: int) -> float:
        prompt = random.choices(range(32_000), k=length)
        body = {"prompt": prompt, "max_tokens": 1, "temperature": 0, "stream": True}
        return read_stream(f"{server.url}/v1/completions", body).arrivals[0]

    longs, shorts = [], []
    for _ in range(_OVERTAKING_ROUNDS):
        with ThreadPoolExecutor() as pool:
            long = pool.submit(time_to_first_token, _LONG_PROMPT)
            time.sleep(random.uniform(_MAX_DELAY / 10, _MAX_DELAY))
            shorts.append(time_to_first_token(_SHORT_PROMPT))
        longs.append(long.result())
        progress.print(f"  first tokens after {shorts[-1]:.3f} s and {longs[-1]:.3f} s")
    return Contrast(Model.SMALL, Format.EXL2, Feature.OVERTAKING, "s", longs, shorts)
