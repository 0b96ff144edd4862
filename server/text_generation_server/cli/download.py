"""`download-weights`, which the launcher runs on every node before the shards."""

from typing import Annotated, Literal

import typer
from loguru import logger

from text_generation_server import generic, models
from text_generation_server.checkpoint import Config
from text_generation_server.cli.commits import Commits
from text_generation_server.cli.options import (
    DraftModel,
    JsonOutput,
    LoggerLevel,
    LogLevel,
    LoraAdapters,
    ModelId,
    ModelImpl,
    ModelTask,
    Quantize,
    Revision,
    TrustRemoteCode,
    VisionModel,
    start_logging,
)
from text_generation_server.layers.shard_counts import ShardCounts
from text_generation_server.models import tasks


def download_weights(
    model_id: ModelId,
    revision: Revision = None,
    quantize: Quantize = None,
    model_impl: ModelImpl = None,
    model_task: ModelTask = None,
    lora_adapters: LoraAdapters = None,
    draft_model: DraftModel = None,
    vision_model: VisionModel = None,
    extension: Annotated[
        Literal[".safetensors", ".bin"],
        typer.Option(help="Accepted: safetensors are read if there are any, else .bin files."),
    ] = ".safetensors",
    auto_convert: Annotated[
        bool, typer.Option(help="Accepted: .bin weights are read as they are, unconverted.")
    ] = True,
    merge_lora: Annotated[
        bool, typer.Option("--merge-lora", help="Accepted, but use --lora-adapters.")
    ] = False,
    num_shard: Annotated[
        int, typer.Option(min=1, help="Fail unless the model can be split over this many shards.")
    ] = 1,
    trust_remote_code: TrustRemoteCode = False,
    logger_level: LoggerLevel = LogLevel.INFO,
    json_output: JsonOutput = False,
) -> None:
    """Fetch the files that serving needs, unless they are here already, and check them."""
    start_logging(logger_level, json_output, trust_remote_code)
    from text_generation_server.checkpoint.lora import sources
    from text_generation_server.checkpoint.lora.adapter import Adapter
    from text_generation_server.checkpoint.repository import Repository
    from text_generation_server.cli.draft_model import open_draft, require_same_tokens
    from text_generation_server.cli.vision_model import open_other

    traced: list[Config] = []

    def check(config: Config, quantization: object | None) -> None:
        if (task := tasks.declared_task(config, model_task)) != "generate":
            tasks.describe(config, task)
            tasks.refuse_options(task, num_shard=num_shard > 1)
        elif not generic.is_chosen(config, model_impl):
            ShardCounts(models.describe(config), quantization is not None).require(num_shard)
        elif config not in traced:
            generic.require_tested_transformers(config)
            from text_generation_server.generic.trace import trace  # It is slow to import.

            trace(config)
            generic.refuse_options(config, num_shard, bool(lora_adapters), scales_rope=False)
            traced.append(config)

    commits = Commits()
    # Adapters are small, so fetch them first: a bad one then fails before the long download.
    for name, location, wanted in sources.parse(lora_adapters, model_id):
        adapter = Adapter.open(name, location, commits.pinned(location, wanted))
        commits.record(location, wanted, adapter.sha)
    draft = open_draft(draft_model, commits) if draft_model else None
    repository = Repository.open(model_id, commits.pinned(model_id, revision), quantize, check)
    check(repository.config, repository.quantization)  # Some formats show only in the weights.
    logger.info(f"The files of {model_id} are in {repository.tensors.folder}")
    commits.record(model_id, revision, repository.sha)
    if draft_model and draft:
        require_same_tokens(draft_model, draft.directory, repository.directory)
        commits.record(draft_model, None, draft.sha)
    if vision_model and (tower := open_other(vision_model, commits)):
        commits.record(vision_model, None, tower.sha)
    commits.report()
