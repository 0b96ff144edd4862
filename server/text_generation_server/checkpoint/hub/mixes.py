"""Finds one GGUF model in a repository, which usually holds many mixes of types."""

from __future__ import annotations

from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from huggingface_hub import (
    HfApi,
    RepoFile,
    constants,
    errors,
    get_cached_repo_tree,
    snapshot_download,
)

from text_generation_server.checkpoint import files
from text_generation_server.checkpoint.gguf import selection
from text_generation_server.checkpoint.gguf.file import GgufFile
from text_generation_server.checkpoint.gguf.source import GgufSource
from text_generation_server.checkpoint.hub import download, retries
from text_generation_server.checkpoint.hub.access import explained, require_connection, token
from text_generation_server.checkpoint.hub.progress_bar import silent_bar
from text_generation_server.checkpoint.hub.ranges import RangeReader
from text_generation_server.checkpoint.hub.snapshot import OnlyGgufError, Snapshot, open_snapshot
from text_generation_server.utils.errors import UserError


class RemoteGgufFile(GgufFile):
    def __init__(self, reader: RangeReader) -> None:
        super().__init__(reader.path)
        self._reader = reader

    def damaged(self, reason: object) -> UserError:
        return self._reader.damaged(reason)

    def _size(self) -> int:
        return self._reader.size

    def _read_into(self, buffer: memoryview, start: int) -> None:
        buffer[:] = self._reader.read(start, start + len(buffer))


def remote_files(snapshot: Snapshot) -> dict[str, GgufFile]:
    """Opens the pending files on the Hub, without downloading them, keyed by name."""

    def open_remote(file: RepoFile) -> tuple[str, GgufFile]:
        remote = RemoteGgufFile(RangeReader(snapshot.model_id, snapshot.sha, file.path, file.size))
        remote.headers()  # Fetched here, so that it happens in parallel.
        return file.path, remote

    with ThreadPoolExecutor(download.PARALLEL_REQUESTS) as pool:
        return dict(pool.map(open_remote, snapshot.pending))


def open_model(
    model_id: str, revision: str, tag: str | None, with_weights: bool
) -> Snapshot | GgufSource:
    """A GGUF model if there is a tag or nothing else. One in the cache needs no request."""
    with explained(model_id, revision):
        if cached := _find_cached(model_id, revision, tag):
            return cached
        if tag is None:
            with suppress(OnlyGgufError):
                return open_snapshot(model_id, revision, files.MODEL, with_weights)
        return _fetch_small_files(model_id, revision, tag)


def _find_cached(model_id: str, revision: str, tag: str | None) -> GgufSource | None:
    for cache in (constants.HF_HUB_CACHE, constants.HF_HOME):
        # Anything that keeps the cache from giving the whole model is left to the Hub to settle.
        with suppress(errors.LocalEntryNotFoundError, UserError):
            found = snapshot_download(
                model_id,
                revision=revision,
                cache_dir=cache,
                allow_patterns=[],
                local_files_only=True,
            )
            snapshot = Snapshot(model_id, Path(found))
            listed = _cached_listing(snapshot, cache, tag)
            if tag is not None or selection.has_only_gguf(listed):
                names = selection.choose(listed, tag, model_id)
                if all((snapshot.directory / name).is_file() for name in names):
                    return GgufSource(snapshot.directory, names, snapshot)
    return None


def _cached_listing(snapshot: Snapshot, cache: str, tag: str | None) -> Collection[str]:
    """The commit's files, as far as the cache knows them."""
    with suppress(errors.CachedRepoTreeNotFoundError):
        tree = get_cached_repo_tree(snapshot.model_id, revision=snapshot.sha, cache_dir=cache)
        return {file.path for file in tree}
    # Another tool filled this cache. Without a tag, the files that it lacks might be preferred.
    present = selection.list_names(snapshot.directory)
    if tag is None and selection.has_only_gguf(present):
        with suppress(UserError):
            require_connection()
            return ()
    return present


def _fetch_small_files(model_id: str, revision: str, tag: str | None) -> GgufSource:
    if constants.is_offline_mode():
        raise errors.OfflineModeIsEnabled
    retries.install()
    entries = HfApi(token=token()).list_repo_tree(model_id, revision=revision, recursive=True)
    listed = {entry.path: entry for entry in entries if isinstance(entry, RepoFile)}
    names = selection.choose(listed, tag, f"Revision {revision} of {model_id}")
    # The repository's own tokenizer is needed if the one in the file is refused.
    small = files.text_files(listed) if files.TOKENIZER in listed else set()
    # Unlike single downloads, this records the revision's commit and file list in the cache.
    found = snapshot_download(
        model_id,
        revision=revision,
        allow_patterns=[
            *small,
            files.MODEL_CARD,
            ".gitattributes",
        ],  # With no match, it would warn.
        token=token(),
        tqdm_class=silent_bar(None),
    )
    (directory := Path(found)).mkdir(parents=True, exist_ok=True)
    pending = [listed[name] for name in names if not (directory / name).is_file()]
    return GgufSource(directory, names, Snapshot(model_id, directory, pending))
