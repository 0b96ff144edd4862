"""Finds, loads and saves a sequence's prefix, across the three pools.

A file's modification time is its last use, less a microsecond for each block before it. So the
folder evicts the least recently used prefix from its end, and what is left can still be used.
"""

import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, takewhile

from text_generation_server import _kernels
from text_generation_server.backends.cache import Cache, CacheConfig, CacheSizes
from text_generation_server.pb.shard_pb2 import ResumePoint, TransferRequest, TransferResponse
from text_generation_server.service.disk_cache.files import Entry, PoolFiles, Warnings, runs
from text_generation_server.service.disk_cache.keys import of_blocks
from text_generation_server.utils.cache_folder import EVICTION_SLACK, CacheFolder

# More threads than this gain nothing, since a load is bound by memory or by the disk.
_MAX_THREADS = 8
_NS_PER_BLOCK = 1000


class PrefixStore:
    def __init__(
        self,
        folder: CacheFolder,
        root: bytes,
        config: CacheConfig,
        caches: Mapping[str, Cache],
        sizes: CacheSizes,
    ) -> None:
        self._root, self._block_size, self._warnings = root, config.backend.block_size, Warnings()
        self._window = config.window if sizes.num_window_blocks else 0
        sliding = [
            name for name, of in config.specs.items() if self._window and of.attention.window
        ]
        full = [name for name in config.specs if name not in sliding]
        self._blocks, self._window_blocks, self._states = (
            PoolFiles(folder, kind, [caches[name] for name in names], self._warnings)
            for kind, names in (
                ("block", full),
                ("window", sliding),
                ("state", list(config.states)),
            )
        )
        self._threads = min(_kernels.usable_cores(), _MAX_THREADS)
        # A prefix that outgrew the folder would evict its own blocks, and leave gaps.
        self._room = int(folder.max_bytes * (1 - EVICTION_SLACK)) // config.backend.group.size

    def transfer(self, request: TransferRequest) -> TransferResponse:
        keys = of_blocks(self._root, request.adapter, request.token_ids, self._block_size)
        match request.kind:
            case TransferRequest.LOAD:
                return self._load(keys, request)
            case TransferRequest.SAVE:
                return self._save(keys, request)
            case _:
                return self._find(keys, request.first_block)

    def _find(self, keys: list[str], first: int) -> TransferResponse:
        end = first + len(list(takewhile(self._blocks.contains, keys[first:])))
        points = self._resume_points(keys[:end], first)
        return TransferResponse(num_blocks=end, resume_points=points)

    def _load(self, keys: list[str], request: TransferRequest) -> TransferResponse:
        """It reads on past a bad file, so that one load removes all of them."""
        blocks = list(map(Entry, keys[request.first_block :], request.blocks))
        window_blocks, states = _entries_of(request.resume_point, keys)
        parts = (self._blocks, blocks), (self._states, states), (self._window_blocks, window_blocks)
        with ThreadPoolExecutor(self._threads) as threads:
            results = [threads.map(files.read, runs(entries)) for files, entries in parts]
        failed = [set(chain.from_iterable(of_runs)) for of_runs in results]

        sound_blocks = list(takewhile(lambda block: block.key not in failed[0], blocks))
        response = TransferResponse(num_blocks=request.first_block + len(sound_blocks))
        for (files, entries), bad in zip(parts, failed, strict=True):
            response.bytes += files.file_bytes * (len(entries) - len(bad))
        if request.HasField("resume_point") and not any(failed):
            response.resume_points.append(request.resume_point.point)
            self._touch_resume_point(keys[: request.resume_point.point], time.time_ns())
        return response

    def _save(self, keys: list[str], request: TransferRequest) -> TransferResponse:
        now, response = time.time_ns(), TransferResponse()

        def keep(files: PoolFiles, index: int, number: int | None) -> bool:
            """Marks the file of a block's index as used, or writes it if its number is given."""
            used = now - index * _NS_PER_BLOCK
            if files.touch(keys[index], used):
                return True
            written = number is not None and files.write(Entry(keys[index], number), used)
            response.bytes += files.file_bytes * written
            return written

        numbers = dict(enumerate(request.blocks, request.first_block))
        for index in range(self._count_fitting(len(keys))):
            if not keep(self._blocks, index, numbers.get(index)):
                break
            response.num_blocks += 1

        resume_point, point = request.resume_point, request.resume_point.point
        if 0 < point <= response.num_blocks:
            window = enumerate(resume_point.window_blocks, point - len(resume_point.window_blocks))
            has_window = all(keep(self._window_blocks, *block) for block in window)
            if has_window and resume_point.HasField("state"):
                keep(self._states, point - 1, resume_point.state)
        response.resume_points.extend(self._resume_points(keys[: response.num_blocks], 0))
        # Earlier points are left to age, or a conversation would keep one for each of its turns.
        if response.resume_points:
            self._touch_resume_point(keys[: response.resume_points[-1]], now)
        return response

    def _count_fitting(self, num_blocks: int) -> int:
        """How many of a prefix's blocks the folder has room for, beside one resume point."""
        window_blocks = num_blocks - self._first_window_block(num_blocks)
        room = self._room - self._states.file_bytes - window_blocks * self._window_blocks.file_bytes
        count = max(room // max(self._blocks.file_bytes, 1), 0)
        if count < num_blocks:
            self._warnings.log(
                f"--prefix-cache-size has room for only {count * self._block_size} tokens of a "
                f"sequence with {num_blocks * self._block_size}; raise it to keep them all"
            )
        return min(count, num_blocks)

    def _resume_points(self, keys: list[str], first: int) -> list[int]:
        """The points past `first` that have their state, and their window from `first` on."""
        if not (self._window or self._states.file_bytes):
            return []
        points, last_gap = [], 0
        for point, key in enumerate(keys[first:], first + 1):
            if not self._window_blocks.contains(key):
                last_gap = point
            if self._first_window_block(point) >= last_gap and self._states.contains(key):
                points.append(point)
        return points

    def _touch_resume_point(self, keys: list[str], now: int) -> None:
        used = now - len(keys) * _NS_PER_BLOCK
        self._states.touch(keys[-1], used)
        for key in keys[self._first_window_block(len(keys)) :]:
            self._window_blocks.touch(key, used)

    def _first_window_block(self, point: int) -> int:
        """The first block that the token after `point` whole blocks sees in a sliding layer."""
        first_seen = max(point * self._block_size + 1 - self._window, 0)
        return first_seen // self._block_size


def _entries_of(resume_point: ResumePoint, keys: Sequence[str]) -> tuple[list[Entry], list[Entry]]:
    """The window blocks, and the state if there is one."""
    point, numbers = resume_point.point, resume_point.window_blocks
    states = [Entry(keys[point - 1], resume_point.state)] if resume_point.HasField("state") else []
    return list(map(Entry, keys[point - len(numbers) : point], numbers)), states
