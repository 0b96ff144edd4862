"""The commits that a launch is pinned to. `launcher/src/commits.rs` is the other end.

A branch may move in the cache while a server runs. So `download-weights` reports what each revision
resolved to, and the launcher gives that report to every shard that it starts. A shard that is
started during the download, to import torch meanwhile, gets the report on its standard input.
"""

import json
import os
import sys

from text_generation_server.utils import status
from text_generation_server.utils.errors import UserError

_ON_STDIN = "-"


class Commits:
    """The commit of each `ID@REVISION`, for the model and its adapters."""

    def __init__(self) -> None:
        report = os.environ.get("SHARDLINE_COMMITS") or "{}"
        if report == _ON_STDIN and not (report := sys.stdin.readline()):
            raise UserError("The launcher ended before the download did; start it again")
        self._commits: dict[str, str] = json.loads(report)

    def pinned(self, name: str, revision: str | None) -> str | None:
        """The revision to open: the commit if there is one, and otherwise `revision` itself."""
        return self._commits.get(_key(name, revision), revision)

    def record(self, name: str, revision: str | None, commit: str | None) -> None:
        """`commit` is None for a local directory, which cannot be pinned."""
        if commit is not None:
            self._commits[_key(name, revision)] = commit

    def report(self) -> None:
        status.commits(self._commits)


def _key(name: str, revision: str | None) -> str:
    return f"{name}@{revision or 'main'}"
