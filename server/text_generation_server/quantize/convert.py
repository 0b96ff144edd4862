"""The conversion of a whole model: check everything, then stream its tensors through a writer."""

import shutil
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from loguru import logger
from torch import Tensor

from text_generation_server.checkpoint import files
from text_generation_server.logs import Progress
from text_generation_server.quantize.formats.awq import AwqWriter
from text_generation_server.quantize.formats.exl2 import Exl2Writer
from text_generation_server.quantize.formats.gptq import GptqWriter
from text_generation_server.quantize.formats.writer import Writer
from text_generation_server.quantize.options import FormatName, Options
from text_generation_server.quantize.output import require_absent, staged, write_json, write_weights
from text_generation_server.quantize.source import SharedInput, SourceModel

_WRITERS: dict[FormatName, type[Writer]] = {
    FormatName.EXL2: Exl2Writer,
    FormatName.GPTQ: GptqWriter,
    FormatName.AWQ: AwqWriter,
}
_MAX_WORKERS = 8
"""Each holds a few matrices, so this bounds memory."""


def convert(model_id: str, revision: str | None, output: Path, options: Options) -> None:
    """Writes a copy of a dense model, rounded to nearest, as the new directory `output`."""
    require_absent(output)
    writer_type = _WRITERS[options.format]
    writer_type.check(options)
    source = SourceModel.open(model_id, revision)
    writer = writer_type(options, source)
    logger.info(f"Quantizing {model_id} to {writer.description}")
    with staged(output) as directory, _workers() as pool:
        write_json(directory / files.CONFIG, _config(source, writer))
        if writer.settings_file is not None:
            write_json(directory / writer.settings_file, writer.settings)
        present = files.list_names(source.directory)
        for name in files.text_files(present) | present.intersection(files.OLDER_TOKENIZER_FILES):
            (directory / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(source.directory / name, directory / name)
        tensors = _tensors(source, writer, pool)
        write_weights(directory, tensors, writer.stem, writer.for_transformers)
    logger.info(f"Wrote {output}")


def _config(source: SourceModel, writer: Writer) -> dict[str, Any]:
    config = {**source.config.values, "quantization_config": writer.settings}
    return config | {
        key: "float16" for key in ("torch_dtype", "dtype") if config.get(key) == "float32"
    }


def _tensors(source: SourceModel, writer: Writer, pool: Executor) -> Iterator[tuple[str, Tensor]]:
    inputs = [source.head, *source.decoder] if writer.quantizes_head else source.decoder
    projections = [projection for shared in inputs for projection in shared.projections]
    biases = {f"{projection.module}.bias" for projection in projections}
    for name in source.names_besides(projections):
        tensor = source.read(name)
        keep = tensor.dtype == torch.bfloat16 and writer.keeps_bfloat16 and name not in biases
        yield name, tensor if keep else tensor.half()
    yield from writer.placeholders().items()

    progress = Progress("Quantizing", sum(projection.size for projection in projections))
    results = pool.map(partial(_encode, source, writer), inputs)
    for shared, tensors in zip(inputs, results, strict=True):
        yield from tensors.items()
        progress.advance(sum(projection.size for projection in shared.projections))


def _encode(source: SourceModel, writer: Writer, shared: SharedInput) -> dict[str, Tensor]:
    weights = [source.read(projection.weight_name) for projection in shared.projections]
    order = source.input_order(shared, weights) if writer.reorders_inputs else None
    return {
        f"{projection.module}.{part}": tensor
        for projection, weight in zip(shared.projections, weights, strict=True)
        for part, tensor in writer.encode(projection, weight.T.contiguous(), order).items()
    }


@contextmanager
def _workers() -> Iterator[Executor]:
    """Threads that each take whole matrices, in place of torch's, which share every operation.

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
