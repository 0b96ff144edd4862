"""Parses and checks the header of a GGUF file, versions 2 and 3. All numbers are little-endian.

"GGUF", version u32, tensor count u64, key count u64
each key:     name, type u32, value
each tensor:  name, rank u32, lengths u64 (innermost first), type u32, offset u64
padding to `general.alignment`, then the data, from whose start the offsets count

A string is a u64 length and UTF-8. An array is a type u32, a count u64, and its items. The header
does not state its own length, so it is read in growing chunks.
"""

from __future__ import annotations

import math
import os
import struct
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_128_hexdigest

from text_generation_server.checkpoint.gguf import types
from text_generation_server.checkpoint.gguf.selection import MAGIC
from text_generation_server.utils.errors import UserError

ReadRange = Callable[[int, int], bytes]
"""Returns a file's bytes from a start to a stop."""


_VERSIONS = (2, 3)
_DEFAULT_ALIGNMENT = 32
_FIRST_CHUNK_BYTES = 1 << 20

# The limits are far above any real file's, and bound the time and memory that a damaged one takes.
_MAX_HEADER_BYTES = 1 << 27
_MAX_KEYS = 1 << 16
_MAX_TENSORS = 1 << 18
_MAX_NAME_BYTES = 1 << 10
_ALIGNMENTS = [1 << power for power in range(25)]
_MAX_RANK = 4

_FLOAT32, _BOOL, _STRING, _ARRAY = 6, 7, 8, 9
# The `struct` code of each value type that has a fixed size.
_CODES = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIifBQqd", strict=True))
_LENGTH = struct.Struct("<Q")


class DamagedError(Exception):
    """The message says what is wrong with the file, without naming it."""


class TensorInfo(NamedTuple):
    name: str
    type: types.TensorType
    shape: tuple[int, ...]
    """In values, outermost first, as in torch."""
    offset: int
    """From the start of the file."""

    @property
    def row_bytes(self) -> int:
        return self.type.row_bytes(self.shape[-1])

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes


class GgufHeader(NamedTuple):
    metadata: Mapping[str, Any]
    """Numbers, booleans, strings, and sequences of numbers or strings."""
    tensors: Mapping[str, TensorInfo]
    digest: str
    """Of the metadata's bytes."""


class Strings(Sequence[str]):
    """An array of strings, decoded at its first use: most starts never look at the vocabulary."""

    def __init__(self, data: bytes, count: int, origin: str) -> None:
        self._data, self._count, self._origin = data, count, origin

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        return self._items[index]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    @cached_property
    def _items(self) -> list[str]:
        items, data, stop = [], self._data, 0
        try:
            for _ in range(self._count):
                start = stop + _LENGTH.size
                stop = start + _LENGTH.unpack_from(data, stop)[0]
                items.append(data[start:stop].decode())
        except UnicodeDecodeError as error:
            raise UserError(
                f"Item {len(items)} of {self._origin} is not UTF-8; fetch the file again"
            ) from error
        return items


def read_header(path: Path) -> GgufHeader:
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        return parse(lambda start, stop: os.pread(file.fileno(), stop - start, start), size, path)


def parse(read: ReadRange, size: int, path: Path) -> GgufHeader:
    """Raises `DamagedError`, or `UserError` for a sound file that is not supported.

    Every tensor of the result lies within the file's `size` bytes, and none overlaps another.
    """
    cursor = _Cursor(read, size)
    _check_version(cursor, path)
    tensor_count, key_count = cursor.count(_MAX_TENSORS, "tensors"), cursor.count(_MAX_KEYS, "keys")
    metadata: dict[str, Any] = {}
    first_key = cursor.position
    for _ in range(key_count):
        if (key := cursor.text(_MAX_NAME_BYTES)) in metadata:
            raise DamagedError(f"it has the key {key!r} twice")
        metadata[key] = _value(cursor, key, path)
    digest = xxh3_128_hexdigest(cursor.since(first_key))
    listed = [_tensor(cursor, path) for _ in range(tensor_count)]
    alignment = metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment not in _ALIGNMENTS:
        raise DamagedError("`general.alignment` is not a small power of two")
    data_start = cursor.position + -cursor.position % alignment
    return GgufHeader(metadata, _placed(listed, data_start, alignment, size), digest)


