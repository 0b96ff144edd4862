"""Finds a revision in the cache or on the Hub, and fetches every needed file but the weights."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import (
    HfApi,
    RepoFile,
    constants,
    errors,
    get_cached_repo_tree,
    snapshot_download,
    try_to_load_from_cache,
)
from loguru import logger

from text_generation_server.checkpoint import files, index
from text_generation_server.checkpoint.gguf import selection
from text_generation_server.checkpoint.hub import download, retries
from text_generation_server.checkpoint.hub.access import explained, require_connection, token
from text_generation_server.checkpoint.hub.progress_bar import silent_bar
from text_generation_server.checkpoint.hub.remote import RemoteFile
from text_generation_server.utils.errors import UserError


class OnlyGgufError(Exception):
    """The repository's only models are GGUF files."""


@dataclass(frozen=True)
class Snapshot:
    """One commit of a repository. Its small files are on disk, and its weights may be pending."""

    model_id: str
    directory: Path
    pending: Sequence[RepoFile] = ()
    """The weights files that are still to be fetched."""

    @property
    def sha(self) -> str:
        return self.directory.name

    def download_weights(self) -> None:
        if self.pending:
            download.download_weights(self.model_id, self.directory, self.pending)

    def remote_weights(self) -> dict[str, RemoteFile]:
        """Opens the pending files on the Hub, without downloading them, keyed by name."""
        if any(file.path.endswith(files.PICKLED) for file in self.pending):
            raise UserError(
                f"{self.model_id} has only pickled weights, which cannot be read from afar; "
                f"run `text-generation-server download-weights {self.model_id}` first"
            )

        def open_remote(file: RepoFile) -> tuple[str, RemoteFile]:
            return file.path, RemoteFile(self.model_id, self.sha, file.path, file.size)

        with ThreadPoolExecutor(download.PARALLEL_REQUESTS) as pool:
            return dict(pool.map(open_remote, self.pending))


def open_snapshot(
    model_id: str, revision: str, contents: files.Contents, with_weights: bool
) -> Snapshot:
    """A copy that is known to be complete in the cache is used without asking the Hub."""
    with explained(model_id, revision):
        cached, absent = _find_cached(model_id, revision, contents, with_weights)
        if cached is not None and absent != [] and _fetch_absent(cached, absent, contents):
            # The commit's file list is in the cache now, and may show that weights are missing.
            cached, _ = _find_cached(model_id, revision, contents, with_weights)
        return cached or _fetch_small_files(model_id, revision, contents, with_weights)


def _find_cached(
    model_id: str, revision: str, contents: files.Contents, with_weights: bool
) -> tuple[Snapshot | None, list[str] | None]:
    """Returns a cached snapshot that can be served, and the small files that it lacks.

    The second is None if the cache has no list of the commit's files, as when `hf_hub_download`
    filled it one file at a time.
    """
    # Volumes filled by older TGI images have the repositories directly under HF_HOME.
    for cache in (constants.HF_HUB_CACHE, constants.HF_HOME):
        config = try_to_load_from_cache(model_id, contents.config, cache, revision)
        if not isinstance(config, str):
            continue
        snapshot = Snapshot(model_id, Path(config).parent)
        present = files.list_names(snapshot.directory)
        absent: list[str] | None
        try:
            tree = get_cached_repo_tree(model_id, revision=snapshot.sha, cache_dir=cache)
            listed = {file.path for file in tree}
            absent = sorted(contents.small_files(listed) - present)
        except errors.CachedRepoTreeNotFoundError:
            # An adapter's only small file is the config that was just found.
            listed, absent = present, [] if contents is files.ADAPTER else None
        older = index.unindexed_weights(snapshot.directory, listed)
        if not with_weights or _has_weights(present - older, listed - older, contents):
            return snapshot, absent
    return None, None


