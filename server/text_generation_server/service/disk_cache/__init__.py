"""The prefix cache on disk. The router decides what to move, and this package finds the files."""

import errno
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from loguru import logger

from text_generation_server.backends.base import Backend
from text_generation_server.backends.options import DiskCacheOptions
from text_generation_server.pb.shard_pb2 import TransferRequest, TransferResponse, WarmupRequest
from text_generation_server.runner import ModelRunner
from text_generation_server.runner.cpu import CpuModelRunner
from text_generation_server.runner.model import ServedModel
from text_generation_server.service.disk_cache import keys
from text_generation_server.service.disk_cache.store import PrefixStore
from text_generation_server.utils.cache_folder import CacheFolder
from text_generation_server.utils.errors import UserError

_FULL_OR_READ_ONLY = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)


class StreamReplacedError(Exception):
    """The blocks that a transfer names belong to a newer stream of steps."""


def open_folder(options: DiskCacheOptions, backend: Backend) -> CacheFolder | None:
    """Call it on every shard, before the model is loaded."""
    is_on = options.directory is not None
    backend.group.require_same("having --prefix-cache-dir", is_on, "give it to every node, or none")
    if options.directory is None:
        return None
    if backend.instruction_set is None:
        raise UserError(
            f"--prefix-cache-dir needs the cpu backend, but this shard has {backend.description} "
            f"on {backend.device_type}; leave it out, or set --backend cpu"
        )
    try:
        path = Path(options.directory).expanduser() / "shardline-prefixes"
        folder = CacheFolder(path, int(options.size_gib * 2**30))
    except OSError as error:
        problem = f"Cannot use --prefix-cache-dir {options.directory}: {error.strerror}"
        if error.errno not in _FULL_OR_READ_ONLY:
            raise UserError(f"{problem}; give a folder of this user's own, or a new one") from error
        logger.warning(f"{problem}; prefixes are kept in memory only")
        return None
    logger.info(f"Keeping up to {options.size_gib:g} GiB of prefixes in {folder.path}")
    return folder


def create_disk_cache(
    folder: CacheFolder | None, model: ServedModel, fingerprints: Mapping[str, str]
) -> "DiskCache | None":
    """Call it on every shard, since they exchange their fingerprints."""
    of_all_shards = model.backend.group.all_gather_object(keys.of_files(fingerprints))
    return DiskCache(folder, model, of_all_shards) if folder else None


class DiskCache:
    """Runs transfers on the caches of the newest runner, for the newest stream of steps."""

    def __init__(self, folder: CacheFolder, model: ServedModel, file_digests: list[str]) -> None:
        self._folder, self._model = folder, model
        self._model_key = keys.of_model(model, file_digests)
        self._store: PrefixStore | None = None
        self._stream_id: int | None = None
        self._num_running = 0
        self._changed = threading.Condition()

    def detach(self) -> None:
        """Lets go of the runner's caches, so that they can be freed."""
        with self._changed:
            self._store = self._stream_id = None

    def attach(self, runner: ModelRunner[Any], limits: WarmupRequest) -> None:
        assert isinstance(runner, CpuModelRunner)
        model, sizes = self._model, runner.sizes
        # The frequencies of some kinds of RoPE depend on the length.
        length = limits.max_total_tokens or model.default_positions
        root = keys.extend(self._model_key, [length, bool(sizes.num_window_blocks)])
        self._store = PrefixStore(self._folder, root, model.caches, runner.caches, sizes)

    def begin_stream(self, stream_id: int) -> None:
        """Waits for the old stream's transfers, whose blocks the new one takes to be free."""
        with self._changed:
            self._stream_id = None
            self._changed.wait_for(lambda: not self._num_running)
            self._stream_id = stream_id

    def transfer(self, request: TransferRequest) -> TransferResponse:
        with self._changed:
            if self._store is None or request.stream_id != self._stream_id:
                raise StreamReplacedError("a newer stream of steps has replaced this transfer's")
            store = self._store
            self._num_running += 1
        try:
            return store.transfer(request)
        except Exception:
            # An error would restart the stream, and the request would then meet it again.
            logger.exception("The prefix cache on disk has failed, which counts as a miss")
            return TransferResponse()
        finally:
            with self._changed:
                self._num_running -= 1
                self._changed.notify_all()
