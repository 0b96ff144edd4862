"""Reports to the launcher on the status pipe. `common/src/status.rs` defines the messages."""

import json
import os
from collections.abc import Mapping

# The variable is removed, because a subprocess would inherit it without the descriptor.
_FD = os.environ.pop("SHARDLINE_STATUS_FD", None)


def ready() -> None:
    _report("ready")


def heartbeat() -> None:
    _report("heartbeat")


def commits(by_revision: Mapping[str, str]) -> None:
    _report({"commits": by_revision})


def fatal(cause: str) -> None:
    # A path can hold lone surrogates, which the launcher's JSON parser refuses.
    _report({"fatal": cause.encode(errors="backslashreplace").decode()})


def _report(message: object) -> None:
    """Does nothing in a process that was started by hand."""
    if _FD:
        # A file object has a lock, which a daemon thread must not hold when the interpreter exits.
        os.write(int(_FD), f"{json.dumps(message)}\n".encode())
