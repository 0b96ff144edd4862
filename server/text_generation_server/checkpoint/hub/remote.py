"""Safetensors files that stay on the Hub, and are read with HTTP range requests.

The fetched ranges go into a sparse temporary file of the full size, so that safetensors itself
parses and checks the header and decodes the tensors. huggingface_hub's own header parser does not
tell where the tensors start, and downloads the whole file from a mirror that ignores ranges.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import TYPE_CHECKING

from huggingface_hub import constants, get_session, hf_hub_url
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
    httpx,
)

from text_generation_server.checkpoint.hub.access import explained, token
from text_generation_server.checkpoint.hub.retries import with_retries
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
        super().__init__(Path(model_id, name), local_path=Path(self._sparse.name))
        self._model_id, self._sha, self._size = model_id, sha, size
        self._url = self._location = hf_hub_url(model_id, name, revision=sha)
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
        return UserError(
            f"{self.path} is truncated or damaged on the Hub ({reason}); use another revision"
        )

    def _fetch_tensor(self, name: str) -> None:
        if name in self._unfetched:
            self._fetch(*self._unfetched[name])
            del self._unfetched[name]

    def _fetch(self, start: int, stop: int) -> bytes:
        """Copies a range of bytes into the sparse file, and returns it."""
        if stop > self._size:
            raise self.damaged("it ends early")
        if start == stop:
            return b""
        # The HTTP client retries a request, but not a response whose body breaks off.
        with explained(self._model_id, self._sha):
            data = with_retries(self._url, partial(self._request, start, stop))
        if len(data) != stop - start:  # The missing bytes would read as zeros.
            raise self.damaged(f"{len(data)} bytes came for a range of {stop - start}")
        # Threads fetch ranges at once, so each writes through a file object of its own.
        with self._explained(), self._local_path.open("r+b") as file:
            file.seek(start)
            file.write(data)
        return data

    def _request(self, start: int, stop: int) -> bytes:
        # The Hub redirects to a CDN, which needs no token and has no rate limit, so keep its URL.
        location = self._location
        headers = build_hf_headers(token=token() if location == self._url else False)
        headers |= {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with get_session().stream("GET", location, headers=headers, timeout=timeout) as response:
            hf_raise_for_status(response)
            if response.status_code != httpx.codes.PARTIAL_CONTENT:
                raise UserError(
                    f"{constants.ENDPOINT} does not serve parts of files; "
                    f"run `text-generation-server download-weights {self._model_id}` first"
                )
            if response.history and response.url.host != httpx.URL(self._url).host:
                self._location = str(response.url)
            return response.read()
