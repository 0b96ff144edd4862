"""Capturing the warnings that the code under test logs."""

from contextlib import contextmanager

from loguru import logger


@contextmanager
def logged_warnings():
    lines = []
    sink = logger.add(lambda message: lines.append(message.record["message"]), level="WARNING")
    try:
        yield lines
    finally:
        logger.remove(sink)
