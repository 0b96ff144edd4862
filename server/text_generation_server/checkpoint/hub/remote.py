"""Safetensors files that stay on the Hub, and are read with HTTP range requests.

The fetched ranges go into a sparse temporary file of the full size, so that safetensors itself
parses and checks the header and decodes the tensors. huggingface_hub's own header parser does not
tell where the tensors start, and downloads the whole file from a mirror that ignores ranges.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import TYPE_CHECKING

from huggingface_hub import constants

from text_generation_server.checkpoint.hub.ranges import RangeReader
from text_generation_server.checkpoint.storage.safe import SafetensorsFile
from text_generation_server.utils.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

    from text_generation_server.checkpoint.slicing import Index

# A file holds the length of its header, the header, and then the tensors without gaps.
_LENGTH_BYTES = 8


class RemoteFile(SafetensorsFile):
    """Fetches a tensor whole when it is first read, so it suits small tensors."""

    def __init__(self, model_id: str, sha: str, name: str, size: int) -> None:
        self._sparse = NamedTemporaryFile(prefix="shardline-")  # noqa: SIM115 (closed with self)
        weakref.finalize(self, self._sparse.close)
        self._reader = RangeReader(model_id, sha, name, size)
        super().__init__(self._reader.path, local_path=Path(self._sparse.name))
        with self._explained():
            self._sparse.truncate(size)
        length = int.from_bytes(self._fetch(0, _LENGTH_BYTES), "little")
        if length > constants.SAFETENSORS_MAX_HEADER_LENGTH:
            raise self.damaged("its header is too large")
        self._fetch(_LENGTH_BYTES, _LENGTH_BYTES + length)
        sizes = {header.stored_name: header.nbytes for header in self.headers()}
        offsets = accumulate(sizes.values(), initial=_LENGTH_BYTES + length)
        self._unfetched = dict(zip(sizes, pairwise(offsets), strict=True))

    def load(self, name: str, part: Sequence[Index] = ()) -> Tensor:
        self._fetch_tensor(name)
        return super().load(name, part)

    def integer(self, name: str) -> int:
        self._fetch_tensor(name)
        return super().integer(name)

    def damaged(self, reason: object) -> UserError:
        return self._reader.damaged(reason)

    def _fetch_tensor(self, name: str) -> None:
        if name in self._unfetched:
            self._fetch(*self._unfetched[name])
            del self._unfetched[name]

    def _fetch(self, start: int, stop: int) -> bytes:
        """Copies a range of bytes into the sparse file, and returns it."""
        data = self._reader.read(start, stop)
        # Threads fetch ranges at once, so each writes through a file object of its own.
        with self._explained(), self._local_path.open("r+b") as file:
            file.seek(start)
            file.write(data)
        return data
