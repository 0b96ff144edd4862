"""Makes every check that a start makes, short of reading weights, and goes on after a failure."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from text_generation_server import models
from text_generation_server.checkpoint import Checkpoint, Config, files, multimodal, tokenizer
from text_generation_server.checkpoint.repository import Repository
from text_generation_server.distributed.partition import partition_heads
from text_generation_server.inspection.dry_run import (
    DryBackend,
    DryCheckpoint,
    average_bits,
    load_all_but_blocks,
)
from text_generation_server.inspection.report import Layer, Report
from text_generation_server.models.decoder import Block, Decoder
from text_generation_server.utils.errors import UserError
from text_generation_server.utils.progress import track

_LAYERS_AT_ONCE = 16
"""On the Hub, each matrix's tables are a request to wait for."""

_ROPE_SCALING_KEYS = ("rope_scaling", "rope_parameters")


class _Part(NamedTuple):
    """What loading one layer found."""

    notes: DryCheckpoint
    block: Block | None
    problems: list[str]


def survey(model_id: str, revision: str | None = None) -> Report:
    report, repository = Report(model_id), None
    with _noting(report.problems):
        repository = Repository.peek(model_id, revision)
    if repository is not None:
        report.commit = repository.sha
        _check_settings(repository.directory, report)
        with _noting(report.problems):
            _check_weights(repository, report)
    elif directory := _local(model_id):
        _check_settings(directory, report)
    report.problems = list(dict.fromkeys(report.problems))
    return report


@contextmanager
def _noting(problems: list[str]) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        problems.append(str(error))


def _local(model_id: str) -> Path | None:
    """The model's directory, if it is one with a config."""
    with suppress(RuntimeError, OSError):  # The first is for the home of an unknown user.
        directory = Path(model_id).expanduser().absolute()
        return directory if (directory / files.CONFIG).is_file() else None
    return None


def _check_settings(directory: Path, report: Report) -> None:
    with _noting(report.problems):
        config = multimodal.text_config(Config.read(directory / files.CONFIG))
        report.family = config.model_type
        models.require_supported(config)
    with _noting(report.problems):
        report.tokens = tokenizer.load(directory).get_vocab_size()
    for name in sorted(files.text_files(files.list_names(directory)) - {files.TOKENIZER}):
        if name.endswith(".json"):
            with _noting(report.problems):
                Config.read(directory / name)


def _check_weights(repository: Repository, report: Report) -> None:
    checkpoint = Checkpoint(repository)
    report.format = checkpoint.format_name
    outer = DryCheckpoint(checkpoint)
    model = _describe(outer, report)
    report.warnings = checkpoint.warnings  # They hold only for a supported family.
    layers = range(model.layer_count)
    if len(layers) > (tensors := sum(1 for _ in repository.tensors)):
        raise model.config.invalid("num_hidden_layers", f"less than the {tensors} tensors")

    stopped: list[str] = []
    with _noting(stopped):
        load_all_but_blocks(model)
    with ThreadPoolExecutor(_LAYERS_AT_ONCE) as pool:
        loading = pool.map(partial(_load_layer, model), layers)
        parts = [next(loading) for _ in track("Reading the layers' tables", layers)]
    report.problems += [*outer.problems.values(), *stopped]
    report.problems += [problem for part in parts for problem in part.problems]

    report.layers = list(map(_summarize_layer, parts))
    report.bits_per_weight = average_bits(m for layer in report.layers for m in layer.matrices)
    report.embedding = outer.matrices.get(model.embedding_name)
    report.head = outer.matrices.get(model.head_name, report.embedding if model.is_tied else None)
    blocks = [part.block for part in parts if part.block]
    if stopped or len(blocks) < len(layers):
        return
    _add_needs(blocks, checkpoint, report)
    if not outer.problems and not any(part.problems for part in parts):
        report.weight_bytes = outer.stored_bytes + sum(part.notes.stored_bytes for part in parts)
    report.complete = True
    checkpoint.check_all_read()


def _describe(checkpoint: DryCheckpoint, report: Report) -> Decoder:
    """RoPE's scaling has no bearing on the tensors, so they can be checked without it."""
    with _noting(report.problems):
        model = models.describe_model(checkpoint, DryBackend())
        report.max_positions = model.max_positions
        return model
    config = checkpoint.config
    unscaled = {key: value for key, value in config.values.items() if key not in _ROPE_SCALING_KEYS}
    checkpoint.config = Config(unscaled, config.origin)
    return models.describe_model(checkpoint, DryBackend())


def _load_layer(model: Decoder, layer: int) -> _Part:
    notes, block = DryCheckpoint(model.checkpoint), None
    stopped: list[str] = []
    with _noting(stopped):
        block = replace(model, checkpoint=notes).load_block(layer)
    return _Part(notes, block, [*notes.problems.values(), *stopped])


def _summarize_layer(part: _Part) -> Layer:
    matrices = list(part.notes.matrices.values())
    window = part.block.attention.window if part.block else None
    if part.block is None or part.problems:
        return Layer(average_bits(matrices), None, None, window, matrices)
    reason = part.block.qkv.misalignment
    return Layer(average_bits(matrices), reason is None, reason, window, matrices)


def _add_needs(blocks: list[Block], checkpoint: Checkpoint, report: Report) -> None:
    """The cache's memory, and the numbers of shards."""
    backend = DryBackend("float16")
    block_bytes = sum(backend.kv_block_bytes(block.attention) for block in blocks)
    report.cache_bytes_per_token = block_bytes // backend.block_size

    spec = blocks[0].attention
    for count in range(1, spec.query_heads + 1):
        with suppress(UserError):
            models.require_supported(checkpoint.config, count, checkpoint.is_quantized)
            report.shard_counts.append(count)
            shares = partition_heads(spec.query_heads, spec.kv_heads, count)
            if len({len(share.query) for share in shares}) == 1:
                report.even_shard_counts.append(count)
