"""Models from the Hugging Face Hub, kept in its standard cache."""

from __future__ import annotations

import logging
import os
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import (
    HfApi,
    RepoFile,
    constants,
    errors,
    get_cached_repo_tree,
    hf_hub_download,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import tqdm
from loguru import logger

from text_generation_server.checkpoint import files
from text_generation_server.checkpoint.detection import SETTINGS_FILES
from text_generation_server.errors import UserError
from text_generation_server.logs import Progress

_PARALLEL_DOWNLOADS = 4

# The library prints its warnings besides passing them on to our log.
logging.getLogger("huggingface_hub").handlers.clear()


class _HubUnreachableError(UserError):
    pass


@dataclass(frozen=True)
class Snapshot:
    """One commit of a repository. Its small files are on disk, and its weights may be pending."""

    model_id: str
    directory: Path
    pending: Mapping[str, int] = field(default_factory=dict)
    """The size of each weights file that is still to be fetched."""

    @property
    def sha(self) -> str:
        return self.directory.name

    def download_weights(self) -> None:
        if not self.pending:
            return
        size = sum(self.pending.values())
        task = f"Downloading {size / 1e6:,.0f} MB of weights for {self.model_id}"
        logger.info(task)
        bar = _bar_feeding(Progress(task, size))

        def download(name: str) -> None:
            hf_hub_download(self.model_id, name, revision=self.sha, token=_token(), tqdm_class=bar)
            logger.info(f"Downloaded {name}")

        with _explained(self.model_id, self.sha), ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
            list(pool.map(download, self.pending))


def open_snapshot(model_id: str, revision: str, with_weights: bool) -> Snapshot:
    """A complete copy in the cache is used without asking the Hub."""
    with _explained(model_id, revision):
        cached, absent = _find_cached(model_id, revision, with_weights)
    if cached is not None and not absent:
        return cached
    try:
        with _explained(model_id, revision):
            return _fetch_small_files(model_id, revision, with_weights)
    except _HubUnreachableError:
        if cached is None:
            raise
        logger.warning(f"The Hub is out of reach, so {model_id} loads without {', '.join(absent)}")
        return cached


def _find_cached(
    model_id: str, revision: str, with_weights: bool
) -> tuple[Snapshot | None, list[str]]:
    """A snapshot that can be served, and the small files that it is known to lack."""
    # Volumes filled by older TGI images have the repositories directly under HF_HOME.
    for cache in (constants.HF_HUB_CACHE, constants.HF_HOME):
        config = try_to_load_from_cache(model_id, files.CONFIG, cache, revision)
        if not isinstance(config, str):
            continue
        snapshot = Snapshot(model_id, Path(config).parent)
        present = files.list_names(snapshot.directory)
        try:
            tree = get_cached_repo_tree(model_id, revision=snapshot.sha, cache_dir=cache)
            listed = {file.path for file in tree}
        except errors.CachedRepoTreeNotFoundError:
            listed = present | {files.TOKENIZER}
        weights = files.weight_files(listed)
        if not with_weights or (
            weights and present.issuperset(weights) and not files.missing_shards(weights)
        ):
            return snapshot, sorted(_small_files(listed) - present)
    return None, []


def _fetch_small_files(model_id: str, revision: str, with_weights: bool) -> Snapshot:
    if constants.is_offline_mode():
        raise errors.OfflineModeIsEnabled
    api = HfApi(token=_token())
    entries = list(api.list_repo_tree(model_id, revision=revision))
    if any(entry.path == files.NAMED_TEMPLATES for entry in entries):
        entries += api.list_repo_tree(model_id, files.NAMED_TEMPLATES, revision=revision)
    sizes = {entry.path: entry.size for entry in entries if isinstance(entry, RepoFile)}
    weights = []
    if with_weights:
        remedy = "" if files.weight_files(sizes) else _suggest_revisions(api, model_id, revision)
        weights = files.require_weights(sizes, f"Revision {revision} of {model_id}", remedy)
    # Unlike single downloads, this records the revision's commit and file list in the cache.
    directory = snapshot_download(
        model_id,
        revision=revision,
        allow_patterns=[*_small_files(sizes), files.MODEL_CARD],
        token=_token(),
        tqdm_class=_bar_feeding(None),
    )
    pending = {name: sizes[name] for name in weights if not Path(directory, name).is_file()}
    return Snapshot(model_id, Path(directory), pending)


def _small_files(listed: Collection[str]) -> set[str]:
    older = () if files.TOKENIZER in listed else files.OLDER_TOKENIZER_FILES
    others = {files.CONFIG, *SETTINGS_FILES, *older}
    return files.text_files(listed) | others.intersection(listed)


def _suggest_revisions(api: HfApi, model_id: str, revision: str) -> str:
    """Quantized repositories often keep each bitrate on a branch, and nothing on `main`."""
    try:
        branches = {branch.name for branch in api.list_repo_refs(model_id).branches} - {revision}
    except errors.HfHubHTTPError:  # Mirrors need not list branches.
        branches = set()
    choices = f" (its branches are {', '.join(sorted(branches))})" if branches else ""
    return f"choose another with --revision{choices}"


def _token() -> str | None:
    """None leaves the library to find HF_TOKEN or a saved login."""
    return os.environ.get("HF_API_TOKEN") or None


def _bar_feeding(progress: Progress | None) -> type[tqdm]:
    """The library reports bytes only to a progress bar, so give it one that draws nothing."""

    class Bar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            if progress is not None:
                progress.advance(n or 0)

        def update_transfer(self, n: float | None = 1) -> None:
            """Bytes on the wire. Without this method, they would be counted by `update` too."""

        def set_transfer_postfix_str(self, postfix: str, refresh: bool = False) -> None:
            """Required beside `update_transfer`."""

    return Bar


@contextmanager
def _explained(model_id: str, revision: str) -> Iterator[None]:
    """Turns the library's errors, which run to many lines, into a cause and a remedy."""
    try:
        yield
    except errors.HFValidationError as error:
        raise UserError(
            f"{model_id!r} is neither a directory nor a Hub id of the form owner/name"
        ) from error
    except errors.GatedRepoError as error:
        raise UserError(
            f"{model_id} is gated; ask for access on its Hub page, and set HF_TOKEN"
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise UserError(
            f"{model_id} is neither a directory nor a model on the Hub; "
            "check the spelling, or set HF_TOKEN if the model is private"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise UserError(f"{model_id} has no revision {revision}; check --revision") from error
    except errors.OfflineModeIsEnabled as error:
        raise _HubUnreachableError(
            f"Revision {revision} of {model_id} is not complete in {constants.HF_HUB_CACHE}, "
            "and HF_HUB_OFFLINE is set; unset it to download the model"
        ) from error
    except (httpx.HTTPError, errors.LocalEntryNotFoundError) as error:
        # A file that could not be fetched is reported as missing from the cache.
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
        if isinstance(cause, errors.HfHubHTTPError):
            raise _HubUnreachableError(
                f"{constants.ENDPOINT} answered {cause.response.status_code} for {model_id}; "
                "check the model id, --revision and HF_TOKEN, or try again later"
            ) from error
        raise _HubUnreachableError(
            f"Cannot reach {constants.ENDPOINT} to download {model_id} ({cause or error}); "
            "check the network and HF_ENDPOINT, or name a local directory"
        ) from error
    except OSError as error:
        raise UserError(
            f"Cannot download {model_id} into {constants.HF_HUB_CACHE} ({error}); "
            "check the free space and permissions there, or set HF_HUB_CACHE"
        ) from error
