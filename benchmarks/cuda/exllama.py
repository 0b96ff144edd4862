"""exllamav2's dynamic generator, called directly: its figures include no HTTP, while ours do."""

import multiprocessing
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks.commands import BenchmarkError, last_lines
from benchmarks.cuda.results import Result, measure_rounds
from benchmarks.cuda.setups import Load, Setup
from benchmarks.workloads import Workload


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
    generator = _Generator(checkpoint, setup)
    loads, notes = list(Load), [f"version {generator.version}"]
    if not generator.paged:
        # Serving the streams one after another would flatter us.
        loads.remove(Load.STREAMS)
        notes.append(
            "without flash-attn it cannot batch, so its streams are not measured, and its "
            "attention is slower than it could be"
        )
    return Result(engine, measure_rounds(setup, loads, rounds, generator.rate), notes)


class _Generator:
    """Uses the library's default settings, and a float16 KV cache as large as ours."""

    def __init__(self, checkpoint: Path, setup: Setup) -> None:
        library = import_module("exllamav2")  # It has no types, and may compile on import.
        self._api = import_module("exllamav2.generator")
        self.version: str = library.__version__
        self.paged: bool = import_module("exllamav2.attn").has_flash_attn_with_paged

        config = library.ExLlamaV2Config(str(checkpoint))
        config.max_seq_len = setup.capacity.tokens
        model = library.ExLlamaV2(config)
        model.load()
        self._generator = self._api.ExLlamaV2DynamicGenerator(
            model,
            library.ExLlamaV2Cache(model),
            library.ExLlamaV2Tokenizer(config),
            max_batch_size=setup.capacity.sequences if self.paged else 1,
            paged=self.paged,
        )

    def rate(self, workload: Workload) -> float:
        """The workload's rate, as `text-generation-benchmark` defines it."""
        replies = self._arrivals(workload)
        tokens = sum(map(len, replies))
        if tokens != workload.clients * workload.output_tokens:
            raise BenchmarkError(f"exllamav2 made {tokens} tokens for {workload}")
        (name,) = workload.rates.values()
        if name == "prefill":
            return len(replies) * workload.input_tokens / sum(times[0] for times in replies)
        if name == "decode":
            return (tokens - len(replies)) / sum(times[-1] - times[0] for times in replies)
        return tokens / max(times[-1] for times in replies)

    def _arrivals(self, workload: Workload) -> list[list[float]]:
        """For each client, the seconds from the start to each of its tokens."""
        jobs = [
            self._api.ExLlamaV2DynamicJob(
                # Random ids miss its prefix cache, and no stop condition ends a job early.
                torch.randint(workload.vocab_size, (1, workload.input_tokens)),
                max_new_tokens=workload.output_tokens,
                gen_settings=self._api.ExLlamaV2Sampler.Settings.greedy(),
            )
            for _ in range(workload.clients)
        ]
        replies: list[list[float]] = [[] for _ in jobs]
        started = time.perf_counter()
        self._generator.enqueue(jobs)
        while self._generator.num_remaining_jobs():
            self._generator.iterate()  # It samples on the host, so the GPU has finished.
            elapsed = time.perf_counter() - started
            for job, times in zip(jobs, replies, strict=True):
                times += [elapsed] * (job.new_tokens - len(times))
        return replies
