"""Opens a repository that a flag names beside `--model-id`."""

import os

from text_generation_server.checkpoint.repository import Precheck, Repository
from text_generation_server.cli.commits import Commits
from text_generation_server.utils.errors import UserError


def open_second(
    flag: str, model_id: str, commits: Commits, precheck: Precheck | None = None
) -> Repository:
    """An error begins with the flag, so that it is not taken for the main model's."""
    if os.environ.get("WEIGHTS_CACHE_OVERRIDE"):
        raise UserError(
            "WEIGHTS_CACHE_OVERRIDE holds the weights of one model, so it cannot be used with "
            f"{flag}; unset it, and name a directory for each model"
        )
    try:
        return Repository.open(model_id, commits.pinned(model_id, None), precheck=precheck)
    except UserError as error:
        raise UserError(f"{flag} {model_id}: {error}") from error
