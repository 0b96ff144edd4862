"""Reads a text file in chunks, so that its size does not matter."""

import re
from collections.abc import Iterator
from pathlib import Path

from text_generation_server.utils.errors import UserError

_CHUNK_CHARACTERS = 1 << 18
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
"""A NUL, or what `surrogateescape` makes of a byte that is not UTF-8."""


def read_chunks(path: Path) -> Iterator[str]:
    """Yields at least one chunk. The file is read once, so it may be a pipe."""
    line, is_blank = 1, True
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            while chunk := file.read(_CHUNK_CHARACTERS):
                if fault := _NOT_TEXT.search(chunk):
                    line += chunk.count("\n", 0, fault.start())
                    byte = "a NUL" if fault[0] == "\0" else f"the byte {ord(fault[0]) & 0xFF:#04x}"
                    raise UserError(
                        f"{path} is not UTF-8 text (line {line:,} has {byte}); "
                        "decompress it, or convert it to UTF-8"
                    )
                line += chunk.count("\n")
                is_blank = is_blank and chunk.isspace()
                yield chunk
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}") from error
    if is_blank:
        raise UserError(f"{path} is empty; name a file with text in it")
