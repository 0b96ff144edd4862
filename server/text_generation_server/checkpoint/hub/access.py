"""The token that requests to the Hub carry, and what their failures mean."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub import constants, errors, get_token
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

from text_generation_server.errors import UserError

_TOKEN_VARIABLES = ("HF_API_TOKEN", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")


class HubUnreachableError(UserError):
    """A failure that says nothing against a copy in the cache."""


def token() -> str | None:
    """None leaves the library to find HF_TOKEN or a saved login."""
    override = os.environ.get("HF_API_TOKEN", "").strip() or None
    used = override or get_token() or ""
    if not (used.isascii() and used.isprintable()):  # The HTTP client's error would quote it.
        raise UserError(f"The token in {_token_source()} has stray characters; copy it again")
    return override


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
        raise HubUnreachableError(
            f"Revision {revision} of {model_id} is not complete in {constants.HF_HUB_CACHE}, "
            "and HF_HUB_OFFLINE is set; unset it to download the model"
        ) from error
    except (httpx.HTTPError, errors.LocalEntryNotFoundError) as error:
        # A file that could not be fetched is reported as missing from the cache.
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
        if isinstance(cause, errors.HfHubHTTPError):
            raise _refusal(cause, model_id, revision) from error
        raise HubUnreachableError(
            f"Cannot reach {constants.ENDPOINT} to download {model_id} ({cause or error}); "
            "check the network and HF_ENDPOINT, or name a local directory"
        ) from error
    except (OSError, RuntimeError) as error:  # Xet reports every failure as the second.
        raise UserError(
            f"Cannot download {model_id} into {constants.HF_HUB_CACHE} ({error}); "
            "check the free space and permissions there, or set HF_HUB_CACHE"
        ) from error


def _refusal(error: errors.HfHubHTTPError, model_id: str, revision: str) -> UserError:
    status = error.response.status_code
    # A valid token that lacks access gets 403 or 404.
    if status == httpx.codes.UNAUTHORIZED and "Authorization" in error.response.request.headers:
        return HubUnreachableError(
            f"{constants.ENDPOINT} does not accept the token in {_token_source()} for {model_id}; "
            "it is mistyped, expired or revoked, so replace it"
        )
    if isinstance(error, errors.GatedRepoError):
        return UserError(f"{model_id} is gated; ask for access on its Hub page, and set HF_TOKEN")
    if isinstance(error, errors.RepositoryNotFoundError):
        return UserError(
            f"{model_id} is neither a directory nor a model on the Hub; "
            "check the spelling, or set HF_TOKEN if the model is private"
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return UserError(f"{model_id} has no revision {revision}; check --revision")
    return HubUnreachableError(
        f"{constants.ENDPOINT} answered {status} for {model_id}; "
        "check the model id, --revision and HF_TOKEN, or try again later"
    )


def _token_source() -> str:
    variables = (name for name in _TOKEN_VARIABLES if os.environ.get(name, "").strip())
    return next(variables, constants.HF_TOKEN_PATH)
