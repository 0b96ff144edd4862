"""`python -m benchmarks.cuda.sweep`: each matrix of Qwen2-7B, by kernel and number of tokens."""

import math
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from itertools import pairwise
from statistics import median
from typing import NamedTuple, cast

import torch
from torch import Tensor

from benchmarks.commands import BenchmarkError, progress, run_app
from benchmarks.cuda import checkpoints, cli, formats, top_p
from benchmarks.cuda.setups import QWEN2_7B, TINY, Setup
from text_generation_server.backends import BackendOptions, create_backend
from text_generation_server.backends.base import Backend
from text_generation_server.backends.cuda.deferred import Pending
from text_generation_server.backends.cuda.operand import Operand, OperandFormat
from text_generation_server.backends.device import DeviceBackend
from text_generation_server.backends.specs import LinearWeights
from text_generation_server.checkpoint import Checkpoint
from text_generation_server.weights.base import concat_refusal

TOKEN_COUNTS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
LAYER_MATRICES = ("qkv", "o", "gate and up", "down")

_SUMMARY_TOKEN_COUNTS = (1, 32)
_L2_MULTIPLE = 4
"""Between two reads of a weight, this many times the size of the L2 cache is read."""
_MAX_COPIES = 128
"""Only the tiny model would need more."""
_TIMED_REPLAYS = 25


class Matrix(NamedTuple):
    """The projections that read one input, which a pass multiplies in one call."""

    name: str
    weights: LinearWeights
    stored_bytes: int


@dataclass(frozen=True)
class Timing:
    kernel: str
    matrix: str
    tokens: int
    stored_bytes: int
    microseconds: float

    @property
    def gigabytes_per_second(self) -> float:
        return self.stored_bytes / self.microseconds / 1000

    def __str__(self) -> str:
        return f"{self.microseconds:.1f} us, {self.gigabytes_per_second:.0f} GB/s"


def sweep(tiny: cli.Tiny = False, json: cli.JsonFile = None, prepare: cli.Prepare = False) -> None:
    """Time the quantized matrices of Qwen2-7B at 1 to 256 tokens, beside exllamav2's kernel."""
    setup, device = TINY if tiny else QWEN2_7B, cli.choose_device(tiny)
    # The default dtype is what we serve with. exllamav2 has only float16.
    kernels = [("triton", None), ("exllamav2", "float16"), ("triton", "float16")]
    notes = [cli.TINY_WARNING] if tiny else []
    if prepare or not (find_spec("exllamav2") and torch.cuda.is_available()):
        del kernels[1]
        notes.append("exllamav2 was not measured: it must be installed, and needs a GPU")
    token_counts = _SUMMARY_TOKEN_COUNTS if tiny else TOKEN_COUNTS
    matrices, other_formats = list(read_matrices(setup)), list(down_in_other_formats(setup))

    timings: list[Timing] = []
    failures: list[str] = []

    def save() -> None:
        if json and not prepare:
            rows = [asdict(t) | {"gigabytes_per_second": t.gigabytes_per_second} for t in timings]
            figures = {"device": device, "notes": notes, "failures": failures, "timings": rows}
            cli.save(json, figures, summarize(timings))

    for kernel, dtype in kernels:
        backend = create_backend(BackendOptions("cuda", matrix_kernel=kernel, dtype=dtype))
        label = f"{kernel} {backend.dtype}"
        # Each format has binaries of its own, so the others run in the default dtype alone.
        for matrix in matrices if dtype else matrices + other_formats:
            progress.print(f"{'Compiling' if prepare else 'Timing'} {matrix.name} with {label}")
            try:
                for tokens, microseconds in measure(backend, matrix, token_counts, prepare):
                    timings.append(
                        Timing(label, matrix.name, tokens, matrix.stored_bytes, microseconds)
                    )
            except Exception:  # One kernel's refusal or fault keeps the other figures.
                traceback.print_exc()
                failures.append(f"{label} on {matrix.name}")
            save()
    if not prepare:
        notes += _time_top_p(setup)
        save()
        _show([f"{setup.name} on {device}", *notes], [*timings, *layer_totals(timings)])
    if failures:
        raise BenchmarkError(f"These failed, for the causes above: {'; '.join(failures)}")


