"""exllamav2, called directly: its figures include no HTTP, while ours do."""

import multiprocessing
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from benchmarks.commands import BenchmarkError, last_lines
from benchmarks.cuda.results import Result, measure_rounds
from benchmarks.cuda.setups import Load, Setup
from benchmarks.workloads import Workload

Arrivals = list[list[float]]
"""For each client, the seconds from the start to each of its tokens."""

Generate = Callable[[Workload], Arrivals]


def measure(engine: str, checkpoint: Path, setup: Setup, rounds: int) -> Result:
    if find_spec("exllamav2") is None:
        return Result(engine, notes=["not installed, so not measured; see docs/gpu-benchmark.md"])
    if not torch.cuda.is_available():
        return Result(engine, notes=["needs a GPU, so not measured"])
    # A child process returns all of the GPU's memory when it ends, and contains any crash.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        try:
            return process.submit(_measure_here, engine, checkpoint, setup, rounds).result()
        except Exception:
            raise BenchmarkError(last_lines(traceback.format_exc())) from None


def _measure_here(engine: str, checkpoint: Path, setup: Setup, rounds: int) -> Result:
    """Uses the library's default settings, and a float16 KV cache."""
    library = import_module("exllamav2")  # It has no types, and may compile on import.
    config = library.ExLlamaV2Config(str(checkpoint))
    config.max_seq_len = setup.capacity.tokens
    model = library.ExLlamaV2(config)
    model.load()

    generate: Generate
    if import_module("exllamav2.attn").has_flash_attn_with_paged:
        note, generate = "its dynamic generator", _Generator(library, model, setup)
    else:
        note = (
            "its plain batched forward pass, with torch's attention and no sampler, because its "
            "generator cannot batch without flash-attn"
        )
        generate = partial(forward_batch, library, model)
    rates = measure_rounds(setup, Load, rounds, lambda load: rate(load, generate(load)))
    return Result(engine, rates, [f"version {library.__version__}, through {note}"])


def rate(workload: Workload, replies: Arrivals) -> float:
    """The workload's rate, as `text-generation-benchmark` defines it."""
    tokens = sum(map(len, replies))
    if tokens != workload.clients * workload.output_tokens:
        raise BenchmarkError(f"exllamav2 made {tokens} tokens for {workload}")
    (name,) = workload.rates.values()
    if name == "prefill":
        return len(replies) * workload.input_tokens / sum(times[0] for times in replies)
    if name == "decode":
        return (tokens - len(replies)) / sum(times[-1] - times[0] for times in replies)
    return tokens / max(times[-1] for times in replies)


def forward_batch(library: Any, model: Any, workload: Workload) -> Arrivals:
    """Decodes greedily, with every client in one batch from the first token to the last."""
    length = workload.input_tokens + workload.output_tokens
    cache = library.ExLlamaV2Cache(model, batch_size=workload.clients, max_seq_len=length)
    ids = torch.randint(workload.vocab_size, (workload.clients, workload.input_tokens))
    times, started = [], time.perf_counter()
    model.forward(ids[:, :-1], cache, preprocess_only=True)  # Its generators prefill this way too.
    for _ in range(workload.output_tokens):
        logits = model.forward(ids[:, -1:], cache)
        # Its embedding table is on the host. The copy waits until the GPU has finished.
        ids = logits.argmax(dim=-1).cpu()
        times.append(time.perf_counter() - started)
    return [times] * workload.clients


class _Generator:
    """The dynamic generator, with a paged KV cache as large as ours."""

    def __init__(self, library: Any, model: Any, setup: Setup) -> None:
        self._api = import_module("exllamav2.generator")
        self._generator = self._api.ExLlamaV2DynamicGenerator(
            model,
            library.ExLlamaV2Cache(model),
            library.ExLlamaV2Tokenizer(model.config),
            max_batch_size=setup.capacity.sequences,
        )

    def __call__(self, workload: Workload) -> Arrivals:
        jobs = [
            self._api.ExLlamaV2DynamicJob(
                # Random ids miss its prefix cache, and no stop condition ends a job early.
                torch.randint(workload.vocab_size, (1, workload.input_tokens)),
                max_new_tokens=workload.output_tokens,
                gen_settings=self._api.ExLlamaV2Sampler.Settings.greedy(),
            )
            for _ in range(workload.clients)
        ]
        replies: Arrivals = [[] for _ in jobs]
        started = time.perf_counter()
        self._generator.enqueue(jobs)
        while self._generator.num_remaining_jobs():
            self._generator.iterate()  # It samples on the host, so the GPU has finished.
            elapsed = time.perf_counter() - started
            for job, times in zip(jobs, replies, strict=True):
                times += [elapsed] * (job.new_tokens - len(times))
        return replies
