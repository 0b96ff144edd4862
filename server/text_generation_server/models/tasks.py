"""What a checkpoint is served for, and the trees of the models that embed or rerank."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Literal

from loguru import logger

from text_generation_server import models
from text_generation_server.checkpoint import Config, files
from text_generation_server.checkpoint.defaults import with_defaults
from text_generation_server.distributed import DistributedInfo
from text_generation_server.layers import Decoder
from text_generation_server.layers.attention_variants import SharedKvAttention
from text_generation_server.layers.encoder import Encoder
from text_generation_server.models import bert
from text_generation_server.utils.errors import UserError

if TYPE_CHECKING:
    from text_generation_server.checkpoint import Checkpoint

Task = Literal["generate", "embed", "rerank"]

# The keys are `model_type`s. The second argument asks for the classifier.
ENCODERS: dict[str, Callable[[Config, bool], Encoder]] = {
    "bert": bert.bert,
    "camembert": bert.roberta,
    "roberta": bert.roberta,
    "xlm-roberta": bert.roberta,
}


def is_encoder(config: Config) -> bool:
    return config.model_type in ENCODERS and not config.flag("is_decoder", False)


def declared_task(config: Config, flag: str | None) -> Task:
    """The task as far as the config and `--model-task` tell. `choose_task` has the last word."""
    if not is_encoder(config):
        return "embed" if flag == "embed" else "generate"
    if flag == "generate":
        raise UserError(
            f"A {config.model_type} encoder cannot generate; leave --model-task out to embed or "
            "rerank with it, or serve a causal language model"
        )
    classes = config.texts("architectures") or []
    classifies = any(name.endswith("ForSequenceClassification") for name in classes)
    return "rerank" if classifies and flag != "embed" else "embed"


def choose_task(checkpoint: Checkpoint, flag: str | None) -> Task:
    """A decoder embeds unasked only if it was saved as a base model, and so could not generate."""
    config, task = checkpoint.config, declared_task(checkpoint.config, flag)
    is_open = task == "generate" and flag != "generate" and config.model_type in models.FAMILIES
    if not (is_open and (checkpoint.directory / files.MODULES).exists()):
        return task
    if _missing_prefix(models.describe(config), checkpoint):
        return "embed"
    logger.info(f"The model has {files.MODULES}, so --model-task embed would serve embeddings")
    return task


def describe(config: Config, task: Task) -> Encoder | Decoder:
    """The tree of a model that embeds or reranks. Raises if it cannot."""
    if is_encoder(config):
        labels = config.section("id2label")
        count = len(labels.values) if labels else config.size("num_labels", 2)
        if task == "rerank" and count != 1:
            raise UserError(
                f"{config.origin} describes a classifier with {count} labels, but a reranker has "
                "one; serve a cross-encoder, or embed with --model-task embed"
            )
        return ENCODERS[config.model_type](with_defaults(config, tuple(ENCODERS)), task == "rerank")
    if config.model_type not in models.FAMILIES:
        raise UserError(
            f"The architecture {config.model_type!r} cannot embed here; use a model of type "
            f"{', '.join(ENCODERS)}, or a decoder of a native family such as qwen3"
        )
    decoder = models.describe(config)
    if decoder.state_specs(DistributedInfo()) or any(decoder.walk(SharedKvAttention)):
        raise UserError(
            f"This {config.model_type} model has recurrent layers or shares a KV cache between "
            "layers, and so cannot embed here; use a decoder with plain attention, such as qwen3"
        )
    return decoder


def without_head(decoder: Decoder, checkpoint: Checkpoint) -> Decoder:
    """Names the tensors as a causal model's, and leaves out any head. The result needs none."""
    prefix, head = _missing_prefix(decoder, checkpoint), f"{decoder.head.name}."
    checkpoint.tensors.rename(lambda name: None if name.startswith(head) else prefix + name)
    return replace(decoder, is_tied=True)


def refuse_options(task: Task, **is_given: bool) -> None:
    """The keywords are the flags that only a model that generates can use."""
    for name in filter(is_given.get, is_given):
        flag = f"--{name.replace('_', '-')}"
        remedy = "set it to 1" if name == "num_shard" else "leave it out"
        raise UserError(f"{flag} cannot be used to {task}; {remedy}")


def _missing_prefix(decoder: Decoder, checkpoint: Checkpoint) -> str:
    """What a causal model's class puts before the names of its base model, if they lack that."""
    prefix, _, table = decoder.embedding.name.partition(".")
    return f"{prefix}." if checkpoint.has_matrix(table) else ""
