"""Finds Triton a folder for its compiled kernels. Without one, every kernel fails to compile."""

import atexit
import os
import shutil
import tempfile
from pathlib import Path

from loguru import logger
from triton import knobs


def use_writable_cache() -> None:
    """Keeps Triton's own choice if it can. Call this before anything is compiled.

    The image's cache is in a volume, which may be read-only, or have been filled by another user.
    """
    wanted = Path(knobs.cache.dir)
    problem = _problem_with(wanted)
    if problem is None:
        return
    folder = Path(f"{wanted}-{os.getuid()}")
    if _problem_with(folder) is None:
        logger.info(f"Triton's cache is {folder}, because {wanted} cannot be used: {problem}")
    else:
        folder = Path(tempfile.mkdtemp(prefix="triton-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        logger.warning(
            f"Kernels will be compiled at every start, because {wanted} cannot be used: {problem}; "
            "set TRITON_CACHE_DIR to a writable folder"
        )
    os.environ["TRITON_CACHE_DIR"] = str(folder)


def _problem_with(folder: Path) -> str | None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        return error.strerror
    # Triton keeps its launchers there, as shared libraries.
    return "it is mounted with noexec" if os.statvfs(folder).f_flag & os.ST_NOEXEC else None
