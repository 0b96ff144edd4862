"""Reads parts of a file on the Hub with HTTP range requests."""

from functools import partial
from pathlib import Path

from huggingface_hub import constants, get_session, hf_hub_url
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
    httpx,
)

from text_generation_server.checkpoint.hub.access import explained, token
from text_generation_server.checkpoint.hub.retries import with_retries
from text_generation_server.utils.errors import UserError


class NoRangesError(UserError):
    """The endpoint is a mirror that only sends whole files."""


class RangeReader:
    def __init__(self, model_id: str, sha: str, name: str, size: int) -> None:
        self.path, self.size = Path(model_id, name), size
        self._model_id, self._sha = model_id, sha
        self._url = self._location = hf_hub_url(model_id, name, revision=sha)

    def read(self, start: int, stop: int) -> bytes:
        if stop > self.size:
            raise self.damaged("it ends early")
        if start == stop:
            return b""
        # The HTTP client retries a request, but not a response whose body breaks off.
        with explained(self._model_id, self._sha):
            data = with_retries(self._url, partial(self._request, start, stop))
        if len(data) != stop - start:
            raise self.damaged(f"{len(data)} bytes came for a range of {stop - start}")
        return data

    def damaged(self, reason: object) -> UserError:
        return UserError(
            f"{self.path} is truncated or damaged on the Hub ({reason}); use another revision"
        )

    def _request(self, start: int, stop: int) -> bytes:
        # The Hub redirects to a CDN, which needs no token and has no rate limit, so keep its URL.
        location = self._location
        headers = build_hf_headers(token=token() if location == self._url else False)
        headers |= {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with get_session().stream("GET", location, headers=headers, timeout=timeout) as response:
            hf_raise_for_status(response)
            if response.status_code != httpx.codes.PARTIAL_CONTENT:
                raise NoRangesError(
                    f"{constants.ENDPOINT} does not serve parts of files; "
                    f"run `text-generation-server download-weights {self._model_id}` first"
                )
            if response.history and response.url.host != httpx.URL(self._url).host:
                self._location = str(response.url)
            return response.read()
