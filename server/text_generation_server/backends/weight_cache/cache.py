"""What a shard does with the cache: map its entries before loading, and save new ones after."""

import threading
import time
from collections.abc import Callable
from pathlib import Path

import torch
from loguru import logger

from text_generation_server.backends.base import Backend
from text_generation_server.backends.options import WeightCacheOptions
from text_generation_server.backends.weight_cache import keys
from text_generation_server.backends.weight_cache.entry import Entry
from text_generation_server.backends.weight_cache.file import StaleError, UnusableError
from text_generation_server.backends.weight_cache.folder import Folder
from text_generation_server.backends.weight_cache.weight import CachedWeight
from text_generation_server.checkpoint import Checkpoint, asset_cache
from text_generation_server.checkpoint.weights import Fact
from text_generation_server.distributed import DistributedInfo
from text_generation_server.weights import Weight

_SECONDS_TO_FINISH = 30
"""How long a shard that is told to stop goes on writing."""


class WeightCache:
    """No failure here stops a shard: it is logged, and the weights stay in private memory."""

    def __init__(self, backend: Backend, options: WeightCacheOptions) -> None:
        self._backend, self._threads = backend, torch.get_num_threads()
        self._folder: Folder | None = None
        self._attached: list[tuple[Checkpoint, keys.Key, Entry]] = []
        self._writer: threading.Thread | None = None
        if backend.weight_layout is None:
            if options != WeightCacheOptions():
                logger.info("--weight-cache-* have no effect: only the cpu backend maps weights")
        elif options.size_gib > 0:
            path = asset_cache.root() / "weights"
            if options.directory:
                path = Path(options.directory).expanduser() / "shardline-weights"
            try:
                self._folder = Folder(path, int(options.size_gib * 2**30))
            except OSError as error:
                _warn_of_no_entry(path, error)

    def attach(
        self, checkpoint: Checkpoint, shard: DistributedInfo, model_impl: str | None = None
    ) -> None:
        """From now on, the matrices that `checkpoint` gives are those of its entry."""
        if self._folder is None:
            return
        setting = self._backend.weight_layout, shard.rank, shard.world_size, model_impl or "auto"
        try:
            key = keys.of(checkpoint, setting)
        except OSError as error:
            logger.warning(f"Not using the weight cache: {error}")
            return
        entry = _find(self._folder, key, checkpoint, self._threads) or Entry(checkpoint.tensors)
        checkpoint.cache = _Reads(entry)
        self._attached.append((checkpoint, key, entry))

    def save(self) -> None:
        """Ends the load. New entries are written in the background, so that serving can begin."""
        attached, self._attached, unsaved = self._attached, [], []
        for checkpoint, key, entry in attached:
            checkpoint.cache = None
            is_as_opened = all(file.is_as_opened() for file in checkpoint.recorded_files)
            if entry.has_grown and is_as_opened:
                unsaved.append((key, entry))
        if unsaved:
            self._writer = threading.Thread(target=self._write, args=[unsaved], daemon=True)
            self._writer.start()

    def wait(self) -> None:
        """Waits for the writing to end, but not for long."""
        if self._writer is not None:
            self._writer.join(_SECONDS_TO_FINISH)

    def _write(self, unsaved: list[tuple[keys.Key, Entry]]) -> None:
        folder = self._folder
        assert folder is not None
        for key, entry in unsaved:
            started = time.monotonic()
            try:
                why_not_mapped = folder.store(key, entry.arena, entry.save_index())
            except (OSError, MemoryError, UnusableError) as error:
                _warn_of_no_entry(folder.path, error)
            else:
                logger.info(
                    f"Saved {entry.arena.size / 1e6:,.0f} MB of repacked weights in {folder.path} "
                    f"in {time.monotonic() - started:.1f} s, for later starts"
                )
                if why_not_mapped:
                    logger.info(f"Not mapping the saved weights: {why_not_mapped}")


class _Reads:
    """An entry as a checkpoint's `ReadCache`."""

    def __init__(self, entry: Entry) -> None:
        self._entry = entry

    def weight(self, key: tuple[object, ...], read: Callable[[], Weight]) -> Weight:
        return CachedWeight(self._entry, key, read)

    def fact(self, key: tuple[object, ...], find: Callable[[], Fact]) -> Fact:
        return self._entry.remember(keys.digest(key), find)


def _find(folder: Folder, key: keys.Key, checkpoint: Checkpoint, threads: int) -> Entry | None:
    try:
        arena, index, why_copied = folder.find(key, threads)
    except FileNotFoundError:
        return None
    except StaleError:
        logger.info("Repacking the weights, since the checkpoint or Shardline has changed")
        return None
    except (OSError, UnusableError) as error:
        logger.warning(
            f"Repacking the weights, since entry {key.name} in {folder.path} cannot be used: "
            f"{_reason(error)}"
        )
        return None
    weights = f"{arena.size / 1e6:,.0f} MB of repacked weights from {folder.path}"
    logger.info(f"Read {weights}: {why_copied}" if why_copied else f"Mapped {weights}")
    return Entry(checkpoint.tensors, arena, index)


def _warn_of_no_entry(folder: Path, error: Exception) -> None:
    logger.warning(
        f"Cannot keep the repacked weights in {folder} ({_reason(error)}), so the next start "
        "repacks them again; see --weight-cache-dir and --weight-cache-size"
    )


def _reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)
