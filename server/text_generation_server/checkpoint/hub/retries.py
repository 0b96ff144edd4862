"""One retry policy for every request to the Hub.

huggingface_hub retries some calls and not others, and waits for as long as it is told to. So it is
given an HTTP client that does the retrying, and then raises an error that it will not retry.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from datetime import UTC
from email.utils import parsedate_to_datetime
from functools import cache, partial
from typing import Any, TypeVar

from huggingface_hub import constants, errors, get_session, set_client_factory
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    hf_raise_for_status,
    httpx,
    parse_ratelimit_headers,
)
from loguru import logger

_BACKOFF_SECONDS = (1, 2, 4, 8, 16)
_MAX_WAIT_SECONDS = 330
"""The most that one request waits in total. The Hub's rate limits reset every five minutes."""
_CONNECTION_ERRORS = (httpx.TimeoutException, httpx.NetworkError, httpx.RemoteProtocolError)

Result = TypeVar("Result")


class RetriesExhaustedError(Exception):
    """The message says why no more attempts were made, and `__cause__` is the last failure."""


@cache
def install() -> None:
    """Makes huggingface_hub send all of its requests through `with_retries`."""
    hooks = get_session().event_hooks
    set_client_factory(partial(_RetryingClient, event_hooks=hooks, follow_redirects=True))


def with_retries(url: str, attempt: Callable[[], Result]) -> Result:
    """Repeats `attempt` after a transient failure. `url` is what it requests, for the log."""
    backoff, waited = iter(_BACKOFF_SECONDS), 0.0
    while True:
        try:
            return attempt()
        except errors.HfHubHTTPError as error:
            if not _is_transient(error.response):
                raise
            failure: Exception = error
            cause, requested = f"status {error.response.status_code}", _retry_after(error.response)
        except _CONNECTION_ERRORS as error:
            failure, cause, requested = error, str(error) or type(error).__name__, 0.0
        if (delay := next(backoff, None)) is None:
            raise RetriesExhaustedError(f"{len(_BACKOFF_SECONDS) + 1} attempts failed") from failure
        wait = max(delay, requested)
        if waited + wait > _MAX_WAIT_SECONDS:
            raise RetriesExhaustedError(f"the next attempt must wait {wait:,.0f} s") from failure
        # The query string is left out, because in a signed URL it is a credential.
        logger.warning(f"{url.partition('?')[0]} failed ({cause}); trying again in {wait:.0f} s")
        time.sleep(wait)
        waited += wait


class _RetryingClient(httpx.Client):
    def send(self, request: httpx.Request, **options: Any) -> httpx.Response:
        """A streamed body is read after this returns, so its reader must resume it."""
        if None in request.extensions["timeout"].values():  # The library's listings set none.
            request.extensions["timeout"] = httpx.Timeout(
                constants.HF_HUB_DOWNLOAD_TIMEOUT
            ).as_dict()
        send = super().send

        def attempt() -> httpx.Response:
            response = send(request, **options)
            if _is_transient(response):
                response.read()  # This also frees the connection.
                hf_raise_for_status(response)
            return response

        return with_retries(str(request.url), attempt)


def _is_transient(response: httpx.Response) -> bool:
    busy = (httpx.codes.REQUEST_TIMEOUT, httpx.codes.TOO_MANY_REQUESTS)
    return response.is_server_error or response.status_code in busy


def _retry_after(response: httpx.Response) -> float:
    """The seconds that `Retry-After`, or the Hub's own `RateLimit` header, asks for."""
    value = response.headers.get("Retry-After", "").strip()
    if value.isdecimal():
        return float(value)
    try:
        moment = parsedate_to_datetime(value)
    except ValueError:
        limit = parse_ratelimit_headers(response.headers)
        return limit.reset_in_seconds if limit and not limit.remaining else 0.0
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() - time.time()
