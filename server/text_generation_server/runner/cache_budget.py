"""Divides a shard's memory among the KV cache, its sliding-window layers and recurrent states."""

from text_generation_server.backends.cache import CacheConfig, CacheSizes
from text_generation_server.pb.shard_pb2 import Pool, WarmupRequest, WarmupResponse
from text_generation_server.runner.proposers import Proposer

# The router saves a checkpoint at every so many tokens, and a few more for each request.
_TOKENS_PER_CHECKPOINT = 128
_CHECKPOINTS_PER_SLOT = 4
# A prefix can be reused at any point among this many recent tokens, however narrow the window is.
_CACHED_WINDOW_TOKENS = 8192
# Blocks that no layer uses still cost the router's memory, as the index of its prefix cache.
_MAX_IDLE_EMPTY_BLOCKS = 1 << 16
# A checkpoint can be as large as thousands of tokens' blocks, and is of no use without them.
_IDLE_SHARE_OF_STATES = 0.75


class CacheBudget:
    def __init__(
        self, caches: CacheConfig, limits: WarmupRequest, proposer: Proposer | None = None
    ) -> None:
        self._limits, self._blocks_for = limits, caches.blocks_for
        self._context = limits.max_total_tokens or limits.max_cache_tokens
        # Memory plays no part in this choice, so that every shard makes the same one.
        has_window_pool = limits.allows_window_pool and caches.window < self._context
        self._window = caches.window if has_window_pool else 0
        self._ring_size = max(limits.max_row_draft_tokens, 1)
        self._window_bytes = caches.window_block_bytes if self._window else 0
        self._block_bytes = caches.block_bytes - self._window_bytes
        if proposer and limits.max_row_draft_tokens:
            self._block_bytes += proposer.block_bytes
        self._state_bytes = caches.state_bytes(self._ring_size)

    def sizes(self, num_blocks: int, num_states: int) -> CacheSizes:
        """The caches in which every layer has `num_blocks`, and any recurrent one `num_states`."""
        num_states = num_states if self._state_bytes else 0
        num_window_blocks = num_blocks if self._window else 0
        return CacheSizes(num_blocks, num_states, self._ring_size, num_window_blocks)

    def total_bytes(self, sizes: CacheSizes) -> int:
        return (
            sizes.num_blocks * self._block_bytes
            + sizes.num_window_blocks * self._window_bytes
            + sizes.num_states * self._state_bytes
        )

    @property
    def least_bytes(self) -> int:
        return self.total_bytes(self.sizes(1, 1))

    def divide(self, memory: int) -> CacheSizes:
        """The largest useful caches that fit in `memory`, or the smallest if none does."""
        memory = max(memory, self.least_bytes)
        num_states = self._count_states(memory) if self._state_bytes else 0
        memory -= num_states * self._state_bytes
        num_window_blocks = self._count_window_blocks(memory) if self._window else 0
        memory -= num_window_blocks * self._window_bytes
        num_blocks = self._blocks_for(self._limits.max_cache_tokens)
        if self._block_bytes:
            num_blocks = min(num_blocks, memory // self._block_bytes)
        return CacheSizes(num_blocks, num_states, self._ring_size, num_window_blocks)

    def describe(self, sizes: CacheSizes, idle_memory: int | None) -> WarmupResponse:
        """`idle_memory` bounds what all the pools together keep for no request."""
        idle_blocks, idle_states = (None, None) if idle_memory is None else self._idle(idle_memory)
        response = WarmupResponse(
            num_blocks=sizes.num_blocks,
            max_idle_blocks=idle_blocks if self._block_bytes else _MAX_IDLE_EMPTY_BLOCKS,
            window=self._window,
            all_layers_slide=bool(self._window) and not self._block_bytes,
        )
        if self._window:
            size, each = sizes.num_window_blocks, self._window_bytes
            response.window_blocks.CopyFrom(Pool(size=size, max_idle=idle_blocks, bytes_each=each))
        if self._state_bytes:
            size, each = sizes.num_states, self._state_bytes
            response.states.CopyFrom(Pool(size=size, max_idle=idle_states, bytes_each=each))
        return response

    def _idle(self, memory: int) -> tuple[int, int]:
        """How many blocks each pool of them may keep, and how many checkpoints go with those.

        The ends of messages and answers need about as many checkpoints as the grid does.
        """
        states = 0
        if self._state_bytes:
            states = self._count_checkpoints(memory, _TOKENS_PER_CHECKPOINT // 2)
            states = min(states, int(memory * _IDLE_SHARE_OF_STATES) // self._state_bytes)
        kv_bytes = self._block_bytes + self._window_bytes
        return (memory - states * self._state_bytes) // kv_bytes if kv_bytes else 0, states

    def _count_checkpoints(self, memory: int, tokens: int) -> int:
        """How many fit in `memory` if each comes with the blocks of so many tokens."""
        return memory // self.total_bytes(self.sizes(self._blocks_for(tokens), 1))

    def _count_states(self, memory: int) -> int:
        """States take at most half of the memory, and none that the promised tokens need."""
        limits = self._limits
        wanted = limits.num_slots
        if limits.prefix_caching:
            grid = self._count_checkpoints(memory, _TOKENS_PER_CHECKPOINT)
            grid = min(grid, limits.max_cache_tokens // _TOKENS_PER_CHECKPOINT)
            checkpoints = grid + limits.num_slots * _CHECKPOINTS_PER_SLOT
            wanted += min(checkpoints, self._blocks_for(limits.max_cache_tokens))
        blocks = self._blocks_for(max(limits.min_cache_tokens, 1))
        promised = blocks * self._block_bytes
        promised += min(blocks, self._lone_window_blocks) * self._window_bytes
        return max(min(wanted, min(memory // 2, memory - promised) // self._state_bytes), 1)

    def _count_window_blocks(self, memory: int) -> int:
        """The two pools get as many blocks each, until the windows have all that they can use.

        Before that, the other layers get the longest request's blocks, for up to half of the
        memory, or for more if its length is promised.
        """
        limits = self._limits
        others = (limits.num_slots - 1) * self._blocks_per_window
        wanted = self._lone_window_blocks + others
        if limits.prefix_caching:
            wanted += limits.num_slots * self._blocks_per_window
            wanted += self._blocks_for(_CACHED_WINDOW_TOKENS)
        longest = min(self._blocks_for(self._context) * self._block_bytes, memory // 2)
        promised = self._blocks_for(limits.min_cache_tokens) * self._block_bytes
        left = memory - max(longest, promised)
        count = min(wanted, max(left // self._window_bytes, self._blocks_per_window))
        even = memory // (self._block_bytes + self._window_bytes)
        return min(count, even, self._blocks_for(limits.max_cache_tokens))

    @property
    def _blocks_per_window(self) -> int:
        """With this many a request can go on for ever. A window may start within a block."""
        return self._blocks_for(self._window) + 1

    @property
    def _lone_window_blocks(self) -> int:
        """What one request can use: its window, and two whole steps in flight."""
        return self._blocks_per_window + 2 * self._blocks_for(self._limits.max_step_tokens)