def _fetch_absent(cached: Snapshot, absent: list[str] | None, contents: files.Contents) -> bool:
    """Fetches the small files that `cached` lacks, or warns and returns False.

    They come from the same commit even if its branch has moved, so that the weights stay in use.
    """
    model_id, cache = cached.model_id, cached.directory.parents[2]
    try:
        require_connection()
        with explained(model_id, cached.sha):
            _fetch_small_files(model_id, cached.sha, contents, with_weights=False, cache=cache)
    except UserError as error:
        state = f"lacks {', '.join(absent)}" if absent else "may lack files such as a chat template"
        logger.warning(f"The cached copy of {model_id} {state}, and is used as it is: {error}")
        return False
    return True


def _has_weights(
    present: Collection[str], listed: Collection[str], contents: files.Contents
) -> bool:
    """Whether a full set of weights is present. Pickles count even if the Hub has safetensors."""
    weights = contents.weight_files(present)
    if not weights or files.missing_shards(weights):
        return False
    of_this_kind = [name for name in listed if name.endswith(Path(weights[0]).suffix)]
    return set(weights).issuperset(contents.weight_files(of_this_kind))


def _fetch_small_files(
    model_id: str,
    revision: str,
    contents: files.Contents,
    with_weights: bool,
    cache: Path | None = None,
) -> Snapshot:
    if constants.is_offline_mode():
        raise errors.OfflineModeIsEnabled
    retries.install()  # Every use of the Hub starts here.
    api = HfApi(token=token())
    entries = list(api.list_repo_tree(model_id, revision=revision))
    for folder in [entry.path for entry in entries if files.is_needed_folder(entry.path)]:
        entries += api.list_repo_tree(model_id, folder, revision=revision)
    listed = {entry.path: entry for entry in entries if isinstance(entry, RepoFile)}
    if contents is files.MODEL and not selection.has_other_model(listed):
        everything = api.list_repo_tree(model_id, revision=revision, recursive=True)
        if selection.has_only_gguf({entry.path for entry in everything}):
            raise OnlyGgufError
    place = f"Revision {revision} of {model_id}"
    needs_weights = with_weights and not contents.is_mistaken_adapter(listed)
    if needs_weights and not contents.weight_files(listed):
        remedy = _suggest_revisions(api, model_id, revision, contents)
        contents.require_weights(listed, place, remedy)
    # Unlike single downloads, this records the revision's commit and file list in the cache.
    directory = snapshot_download(
        model_id,
        revision=revision,
        cache_dir=cache,
        allow_patterns=[*contents.small_files(listed), files.MODEL_CARD],
        token=token(),
        tqdm_class=silent_bar(None),
    )
    weights = []
    if needs_weights:  # This needs the index, which was fetched with the small files.
        weights = contents.require_weights(index.current_names(Path(directory), listed), place, "")
    pending = [listed[name] for name in weights if not Path(directory, name).is_file()]
    return Snapshot(model_id, Path(directory), pending)


def _suggest_revisions(api: HfApi, model_id: str, revision: str, contents: files.Contents) -> str:
    """Quantized repositories often keep each bitrate on a branch, and nothing on `main`."""

    def if_it_has_weights(name: str) -> str | None:
        entries = api.list_repo_tree(model_id, revision=name)
        names = {entry.path for entry in entries}
        is_gguf = contents is files.MODEL and selection.has_only_gguf(names)
        return name if is_gguf or contents.weight_files(names) else None

    try:
        refs = api.list_repo_refs(model_id)
        others = sorted({ref.name for ref in (*refs.branches, *refs.tags)} - {revision})
        with ThreadPoolExecutor(download.PARALLEL_REQUESTS) as pool:
            choices = ", ".join(filter(None, pool.map(if_it_has_weights, others)))
    except (errors.HfHubHTTPError, retries.RetriesExhaustedError):
        return "choose another with --revision"  # A mirror may not list branches.
    if not choices:
        return "nor has any other, so check the id"
    return f"choose one that has them with --revision: {choices}"
