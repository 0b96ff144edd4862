"""`--vision-model`: finds the repository that has the model's vision tower."""

from __future__ import annotations

from typing import TYPE_CHECKING

from text_generation_server.checkpoint.repository import Repository
from text_generation_server.cli.commits import Commits
from text_generation_server.cli.second_model import open_second
from text_generation_server.utils.errors import UserError

if TYPE_CHECKING:
    from text_generation_server.checkpoint import Checkpoint
    from text_generation_server.vision.source import VisionSource

NONE = "none"


def open_other(flag: str | None, commits: Commits) -> Repository | None:
    """The repository that the flag names, if it names one."""
    if not flag or flag == NONE:
        return None
    return open_second("--vision-model", flag, commits)


def find_tower(flag: str | None, commits: Commits, checkpoint: Checkpoint) -> VisionSource | str:
    """The source of the tower, or else the reason why there is none."""
    from text_generation_server.vision.source import VisionSource  # It imports torch.

    if flag == NONE:
        return f"the server was started with --vision-model {NONE}; leave that out"
    found = open_other(flag, commits) or checkpoint
    try:
        return VisionSource.open(found.directory, found.tensors)
    except UserError as error:
        return str(error)
