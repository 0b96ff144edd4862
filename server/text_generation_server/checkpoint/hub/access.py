"""The token that requests to the Hub carry, and what their failures mean."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from huggingface_hub import constants, errors, get_token
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

from text_generation_server.checkpoint.hub.retries import RetriesExhaustedError
from text_generation_server.utils.errors import UserError

_TOKEN_VARIABLES = ("HF_API_TOKEN", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")
_CONNECT_SECONDS = 5
_MAX_MESSAGE_LENGTH = 500


def token() -> str | None:
    """Returns HF_API_TOKEN, or None so that the library looks for HF_TOKEN or a saved login."""
    override = os.environ.get("HF_API_TOKEN", "").strip() or None
    used = override or get_token() or ""
    if not (used.isascii() and used.isprintable()):  # The HTTP client's error would quote it.
        raise UserError(f"The token in {_token_source()} has stray characters; copy it again")
    return override


def require_connection() -> None:
    """Fails without retries where there is no network, for callers that can do without the Hub."""
    if constants.is_offline_mode():
        raise UserError("HF_HUB_OFFLINE is set")
    with suppress(httpx.HTTPError):  # Other failures may be transient, and are retried later.
        try:
            httpx.head(constants.ENDPOINT, timeout=_CONNECT_SECONDS)
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise UserError(f"Cannot reach {constants.ENDPOINT} ({error})") from error


@contextmanager
def explained(model_id: str, revision: str) -> Iterator[None]:
    """Turns the library's errors, which run to many lines, into a cause and a remedy."""
    try:
        yield
    except errors.HFValidationError as error:
        raise UserError(
            f"{model_id!r} is neither a directory nor a Hub id of the form owner/name"
        ) from error
    except errors.OfflineModeIsEnabled as error:
        raise UserError(
            f"Revision {revision} of {model_id} is not complete in {constants.HF_HUB_CACHE}, "
            "and HF_HUB_OFFLINE is set; unset it to download the model"
        ) from error
    except (httpx.HTTPError, errors.LocalEntryNotFoundError, RetriesExhaustedError) as error:
        # The library wraps a failed request in LocalEntryNotFoundError.
        cause = error if isinstance(error, httpx.HTTPError) else error.__cause__
        if not isinstance(cause, errors.HfHubHTTPError):
            problem = f"Cannot reach {constants.ENDPOINT} to download {model_id} ({cause or error})"
            remedy = "check the network and HF_ENDPOINT, or name a local directory"
        elif isinstance(error, RetriesExhaustedError):
            problem = f"{_answered(cause, model_id)}{_quoted(cause)}, and {error}"
            remedy = "try again later"
            if cause.response.status_code == httpx.codes.TOO_MANY_REQUESTS and not _has_token():
                remedy += ", or set HF_TOKEN for a higher rate limit"
        else:
            problem, remedy = _refusal(cause, model_id, revision)
            problem += _quoted(cause)
        raise UserError(f"{problem}; {remedy}") from error
    except (OSError, RuntimeError) as error:  # Xet reports every failure as a RuntimeError.
        raise UserError(
            f"Cannot download {model_id} into {constants.HF_HUB_CACHE} ({error}); "
            "check the free space and permissions there, or set HF_HUB_CACHE"
        ) from error


def _refusal(error: errors.HfHubHTTPError, model_id: str, revision: str) -> tuple[str, str]:
    """Returns the cause and the remedy of an HTTP error that a retry would not fix."""
    status = error.response.status_code
    # A valid token that lacks access gets 403 or 404.
    if status == httpx.codes.UNAUTHORIZED and "Authorization" in error.response.request.headers:
        return (
            f"{constants.ENDPOINT} does not accept the token in {_token_source()} for {model_id}",
            "it is mistyped, expired or revoked, so replace it",
        )
    if isinstance(error, errors.GatedRepoError):
        return f"{model_id} is gated", "ask for access on its Hub page, and set HF_TOKEN"
    if isinstance(error, errors.RepositoryNotFoundError):
        return (
            f"{model_id} is neither a directory nor a model on the Hub",
            "check the spelling, or set HF_TOKEN if the model is private",
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{model_id} has no revision {revision}", "check --revision"
    remedy = "check the model id, --revision and HF_TOKEN"
    if status == httpx.codes.FORBIDDEN and type(error) is errors.HfHubHTTPError and _has_token():
        remedy = f"give the token in {_token_source()} permission to read it, or use another"
    return _answered(error, model_id), remedy


def _answered(error: errors.HfHubHTTPError, model_id: str) -> str:
    return f"{constants.ENDPOINT} answered {error.response.status_code} for {model_id}"


def _quoted(error: errors.HfHubHTTPError) -> str:
    """Quotes the Hub's own message, which is often the only statement of the real cause."""
    message = " ".join((error.server_message or "").split())[:_MAX_MESSAGE_LENGTH]
    return f" (the Hub says {message!r})" if message else ""


def _has_token() -> bool:
    return bool(token() or get_token())


def _token_source() -> str:
    variables = (name for name in _TOKEN_VARIABLES if os.environ.get(name, "").strip())
    return next(variables, constants.HF_TOKEN_PATH)
