"""An entry's file: its arena, in whole huge pages, and then a footer.

    magic, 16 bytes | the key's version, 16 | the index's position, 8 | checksum, 16

The checksum covers the arena and the fields before it.
"""

import os
import struct
from typing import BinaryIO

from xxhash import xxh3_128_digest

from text_generation_server._kernels import Arena
from text_generation_server.backends.weight_cache.keys import Key

_MAGIC = b"shardline weight"
_FIELDS = struct.Struct("<16s16sQ")
FOOTER_BYTES = _FIELDS.size + 16


class UnusableError(Exception):
    """The message says why an entry cannot be read or written."""


class StaleError(UnusableError):
    """The entry was made from other files, or by other code."""


def footer(key: Key, arena: Arena, index: int, threads: int = 1) -> bytes:
    fields = _FIELDS.pack(_MAGIC, bytes.fromhex(key.version), index)
    return fields + xxh3_128_digest(fields + arena.checksum(threads).to_bytes(16))


def write(file: BinaryIO, arena: Arena, footer: bytes) -> None:
    """Every byte is written, and is on the disk at the end, so a mapping of it needs no space."""
    arena.write(file)
    file.seek(arena.size)
    file.write(footer)
    file.flush()
    os.fsync(file.fileno())


def read_footer(file: BinaryIO) -> bytes:
    if (size := os.fstat(file.fileno()).st_size) < FOOTER_BYTES:
        raise UnusableError("it is truncated")
    return os.pread(file.fileno(), FOOTER_BYTES, size - FOOTER_BYTES)


def read(file: BinaryIO, key: Key, threads: int, copies: bool) -> tuple[Arena, int]:
    """The arena and its index's position. Checking a mapping also brings its pages into memory."""
    stored = read_footer(file)
    magic, version, index = _FIELDS.unpack_from(stored)
    if magic != _MAGIC:
        raise UnusableError("it is truncated or damaged")
    if version.hex() != key.version:
        raise StaleError
    load = Arena.copied if copies else Arena.mapped
    arena = load(file, os.fstat(file.fileno()).st_size - FOOTER_BYTES)
    if footer(key, arena, index, threads) != stored:
        raise UnusableError("it is damaged")
    return arena, index
