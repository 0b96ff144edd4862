"""Capturing what the code under test logs."""

from contextlib import contextmanager

from loguru import logger


@contextmanager
def logged_from(level):
    lines = []
    sink = logger.add(lambda message: lines.append(message.record["message"]), level=level)
    try:
        yield lines
    finally:
        logger.remove(sink)


def logged_warnings():
    return logged_from("WARNING")
