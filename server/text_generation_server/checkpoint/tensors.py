"""The tensors of a set of weights files, read one at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from text_generation_server.checkpoint import fused_experts
from text_generation_server.checkpoint.storage import Header, RecordedFile, WeightsFile, open_file
from text_generation_server.utils.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

    from text_generation_server.checkpoint.slicing import Index

FLOATS = ("F16", "BF16", "F32")
INT32 = ("I32",)
INTEGERS = ("I32", "I64")

Shape = Sequence[int | None]
"""None stands for any length."""


class Reads(NamedTuple):
    """The tensors that were read, and the digests of those reads. It can be stored as JSON."""

    names: list[str]
    digests: list[tuple[int, str]]
    """The index of a file among the `recorded_files`, and one of its digests in hexadecimal."""


class TensorFiles:
    """Finds tensors by name, checks them as they are read, and remembers which were not."""

    def __init__(
        self,
        files: Sequence[Path | WeightsFile],
        rename: Callable[[str], str | None] = str,
        split: Callable[[Header], list[tuple[str, Header]]] | None = None,
    ) -> None:
        """`split` gives the tensors that a stored one holds, with their names.

        By default, those are the experts of a stack.
        """
        opened = [open_file(file) if isinstance(file, Path) else file for file in files]
        self._files = {file.path: file for file in opened}
        self.recorded_files = [file for file in opened if isinstance(file, RecordedFile)]
        """All the files but those that stay on the Hub."""
        first = opened[0].path
        self.folder = first.parent
        self._location = first if len(opened) == 1 else first.with_name(f"*{first.suffix}")
        stored = [header for file in opened for header in file.headers()]
        split = split or partial(fused_experts.split, {header.stored_name for header in stored})
        self._headers = _by_name(chain.from_iterable(map(split, stored)), rename)
        self._unread = set(self._headers)
        self._read: list[str] = []

    def rename(self, rename: Callable[[str], str | None]) -> None:
        """`rename` gives the name that a tensor goes by from now on, or None to leave it out."""
        self._headers = _by_name(self._headers.items(), rename)
        self._unread = set(filter(None, map(rename, self._unread)))

    def rejoin_experts(self) -> None:
        """From now on each fused tensor of experts is seen whole, as it is stored."""
        for name, header in list(self._headers.items()):
            if header.expert and not header.view:
                experts, stored = name.rsplit(".", 3)[0], header.stored_name
                whole = f"{experts}.{stored.rpartition('.')[2]}"
                if whole not in self._headers:
                    headers = self._files[header.path].headers()
                    self._headers[whole] = next(h for h in headers if h.stored_name == stored)
                    self._unread.add(whole)
                del self._headers[name]
                self._unread.discard(name)

    def __contains__(self, name: str) -> bool:
        return name in self._headers

    def __iter__(self) -> Iterator[str]:
        return iter(self._headers)

    @property
    def unread(self) -> list[str]:
        return sorted(self._unread)

    def header(self, name: str) -> Header:
        if name not in self._headers:
            remedy = "check that the weights are complete and belong to this config.json"
            if any(header.view for header in self._headers.values()):
                remedy = "the file does not match its own settings, so fetch it again"
            raise UserError(f"Tensor {name} is missing from {self._location}; {remedy}")
        return self._headers[name]

    def check(self, name: str, shape: Shape, dtypes: Sequence[str]) -> None:
        header = self.header(name)
        if header.dtype not in dtypes:
            raise self.invalid(name, f"has type {header.dtype}, not {' or '.join(dtypes)}")
        if len(shape) != len(header.shape) or any(
            wanted not in (None, found) for wanted, found in zip(shape, header.shape, strict=True)
        ):
            expected = ", ".join("any" if length is None else str(length) for length in shape)
            raise self.invalid(name, f"has shape {list(header.shape)}, not [{expected}]")

    def read(
        self, name: str, shape: Shape, dtypes: Sequence[str], part: Sequence[Index] = ()
    ) -> Tensor:
        self.check(name, shape, dtypes)
        return self.load(name, part)

    def load(self, name: str, part: Sequence[Index] = ()) -> Tensor:
        """Reads a tensor that has been checked. `part` indexes the first axes."""
        header = self.header(name)
        is_whole = all(
            isinstance(index, slice) and index.indices(length) == (0, length, 1)
            for index, length in zip(part, header.shape, strict=False)
        )
        self.skip([name])
        file = self._files[header.path]
        if header.view:
            return header.view.load(file, header.stored_name, part)
        if header.expert:
            return fused_experts.load(file, header.stored_name, header.expert, part)
        return file.load(header.stored_name, () if is_whole else part)

    def load_finite(self, name: str, part: Sequence[Index] = ()) -> Tensor:
        tensor = self.load(name, part)
        if not tensor.isfinite().all():
            raise self.invalid(name, "holds values that are not finite")
        return tensor

    def read_integer(self, name: str) -> int:
        """A tensor of one element, read from safetensors without torch."""
        header = self.header(name)
        self.check(name, [1] * len(header.shape), INTEGERS)
        self.skip([name])
        return self._files[header.path].integer(header.stored_name)

    def measure(self, names: Sequence[str]) -> int:
        """Sums the bytes of the named tensors that exist, and marks them as used."""
        self.skip(names)
        return sum(self._headers[name].nbytes for name in names if name in self)

    def release(self) -> None:
        """Frees what the files hold in memory, until one is read again."""
        for file in self._files.values():
            file.release()

    def skip(self, names: Iterable[str]) -> None:
        self._read += (names := list(names))
        self._unread.difference_update(names)

    @contextmanager
    def noting_reads(self) -> Iterator[Reads]:
        """The result is filled in at the end of the block."""
        reads, first_name = Reads([], []), len(self._read)
        firsts = [len(file.digests) for file in self.recorded_files]
        yield reads
        reads.names.extend(self._read[first_name:])
        for index, (file, first) in enumerate(zip(self.recorded_files, firsts, strict=True)):
            reads.digests.extend((index, digest.hex()) for digest in file.digests[first:])

    def count_as_read(self, reads: Reads) -> None:
        """Has the effect of the reads that `noting_reads` saw, and reads nothing."""
        self.skip(reads.names)
        for index, digest in reads.digests:
            self.recorded_files[index].count_as_read([bytes.fromhex(digest)])

    def invalid(self, name: str, problem: str) -> UserError:
        """The error to raise for a tensor that cannot be used."""
        header = self._headers[name]
        if header.expert:
            name = f"{name}, a part of {header.stored_name},"
        elif header.view:
            name = f"{header.stored_name}, read as {name},"
        return UserError(
            f"Tensor {name} in {header.path} {problem}; "
            "the file is damaged or does not match the model's settings, so fetch both again"
        )


def _by_name(
    headers: Iterable[tuple[str, Header]], rename: Callable[[str], str | None]
) -> dict[str, Header]:
    found: dict[str, Header] = {}
    for old_name, header in headers:
        name = rename(old_name)
        if name is not None and found.setdefault(name, header) is not header:
            raise UserError(
                f"Tensor {name} is in both {found[name].path} and {header.path}; "
                "keep one set of weights in the directory"
            )
    return found
