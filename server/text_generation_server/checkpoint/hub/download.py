"""Downloads weights files into the Hub cache in parallel, after checking the free space."""

import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from time import monotonic

from huggingface_hub import RepoFile, constants, hf_hub_download
from loguru import logger

from text_generation_server.checkpoint.hub.access import explained, token
from text_generation_server.checkpoint.hub.progress_bar import silent_bar
from text_generation_server.checkpoint.hub.resume import resume_partial_blob
from text_generation_server.utils.errors import UserError
from text_generation_server.utils.progress import Transfer

PARALLEL_REQUESTS = 4


def download_weights(model_id: str, snapshot: Path, weights: Sequence[RepoFile]) -> None:
    """`snapshot` is the cache's directory for a commit, and is named after it."""
    sha, size = snapshot.name, sum(file.size for file in weights)
    logger.info(f"Downloading {size / 1e6:,.0f} MB of weights for {model_id}")
    transfer, started = Transfer("Downloading", size), monotonic()

    def download(file: RepoFile) -> None:
        bar = silent_bar(transfer)
        hf_hub_download(model_id, file.path, revision=sha, token=token(), tqdm_class=bar)

    with explained(model_id, sha), ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
        list(pool.map(partial(resume_partial_blob, model_id, snapshot, transfer), weights))
        _require_space(model_id, snapshot, weights)
        list(pool.map(download, weights))
    logger.info(f"Downloaded the weights in {monotonic() - started:.0f} s")


def _require_space(model_id: str, snapshot: Path, weights: Sequence[RepoFile]) -> None:
    disk = shutil.disk_usage(snapshot)
    # Some network file systems report no size at all.
    if not disk.total or disk.free >= sum(file.size for file in weights):
        return
    # A file needs no space if another revision has already cached the same blob.
    dry_runs = (
        hf_hub_download(model_id, file.path, revision=snapshot.name, token=token(), dry_run=True)
        for file in weights
    )
    needed = sum(file.size for file, it in zip(weights, dry_runs, strict=True) if it.will_download)
    if needed > disk.free:
        raise UserError(
            f"The weights of {model_id} need {needed / 1e6:,.1f} MB, but {constants.HF_HUB_CACHE} "
            f"has {disk.free / 1e6:,.1f} MB free; make room there, or set HF_HUB_CACHE"
        )
