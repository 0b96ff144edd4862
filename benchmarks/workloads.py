"""The loads that both servers are put under, through the one client."""

import json
from dataclasses import dataclass, replace
from enum import StrEnum

from benchmarks.commands import BenchmarkError, program, progress, run

_ATTEMPTS = 3
_MIN_CHUNKS_PER_TOKEN = 0.9


class Metric(StrEnum):
    """A throughput, in tokens a second."""

    DECODE = "decode"
    PREFILL = "prefill"
    CLIENTS = "16 clients"
    SHARED_PREFIX = "shared prefix"
    LONG_DECODE = "decode at 4k"
    LONG_PREFILL = "prefill at 4k"


@dataclass(frozen=True)
class Capacity:
    """The batch size and KV cache size that a server is started with."""

    sequences: int
    tokens: int
    prompts_recur: bool = False
    """Turns on llama.cpp's prompt cache, which only costs it time if no prompt recurs."""


@dataclass(frozen=True)
class Workload:
    clients: int
    input_tokens: int
    output_tokens: int
    rates: dict[Metric, str]
    """Maps each metric that it yields to the rate's name in `text-generation-benchmark`."""
    capacity: Capacity = Capacity(sequences=16, tokens=16384)
    rounds: int = 3
    shared_tokens: int = 0
    """How many of the input tokens are the same for every client."""
    vocab_size: int = 32_000
    """Prompts are drawn from the token ids below this."""

    @property
    def peak_tokens(self) -> int:
        own_tokens = self.input_tokens - self.shared_tokens + self.output_tokens
        return self.shared_tokens + self.clients * own_tokens

    def warm_up(self, url: str) -> None:
        """A short load of the same shape, which touches the weights and starts the threads."""
        _run_client(url, replace(self, input_tokens=16, shared_tokens=0, output_tokens=4))

    def measure(self, url: str) -> dict[Metric, float]:
        for _ in range(_ATTEMPTS):
            summary = _run_client(url, self)
            if summary["cached_tokens"] and not self.shared_tokens:
                progress.print("Repeating a run whose random prompt began like a cached one")
            elif self._held_back(summary):
                progress.print("Repeating a run whose tokens were held back as unfinished UTF-8")
            else:
                return {
                    metric: summary[f"{rate}_tokens_per_second"]
                    for metric, rate in self.rates.items()
                }
        raise BenchmarkError(
            f"{url} cached prompts or held tokens back in {_ATTEMPTS} runs in a row"
        )

    def _held_back(self, summary: dict[str, float]) -> bool:
        """Whether the server merged so many tokens into chunks that the decode rate is wrong."""
        chunks_per_token = summary["chunks"] / summary["completion_tokens"]
        return "decode" in self.rates.values() and chunks_per_token < _MIN_CHUNKS_PER_TOKEN


class WorkloadName(StrEnum):
    DECODE = "decode"
    PREFILL = "prefill"
    CLIENTS = "clients"
    PREFIX = "prefix"
    LONG = "long"


# Decoding is timed over the 128 tokens that follow the first.
WORKLOADS = {
    WorkloadName.DECODE: Workload(1, 16, 1 + 128, {Metric.DECODE: "decode"}, rounds=5),
    WorkloadName.PREFILL: Workload(1, 512, 1, {Metric.PREFILL: "prefill"}),
    WorkloadName.CLIENTS: Workload(16, 128, 64, {Metric.CLIENTS: "output"}),
    WorkloadName.PREFIX: Workload(
        16,
        512 + 32,
        32,
        {Metric.SHARED_PREFIX: "output"},
        Capacity(sequences=16, tokens=16384, prompts_recur=True),
        shared_tokens=512,
    ),
    WorkloadName.LONG: Workload(
        1,
        4096,
        1 + 128,
        {Metric.LONG_DECODE: "decode", Metric.LONG_PREFILL: "prefill"},
        Capacity(sequences=1, tokens=8192),
    ),
}


def _run_client(url: str, load: Workload) -> dict[str, float]:
    output = run(
        *(program("text-generation-benchmark"), "--url", url, "--concurrency", load.clients),
        *("--input-tokens", load.input_tokens, "--output-tokens", load.output_tokens),
        *("--shared-tokens", load.shared_tokens),
        *("--requests", 1, "--warmup", 0, "--vocab-size", load.vocab_size, "--json"),
    )
    summary: dict[str, float] = json.loads(output)[0]
    return summary
