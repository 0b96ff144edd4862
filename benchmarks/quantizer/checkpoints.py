"""A model's quantized copies, ours and llama.cpp's, made on first use."""

import json
import subprocess
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

import gguf
import psutil
import torch

from benchmarks import host, models, peer
from benchmarks.cache import cached
from benchmarks.commands import Argument, BenchmarkError, last_lines, program, run
from benchmarks.quantizer.digests import digest, file_digest, quantizer_digest
from benchmarks.quantizer.rows import RECIPES, Row, Size

_IMATRIX_OPTIONS = ("--ctx-size", 512, "--batch-size", 512, "--chunks", 32, "--no-ppl")
# llama.cpp would quantize these too, and its error would then not be that of the bits reported.
_DENSE_ENDS = ("--token-embedding-type", "f16", "--output-tensor-type", "f16")
_COST_FILE = "cost.json"
_POLL_SECONDS = 0.1


class Cost(NamedTuple):
    seconds: float
    peak_memory: int
    """Resident bytes."""


class Checkpoints:
    def __init__(self, size: Size, calibration: Path) -> None:
        self.size, self._calibration = size, calibration.absolute()
        self._calibration_digest = file_digest(calibration)
        self._quantizer_digest = quantizer_digest()

    def name(self, row: Row) -> str:
        """The copy's cache entry, whose name changes with anything that would change the copy."""
        if recipe := RECIPES.get(row):
            text = recipe.default and self._calibration_digest
            measurement = recipe.measured and self.name(recipe.measured)
            key = digest(self._quantizer_digest, recipe.options, text, measurement)
            return f"quantizer/{self.size}/{row}-{key}"
        key = digest(self._imatrix_name(), _DENSE_ENDS)
        return f"quantizer/{self.size}/{row}-{key}.gguf"

    def original(self) -> Path:
        return models.smollm2(self.size)

    def quantized(self, row: Row) -> Path:
        make = self._quantize if row in RECIPES else self._quantize_with_llama_cpp
        return cached(self.name(row), partial(make, row))

    def cost(self, row: Row) -> Cost:
        """What the quantize command took, for a row of ours."""
        return Cost(*json.loads((self.quantized(row) / _COST_FILE).read_text()))

    def _quantize(self, row: Row, output: Path) -> None:
        recipe = RECIPES[row]
        command: list[Argument] = [program("text-generation-server"), "quantize"]
        command += [self.original(), output, *recipe.options.split()]
        if recipe.default:
            command += ["--calibration", self._calibration]
        if recipe.measured:
            command += ["--measurement", self.quantized(recipe.measured) / "measurement.json"]
        if quantizer_digest() != self._quantizer_digest:
            raise BenchmarkError("The quantizer's source changed during this run; start it again")
        cost = run_measured(*command)
        (output / _COST_FILE).write_text(json.dumps(cost))

    def _quantize_with_llama_cpp(self, row: Row, output: Path) -> None:
        imatrix = cached(self._imatrix_name(), self._write_imatrix)
        peer.quantize(models.f16_gguf(self.size), row, output, "--imatrix", imatrix, *_DENSE_ENDS)

    def _imatrix_name(self) -> str:
        key = digest(peer.VERSION, self._calibration_digest, _IMATRIX_OPTIONS)
        return f"quantizer/{self.size}/imatrix-{key}.gguf"

    def _write_imatrix(self, output: Path) -> None:
        run(
            *(peer.binary("llama-imatrix"), "--model", models.f16_gguf(self.size)),
            *("--file", self._calibration, "--output", output, *_IMATRIX_OPTIONS),
            *("--threads", torch.get_num_threads()),
        )


def ggml_types(path: Path) -> dict[str, float]:
    """The share of the blocks' matrix weights that each type holds, from the largest down."""
    weights: Counter[str] = Counter()
    for tensor in gguf.GGUFReader(path).tensors:
        if tensor.name.startswith("blk.") and len(tensor.shape) > 1:
            weights[tensor.tensor_type.name] += int(tensor.n_elements)
    return {name: count / weights.total() for name, count in weights.most_common()}


def run_measured(*command: Argument) -> Cost:
    """Runs a command that must succeed.

    The peak is polled, because the one that `wait4` reports starts from this process's own.
    """
    words, started, peak = [str(word) for word in command], time.monotonic(), 0
    with TemporaryFile() as log, psutil.Popen(words, stdout=log, stderr=subprocess.STDOUT) as child:
        try:
            while child.poll() is None:
                with suppress(ValueError):  # A process that has just exited lists no memory.
                    peak = host.peak_memory(child)
                time.sleep(_POLL_SECONDS)
        except BaseException:
            child.kill()
            raise
        if child.returncode != 0:
            log.seek(0)
            output = last_lines(log.read().decode(errors="replace"))
            raise BenchmarkError(f"`{' '.join(words)}` exited with {child.returncode}:\n{output}")
    return Cost(time.monotonic() - started, peak)
