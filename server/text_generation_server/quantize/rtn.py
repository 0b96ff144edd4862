"""Round-to-nearest (RTN) for a whole model. It needs no text, and rounds matrices in parallel."""

from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from text_generation_server.quantize.formats.writer import NamedTensors, Writer
from text_generation_server.quantize.rounding import round_to_nearest
from text_generation_server.quantize.source import SharedInput, SourceModel
from text_generation_server.utils.progress import Progress

RTN_WARNING = (
    "--rtn loses several times as much as calibration does: at 4 bits it changes one top token in "
    "four on SmolLM2-1.7B. Check the result with `evaluate --against`, or drop --rtn"
)
_MAX_WORKERS = 8
"""Each worker holds a few matrices, so this bounds memory."""


def rtn_tensors(source: SourceModel, writer: Writer) -> NamedTensors:
    inputs = [source.head] * writer.quantizes_head + source.shared_inputs
    sizes = [sum(projection.size for projection in shared.projections) for shared in inputs]
    progress = Progress("Quantizing", sum(sizes))
    with _workers() as pool:
        results = pool.map(partial(_encode, source, writer), inputs)
        for size, tensors in zip(sizes, results, strict=True):
            yield from tensors.items()
            progress.advance(size)


def _encode(source: SourceModel, writer: Writer, shared: SharedInput) -> dict[str, Tensor]:
    in_order = torch.arange(shared.projections[0].in_features)
    order = source.input_order(shared) if writer.scaling.reorders_inputs else in_order
    tensors: dict[str, Tensor] = {}
    for projection in shared.projections:
        stored = source.weight(projection).T.contiguous()[order]
        rounded = round_to_nearest(stored, writer.groups(projection), writer.grid_type)
        tensors |= writer.tensors(projection.module, rounded, order)
    return tensors


@contextmanager
def _workers() -> Iterator[Executor]:
    """A pool whose threads each round whole matrices, with torch's intra-op threads turned off.

    Rounding is many small operations, and on a busy machine waiting for all threads after each
    takes several times as long as the work.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    pool = ThreadPoolExecutor(min(threads, _MAX_WORKERS))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)