def read_matrices(setup: Setup) -> Iterator[Matrix]:
    """The middle layer's matrices and the head, from the checkpoint that the benchmark serves."""
    checkpoint, layers = (
        Checkpoint.open(str(checkpoints.exl2(setup))),
        setup.shape.num_hidden_layers,
    )
    chosen = (
        it for it in checkpoints.projections(setup.shape) if it[0].layer in (layers // 2, layers)
    )
    for name, projections in zip([*LAYER_MATRICES, "head"], chosen, strict=True):
        weights = [checkpoint.matrix(p.module, p.in_features, p.out_features) for p in projections]
        if len(weights) > 1 and not concat_refusal(weights):  # The server joins them too.
            weights = [weights[0].concat(weights[1:])]
        prefixes = tuple(f"{projection.module}.q_" for projection in projections)
        tensors = checkpoint.tensors
        size = sum(tensors.header(key).nbytes for key in tensors if key.startswith(prefixes))
        yield Matrix(name, LinearWeights(weights), size)


def down_in_other_formats(setup: Setup) -> Iterator[Matrix]:
    shape = setup.shape
    for name, weight, size in formats.random_matrices(shape.intermediate_size, shape.hidden_size):
        yield Matrix(f"down in {name}", LinearWeights([weight]), size)


def layer_totals(timings: Sequence[Timing]) -> Iterator[Timing]:
    """The sum over a layer's matrices, wherever a kernel ran all of them."""
    parts: dict[tuple[str, int], list[Timing]] = {}
    for timing in timings:
        if timing.matrix in LAYER_MATRICES:
            parts.setdefault((timing.kernel, timing.tokens), []).append(timing)
    for (kernel, tokens), layer in parts.items():
        if len(layer) == len(LAYER_MATRICES):
            size, total = sum(t.stored_bytes for t in layer), sum(t.microseconds for t in layer)
            yield Timing(kernel, "a layer", tokens, size, total)


def summarize(timings: Sequence[Timing]) -> list[str]:
    totals = [total for total in layer_totals(timings) if total.tokens in _SUMMARY_TOKEN_COUNTS]
    totals.sort(key=lambda total: total.tokens)
    return [f"a layer at batch {total.tokens}, {total.kernel}: {total}" for total in totals]


def measure(
    backend: Backend, matrix: Matrix, token_counts: Sequence[int], only_compile: bool
) -> Iterator[tuple[int, float]]:
    """Yields each number of tokens, with the microseconds of one multiplication."""
    on_gpu = torch.cuda.is_available()
    copies = 1
    if on_gpu and not only_compile:
        # A real pass finds no weight in L2. Each call of `linear` puts a new copy on the device.
        l2_bytes = torch.cuda.get_device_properties().L2_cache_size
        copies = min(math.ceil(_L2_MULTIPLE * l2_bytes / matrix.stored_bytes), _MAX_COPIES)
    operations = [backend.linear(matrix.weights) for _ in range(copies)]
    inputs, dtype = matrix.weights.matrices[0].in_features, getattr(torch, backend.dtype)
    for tokens in token_counts:
        x = torch.randn(tokens, inputs, dtype=dtype, device="cuda" if on_gpu else "cpu")
        if matrix.name != "o":
            x = _already_written(x)

        def run(x: Tensor = x) -> None:
            for operation in operations:
                operation(x)

        if only_compile:
            run()
        else:
            yield tokens, (_replay_seconds(run) if on_gpu else _wall_seconds(run)) * 1e6 / copies


def _already_written(x: Tensor) -> Tensor:
    """In a pass, a norm or an activation writes each GEMM's operand but the one after attention."""
    written: list[Operand] = []

    def write(form: OperandFormat | None) -> Operand:
        if not written:
            written.append(Operand(x, None) if form is None else form.convert(x))
        return written[0]

    return cast(Tensor, Pending(write, len(x)))


def _time_top_p(setup: Setup) -> list[str]:
    backend = cast(DeviceBackend, create_backend(BackendOptions("cuda")))
    timings = top_p.measure(backend, setup.shape.vocab_size, _SUMMARY_TOKEN_COUNTS)
    return [f"top-p at batch {size}, by {way}: {us:.0f} us" for way, size, us in timings]


def _replay_seconds(run: Callable[[], None]) -> float:
    """A CUDA graph leaves out the host's time, which exceeds that of a small matrix."""
    run()  # Whatever compiles or tunes itself does so outside the capture.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    # All replays are queued before any wait, so the GPU never idles between two events.
    events = []
    for _ in range(2 * _TIMED_REPLAYS + 1):
        graph.replay()
        events.append(torch.cuda.Event(enable_timing=True))  # type: ignore[no-untyped-call]
        events[-1].record()
    torch.cuda.synchronize()
    timed = events[_TIMED_REPLAYS:]  # The replays before these raise the clocks.
    return float(median(start.elapsed_time(end) for start, end in pairwise(timed))) / 1000


def _wall_seconds(run: Callable[[], None]) -> float:
    started = time.perf_counter()
    run()
    return time.perf_counter() - started


def _show(heading: Sequence[str], timings: Sequence[Timing]) -> None:
    kernels = list(dict.fromkeys(timing.kernel for timing in timings))
    rows: dict[tuple[str, int], dict[str, str]] = {}
    for timing in timings:
        rows.setdefault((timing.matrix, timing.tokens), {})[timing.kernel] = str(timing)
    table = cli.table("Matrix", "Tokens", *kernels)
    for (matrix, tokens), cells in rows.items():
        table.add_row(matrix, str(tokens), *(cells.get(kernel, "-") for kernel in kernels))
    cli.console().print(*heading, table, sep="\n")


if __name__ == "__main__":
    run_app(sweep)
