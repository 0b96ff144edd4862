"""Resumes a download that a killed process left behind.

huggingface_hub resumes only within one call: each call writes to a file with a random name, which
no later call reads or deletes. This module alone knows the cache's names for partial blobs and
locks. If they change, it finds nothing, and the download starts again from the first byte.
"""

import hashlib
from pathlib import Path
from uuid import uuid4

from huggingface_hub import RepoFile, hf_hub_url
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import WeakFileLock, build_hf_headers  # type: ignore[attr-defined]
from loguru import logger

from text_generation_server.checkpoint.hub.access import token
from text_generation_server.checkpoint.hub.progress_bar import silent_bar
from text_generation_server.utils.progress import Transfer


def resume_partial_blob(model_id: str, snapshot: Path, transfer: Transfer, file: RepoFile) -> None:
    """Completes the longest partial copy of `file`, if there is one, and deletes the others."""
    if file.lfs is None or not file.lfs.sha256.isalnum():
        return
    digest, repository = file.lfs.sha256, snapshot.parent.parent
    blob, pattern = repository / "blobs" / digest, f"{digest}*.incomplete"
    if not any(blob.parent.glob(pattern)):
        return
    # A download that is still running holds this lock.
    lock = repository.parent / ".locks" / repository.name / f"{digest}.lock"
    lock.parent.mkdir(parents=True, exist_ok=True)
    with WeakFileLock(lock):
        leftovers = sorted(blob.parent.glob(pattern), key=lambda path: path.stat().st_size)
        if leftovers and not blob.exists() and (done := leftovers[-1].stat().st_size) <= file.size:
            # On a file system without locks, the rename stops a live download from publishing it.
            partial = leftovers.pop().rename(f"{blob}.{uuid4().hex[:8]}.incomplete")
            logger.info(f"Resuming {file.path} after {done / 1e6:,.0f} MB")
            transfer.skip(done)
            with partial.open("ab") as output:
                http_get(
                    hf_hub_url(model_id, file.path, revision=snapshot.name),
                    output,
                    resume_size=output.tell(),
                    headers=build_hf_headers(token=token()),
                    expected_size=file.size,
                    tqdm_class=silent_bar(transfer),
                )
            with partial.open("rb") as whole:
                is_intact = hashlib.file_digest(whole, "sha256").hexdigest() == digest
            if is_intact:
                partial.rename(blob)
            else:
                logger.warning(f"The earlier part of {file.path} was damaged, so it starts again")
                leftovers.append(partial)
        for leftover in leftovers:
            leftover.unlink()
