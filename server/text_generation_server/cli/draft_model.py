"""`--draft-model`: finds the model, and refuses one that cannot draft for the target."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from text_generation_server import models
from text_generation_server.checkpoint import Config, tokenizer
from text_generation_server.checkpoint.repository import Repository
from text_generation_server.cli.commits import Commits
from text_generation_server.cli.second_model import open_second
from text_generation_server.distributed import DistributedInfo
from text_generation_server.utils.errors import UserError

if TYPE_CHECKING:
    from text_generation_server.checkpoint import Checkpoint

# At five bits a draft model's tokens are accepted as often as at eight, and at four they are not.
_ROUNDING = "int5"


def open_draft(model_id: str, commits: Commits) -> Repository:
    return open_second("--draft-model", model_id, commits, _check_layers)


def draft_checkpoint(
    model_id: str, commits: Commits, target: Checkpoint, info: DistributedInfo
) -> Checkpoint:
    """Dense weights are rounded as they load, since a draft model cannot change an answer."""
    from text_generation_server.checkpoint import Checkpoint  # It imports torch.

    repository = open_draft(model_id, commits)
    if info.rank == 0:
        require_same_tokens(model_id, repository.directory, target.directory)
    checkpoint = Checkpoint(repository, _ROUNDING)
    checkpoint.log_warnings()
    return checkpoint


def require_same_tokens(draft_id: str, draft: Path, target: Path) -> None:
    """Added tokens may differ, as they do between a base model and its chat model."""
    if tokenizer.read_sources(draft) == tokenizer.read_sources(target):
        return
    ours, theirs = tokenizer.load(target), tokenizer.load(draft)
    added = ours.get_added_tokens_decoder().keys() | theirs.get_added_tokens_decoder().keys()
    differing = {
        token_id
        for _, token_id in ours.get_vocab().items() ^ theirs.get_vocab().items()
        if token_id not in added
    }
    if differing:
        first = min(differing)
        raise UserError(
            f"--draft-model {draft_id} has another tokenizer than the model: {len(differing)} "
            f"tokens differ, such as {first}, which is {theirs.id_to_token(first)!r} there and "
            f"{ours.id_to_token(first)!r} in the model; choose a small model of the same family"
        )


def _check_layers(config: Config, _: object) -> None:
    if config.model_type not in models.FAMILIES:
        raise UserError(
            f"a draft model must be of a native family, and {config.model_type!r} is not; "
            f"choose one of type {', '.join(models.FAMILIES)}"
        )
    if models.describe(config).state_specs(DistributedInfo()):
        raise UserError(
            f"this {config.model_type} model has recurrent layers, whose state cannot be caught up "
            "from a cached prefix; choose a draft model with attention layers only"
        )
