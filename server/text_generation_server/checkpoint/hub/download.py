"""Fetching weights into the cache: several at once, if they fit, and from where a run stopped."""

from __future__ import annotations

import hashlib
import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import monotonic
from typing import Any
from uuid import uuid4

from huggingface_hub import RepoFile, constants, hf_hub_download, hf_hub_url
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import WeakFileLock, build_hf_headers  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import tqdm
from loguru import logger

from text_generation_server.checkpoint.hub.access import explained, token
from text_generation_server.utils.errors import UserError
from text_generation_server.utils.progress import Transfer

PARALLEL_REQUESTS = 4


def download_weights(model_id: str, snapshot: Path, weights: Sequence[RepoFile]) -> None:
    """`snapshot` is the cache's directory for a commit, and is named after it."""
    sha, size = snapshot.name, sum(file.size for file in weights)
    logger.info(f"Downloading {size / 1e6:,.0f} MB of weights for {model_id}")
    transfer, started = Transfer("Downloading", size), monotonic()

    def resume(file: RepoFile) -> None:
        _finish_interrupted(model_id, snapshot, file, transfer)

    def download(file: RepoFile) -> None:
        bar = bar_feeding(transfer)
        hf_hub_download(model_id, file.path, revision=sha, token=token(), tqdm_class=bar)

    with explained(model_id, sha), ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
        list(pool.map(resume, weights))
        _require_space(model_id, snapshot, weights)
        list(pool.map(download, weights))
    logger.info(f"Downloaded the weights in {monotonic() - started:.0f} s")


def bar_feeding(transfer: Transfer | None) -> type[tqdm]:
    """The library reports bytes only to a progress bar, so give it one that draws nothing."""

    class Bar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            if transfer is not None:
                transfer.advance(n or 0)

        def update_transfer(self, n: float | None = 1) -> None:
            """Bytes on the wire. Without this method, they would be counted by `update` too."""

        def set_transfer_postfix_str(self, postfix: str, refresh: bool = False) -> None:
            """Required beside `update_transfer`."""

    return Bar


def _require_space(model_id: str, snapshot: Path, weights: Sequence[RepoFile]) -> None:
    disk = shutil.disk_usage(snapshot)
    # Some network file systems report no size at all.
    if not disk.total or disk.free >= sum(file.size for file in weights):
        return
    plans = (  # Another revision may have brought the same bytes.
        hf_hub_download(model_id, file.path, revision=snapshot.name, token=token(), dry_run=True)
        for file in weights
    )
    needed = sum(file.size for file, plan in zip(weights, plans, strict=True) if plan.will_download)
    if needed > disk.free:
        raise UserError(
            f"The weights of {model_id} need {needed / 1e6:,.1f} MB, but {constants.HF_HUB_CACHE} "
            f"has {disk.free / 1e6:,.1f} MB free; make room there, or set HF_HUB_CACHE"
        )


def _finish_interrupted(model_id: str, snapshot: Path, file: RepoFile, transfer: Transfer) -> None:
    """Completes the blob that a killed process left. The library would never use or delete it."""
    if file.lfs is None or not file.lfs.sha256.isalnum():
        return
    digest, repository = file.lfs.sha256, snapshot.parent.parent
    blob, pattern = repository / "blobs" / digest, f"{digest}*.incomplete"
    if not any(blob.parent.glob(pattern)):
        return
    lock = repository.parent / ".locks" / repository.name / f"{digest}.lock"
    lock.parent.mkdir(parents=True, exist_ok=True)
    with WeakFileLock(lock):  # The library's own, which a download that is still running holds.
        leftovers = sorted(blob.parent.glob(pattern), key=lambda path: path.stat().st_size)
        if leftovers and not blob.exists() and leftovers[-1].stat().st_size <= file.size:
            # Where locks do not work, the new name keeps a living owner from publishing it.
            partial = leftovers.pop().rename(f"{blob}.{uuid4().hex[:8]}.incomplete")
            _append_rest(
                hf_hub_url(model_id, file.path, revision=snapshot.name), partial, file, transfer
            )
            with partial.open("rb") as whole:
                is_sound = hashlib.file_digest(whole, "sha256").hexdigest() == digest
            if is_sound:
                partial.rename(blob)
            else:
                logger.warning(f"The earlier part of {file.path} was damaged, so it starts again")
                leftovers.append(partial)
        for leftover in leftovers:
            leftover.unlink()


def _append_rest(url: str, partial: Path, file: RepoFile, transfer: Transfer) -> None:
    done = partial.stat().st_size
    logger.info(f"Resuming {file.path} after {done / 1e6:,.0f} MB")
    transfer.skip(done)
    with partial.open("ab") as output:
        http_get(
            url,
            output,
            resume_size=done,
            headers=build_hf_headers(token=token()),
            expected_size=file.size,
            tqdm_class=bar_feeding(transfer),
        )