class _Cursor:
    def __init__(self, read: ReadRange, size: int) -> None:
        self._read, self._size = read, size
        self._data = bytearray()
        self.position = 0

    def take(self, length: int) -> bytes:
        start = self.position
        self._advance_to(start + length)
        return self.since(start)

    def since(self, start: int) -> bytes:
        return bytes(memoryview(self._data)[start : self.position])

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(code)))[0]

    def count(self, most: int, noun: str) -> int:
        count: int = self.number("Q")
        if count > most:
            raise DamagedError(f"it claims {count} {noun}")
        return count

    def text(self, most: int = _MAX_HEADER_BYTES) -> str:
        try:
            return self.take(self.count(most, "bytes for a string")).decode()
        except UnicodeDecodeError as error:
            raise DamagedError("a string is not UTF-8") from error

    def take_strings(self, count: int) -> bytes:
        """This loop is most of the header's cost, so it calls nothing that it need not."""
        start = position = self.position
        data, unpack, step = self._data, _LENGTH.unpack_from, _LENGTH.size
        for _ in range(count):
            if position + step > len(data):
                self._advance_to(position + step)
            position += step + unpack(data, position)[0]
        self._advance_to(position)
        return self.since(start)

    def _advance_to(self, stop: int) -> None:
        if stop > self._size:
            raise DamagedError("it ends within its header")
        if stop > _MAX_HEADER_BYTES:
            raise DamagedError("its header is too large")
        if stop > (held := len(self._data)):
            self._data += self._read(held, min(max(stop, 2 * held, _FIRST_CHUNK_BYTES), self._size))
            if stop > len(self._data):
                raise DamagedError("it became shorter while it was read")
        self.position = stop


def _check_version(cursor: _Cursor, path: Path) -> None:
    if cursor.take(len(MAGIC)) != MAGIC:
        raise DamagedError("it does not start as a GGUF file does")
    version = cursor.take(4)
    if int.from_bytes(version, "big") in _VERSIONS:
        raise UserError(f"{path} is big-endian, which is not supported; use a little-endian copy")
    if (number := int.from_bytes(version, "little")) not in _VERSIONS:
        raise UserError(
            f"{path} is GGUF version {number}, but only versions 2 and 3 are supported; "
            "use another conversion of the model"
        )


def _value(cursor: _Cursor, key: str, path: Path) -> Any:
    kind = cursor.number("I")
    if kind == _STRING:
        return cursor.text()
    if kind != _ARRAY:
        value = cursor.number(_code(kind, key))
        if kind == _FLOAT32:  # The shortest decimal that rounds to it: 1e-05, not 9.9999997e-06.
            return float(str(np.float32(value)))
        return bool(value) if kind == _BOOL else value
    kind, count = cursor.number("I"), cursor.count(_MAX_HEADER_BYTES, f"items for {key!r}")
    if kind == _STRING:
        return Strings(cursor.take_strings(count), count, f"`{key}` in {path}")
    code = _code(kind, key)
    return array(code, cursor.take(count * struct.calcsize(code)))


def _code(kind: int, key: str) -> str:
    if kind not in _CODES:
        raise DamagedError(f"the key {key!r} has a value of type {kind}")
    return _CODES[kind]


def _tensor(cursor: _Cursor, path: Path) -> TensorInfo:
    """Its offset is still from the start of the data."""
    name, rank = cursor.text(_MAX_NAME_BYTES), cursor.number("I")
    if not name.isprintable() or not 0 < rank <= _MAX_RANK:
        raise DamagedError(f"it lists a tensor {name!r} with {rank} dimensions")
    shape = tuple(reversed([cursor.number("Q") for _ in range(rank)]))
    number, offset = cursor.number("I"), cursor.number("Q")
    if (kind := types.SUPPORTED.get(number)) is None:
        raise UserError(
            f"Tensor {name} in {path} has the type {types.unsupported_name(number)}, which is not "
            f"supported; use a file with only these types: {', '.join(types.BY_NAME)}"
        )
    if not all(shape) or shape[-1] % kind.block_values:
        raise DamagedError(f"{name} has the shape {list(shape)}, which {kind.name} cannot have")
    return TensorInfo(name, kind, shape, offset)


def _placed(
    listed: list[TensorInfo], data_start: int, alignment: int, size: int
) -> dict[str, TensorInfo]:
    tensors: dict[str, TensorInfo] = {}
    end = 0
    for info in sorted(listed, key=lambda info: info.offset):
        if info.name in tensors:
            raise DamagedError(f"it has the tensor {info.name} twice")
        if info.offset % alignment:
            raise DamagedError(f"{info.name} does not start at a multiple of {alignment} bytes")
        if info.offset < end:
            raise DamagedError(f"{info.name} overlaps the tensor before it")
        end = info.offset + info.nbytes
        if data_start + end > size:
            raise DamagedError(f"it has {size} bytes, but {info.name} ends at {data_start + end}")
        tensors[info.name] = info._replace(offset=data_start + info.offset)
    return tensors
