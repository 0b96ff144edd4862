"""Safetensors files that stay on the Hub, read a range of bytes at a time."""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from huggingface_hub import constants, get_session, hf_hub_url
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
    httpx,
)
from safetensors import SafetensorError

from text_generation_server.checkpoint.hub.access import explained, token
from text_generation_server.checkpoint.hub.retries import with_retries
from text_generation_server.checkpoint.storage.base import Header, WeightsFile, copy_part
from text_generation_server.utils.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

    from text_generation_server.checkpoint.slicing import Index

# A file is the length of its header, the header in JSON, and then the tensors' bytes.
_LENGTH_BYTES = 8
_LONGEST_HEADER = 100_000_000  # The format's own limit.


class RemoteFile(WeightsFile):
    """Meant for small tensors: each is fetched whole, and kept."""

    def __init__(self, model_id: str, sha: str, name: str, size: int) -> None:
        super().__init__(Path(model_id, name))
        self._model_id, self._sha, self._size = model_id, sha, size
        self._url = self._location = hf_hub_url(model_id, name, revision=sha)
        self._fetched: dict[str, Tensor] = {}
        length = int.from_bytes(self._read(0, _LENGTH_BYTES), "little")
        if length > _LONGEST_HEADER:
            raise self.damaged("its header is too large")
        self._data_start = _LENGTH_BYTES + length
        try:
            entries = json.loads(self._read(_LENGTH_BYTES, self._data_start))
            entries.pop("__metadata__", None)
            self._entries = {key: self._parse(key, entry) for key, entry in entries.items()}
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise self.damaged(f"its header is invalid: {error}") from error

    def headers(self) -> list[Header]:
        return [header for header, _ in self._entries.values()]

    def load(self, name: str, part: Sequence[Index] = ()) -> Tensor:
        if name not in self._fetched:
            self._fetched[name] = self._fetch(*self._entries[name])
        return copy_part(self._fetched[name], part)

    def release(self) -> None:
        self._fetched.clear()

    def damaged(self, reason: object) -> UserError:
        return UserError(
            f"{self.path} is truncated or damaged on the Hub ({reason}); use another revision"
        )

    def _parse(self, name: str, entry: dict[str, Any]) -> tuple[Header, int]:
        """The header, and where the tensor starts in the file."""
        header = Header(self.path, name, entry["dtype"], tuple(entry["shape"]))
        start, stop = entry["data_offsets"]
        are_counts = all(type(n) is int and n >= 0 for n in (*header.shape, start, stop))
        if not are_counts or stop - start != header.nbytes or self._data_start + stop > self._size:
            raise ValueError(f"{name} does not fit its place in the file")
        return header, self._data_start + start

    def _fetch(self, header: Header, start: int) -> Tensor:
        from safetensors.torch import load

        # As a file of one tensor, the library decodes it.
        entry = {"dtype": header.dtype, "shape": header.shape, "data_offsets": (0, header.nbytes)}
        head = json.dumps({"only": entry}).encode()
        data = self._read(start, start + header.nbytes)
        try:
            return load(len(head).to_bytes(_LENGTH_BYTES, "little") + head + data)["only"]
        except SafetensorError as error:
            raise self.damaged(error) from error

    def _read(self, start: int, stop: int) -> bytes:
        if stop > self._size:
            raise self.damaged("it ends early")
        if start == stop:
            return b""
        with explained(self._model_id, self._sha):  # The client does not retry a body that breaks.
            return with_retries(self._url, partial(self._request, start, stop))

    def _request(self, start: int, stop: int) -> bytes:
        # The Hub redirects to storage, which needs no token and does not count requests.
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
