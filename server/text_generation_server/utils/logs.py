"""Log output: lines for people on stderr, or one JSON object per line on stdout."""

from __future__ import annotations

import json
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from loguru import logger

from text_generation_server.utils import status
from text_generation_server.utils.errors import UserError

if TYPE_CHECKING:
    from loguru import Message

_TEXT_FORMAT = "<dim>{time:HH:mm:ss}</dim> <level>{level: <7}</level> {message}"
_JSON_LEVELS = {"TRACE": "DEBUG", "SUCCESS": "INFO", "WARNING": "WARN", "CRITICAL": "ERROR"}


def configure(level: str, json_output: bool) -> None:
    """Send every log line and warning of this process, libraries' included, to one place."""
    level = "WARNING" if level == "WARN" else level
    logger.remove()
    # `diagnose` would print local variables in tracebacks: prompts and tokens among them.
    if json_output:
        logger.add(_write_json, level=level, format="{message}", backtrace=False, diagnose=False)
    else:
        logger.add(sys.stderr, level=level, format=_TEXT_FORMAT, backtrace=False, diagnose=False)
    logging.basicConfig(handlers=[_LibraryHandler()], format="%(message)s", force=True)
    logging.captureWarnings(True)


def fatal(cause: str) -> None:
    """Log the error that is about to end this process, and report it to the launcher."""
    status.fatal(cause)
    logger.error(cause)


@contextmanager
def exit_on_error() -> Iterator[None]:
    """End the process with status 1 and one last line that gives the cause."""
    try:
        yield
    except UserError as error:
        fatal(_one_line(error))
        sys.exit(1)
    except Exception as error:
        logger.exception("Unexpected failure")
        fatal(f"{type(error).__name__}: {_one_line(error)}")
        sys.exit(1)


class _LibraryHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        level = "ERROR" if record.levelno >= logging.ERROR else "WARNING"
        logger.log(level if record.levelno >= logging.WARNING else "DEBUG", self.format(record))


def _write_json(message: Message) -> None:
    level = message.record["level"].name
    line = json.dumps({"level": _JSON_LEVELS.get(level, level), "message": message.rstrip()})
    sys.stdout.write(line + "\n")
    sys.stdout.flush()


def _one_line(error: Exception) -> str:
    return " ".join(line.strip() for line in str(error).splitlines() if line.strip())
