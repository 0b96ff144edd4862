"""Makes every check that a start makes, short of reading weights, and goes on after a failure."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from text_generation_server import generic, models
from text_generation_server.checkpoint import Checkpoint, Config, files, multimodal, tokenizer
from text_generation_server.checkpoint.pooling import read_pooling
from text_generation_server.checkpoint.repository import Repository
from text_generation_server.distributed import DistributedInfo
from text_generation_server.inspection.caches import report_caches
from text_generation_server.inspection.encoder import report_encoder
from text_generation_server.inspection.mtp import report_mtp
from text_generation_server.inspection.report import LayerReport, Report, average_bits
from text_generation_server.inspection.sizes import weight_sizes
from text_generation_server.inspection.tensors import TensorChecks, skip_faulty
from text_generation_server.layers import (
    Attention,
    Block,
    GatedDeltaNet,
    LatentAttention,
    ShortConv,
    rope_scaling,
)
from text_generation_server.layers.attention_variants import SharedKvAttention
from text_generation_server.layers.encoder import Encoder
from text_generation_server.layers.shard_counts import ShardCounts
from text_generation_server.models import tasks
from text_generation_server.utils.errors import UserError
from text_generation_server.utils.progress import track

_LAYERS_AT_ONCE = 16
"""Layers are checked in parallel, since on the Hub each small tensor takes a request."""

_MIXERS = {
    SharedKvAttention: "shared_kv_attention",
    Attention: "attention",
    LatentAttention: "latent_attention",
    GatedDeltaNet: "gated_delta_net",
    ShortConv: "short_convolution",
}
"""Their names in the report. A class comes before its base."""


def inspect_checkpoint(model_id: str, revision: str | None = None) -> Report:
    report, repository = Report(model_id), None
    with _noting(report.problems):
        repository = Repository.open(model_id, revision, download=False)
    if repository is not None:
        report.commit = repository.sha
        _check_settings(repository.directory, report, has_weights=True)
        with _noting(report.problems):
            _check_weights(repository, report)
    elif directory := _local(model_id):
        _check_settings(directory, report, has_weights=False)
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
    with suppress(RuntimeError, OSError):  # `~unknown_user` raises RuntimeError.
        directory = Path(model_id).expanduser().absolute()
        return directory if (directory / files.CONFIG).is_file() else None
    return None


def _check_settings(directory: Path, report: Report, has_weights: bool) -> None:
    with _noting(report.problems):
        config = multimodal.text_config(Config.read(directory / files.CONFIG))
        report.family = config.model_type
        if tasks.is_encoder(config):
            tasks.describe(config, tasks.declared_task(config, None))
        elif not generic.is_chosen(config):
            models.describe(config)
        elif not has_weights:  # `_check_weights` traces the model otherwise.
            from text_generation_server.generic.trace import trace  # It is slow to import.

            trace(config)
    with _noting(report.problems):
        report.tokens = tokenizer.load(directory).get_vocab_size()
    for name in sorted(files.text_files(files.list_names(directory)) - {files.TOKENIZER}):
        if name.endswith(".json"):
            with _noting(report.problems):
                Config.read(directory / name)


def _check_weights(repository: Repository, report: Report) -> None:
    checkpoint = Checkpoint(repository)
    report.format = checkpoint.format_name
    report.task = task = tasks.choose_task(checkpoint, None)
    if task != "generate":
        with _noting(report.problems):
            read_pooling(checkpoint.directory)
        if isinstance(tree := tasks.describe(checkpoint.config, task), Encoder):
            report_encoder(tree, checkpoint, report)
            return
    if generic.is_chosen(checkpoint.config):
        generic.require_tested_transformers(checkpoint.config)
        from text_generation_server.inspection.generic import report_generic  # It is slow too.

        report_generic(checkpoint, report)
        return
    warnings = list(checkpoint.warnings)
    decoder = models.describe(checkpoint.config, warnings.append)
    report.warnings = warnings  # Set only once the family is known to be supported.
    if task != "generate":
        decoder = tasks.without_head(decoder, checkpoint)
    if head := decoder.fit(checkpoint, compare_head=False, with_mtp=True).mtp:
        report_mtp(head, checkpoint, report)
    decoder = decoder.fit(checkpoint, compare_head=False)
    with _noting(report.problems):
        for rope in decoder.ropes:
            rope_scaling.check(rope)
        report.max_positions = decoder.max_positions
    tensors = list(checkpoint.tensors)
    if len(decoder.blocks) > len(tensors):  # One problem says more than thousands would.
        raise UserError(
            f"{checkpoint.config.origin} describes {len(decoder.blocks)} layers, but the weights "
            f"have only {len(tensors)} tensors; check that it belongs to them"
        )
    alone = DistributedInfo()
    report.shard_counts, report.even_shard_counts = [1], [1]
    if task == "generate":
        caches, states = decoder.cache_specs(alone), decoder.state_specs(alone)
        report_caches(caches.values(), states.values(), report)
        counts = ShardCounts(decoder, checkpoint.is_quantized)
        report.shard_counts, report.even_shard_counts = list(range(1, counts.most + 1)), counts.even

    outside = TensorChecks(checkpoint)
    outside.check_outside_blocks(decoder)
    report.embedding = outside.matrices.get(decoder.embedding.name)
    tied = report.embedding if decoder.is_tied else None
    if task == "generate":
        report.head = outside.matrices.get(decoder.head.name, tied)
    if per_layer := decoder.per_layer_embedding:
        report.per_layer_embedding = outside.matrices.get(per_layer.table.name)
    problems = outside.problems
    with ThreadPoolExecutor(_LAYERS_AT_ONCE) as pool:
        results = pool.map(partial(_check_block, checkpoint), decoder.blocks)
        for _ in track("Reading the layers' tables", decoder.blocks):
            layer, found = next(results)
            report.layers.append(layer)
            problems |= found
    report.bits_per_weight = average_bits(m for layer in report.layers for m in layer.matrices)
    report.problems += problems.values()
    skip_faulty(checkpoint, problems)
    if not problems:
        report.weight_bytes = weight_sizes(checkpoint).stored_bytes
    report.complete = True
    checkpoint.check_all_read()


def _check_block(checkpoint: Checkpoint, block: Block) -> tuple[LayerReport, dict[str, str]]:
    checks, mixer = TensorChecks(checkpoint), block.attention.body
    checks.check(block)
    matrices = list(checks.matrices.values())
    reason = None if checks.problems else checks.concat_refusal(mixer.in_proj)
    is_fused = None if checks.problems else reason is None
    window = mixer.spec.window if isinstance(mixer, Attention) else None
    kind = next(name for kind, name in _MIXERS.items() if isinstance(mixer, kind))
    layer = LayerReport(average_bits(matrices), is_fused, reason, window, matrices, kind)
    return layer, checks.problems
