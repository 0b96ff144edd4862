"""Exits when a step hangs or the GPU fails for good, so that the launcher restarts the shard."""

import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import NoReturn, TypeVar

from loguru import logger

from text_generation_server.utils import logs

# A healthy step may take this long to compile a kernel or to read swapped weights back in.
_MIN_TIMEOUT_SECONDS = 60
# A step counts as hung when it takes this many times longer than the slowest one expected.
_MARGIN = 10

Result = TypeVar("Result")


class Watchdog:
    """Times steps in its own ticks, not by the clock, so that a paused container is not a hang."""

    def __init__(self, check_device: Callable[[], None]) -> None:
        self._check_device = check_device
        self.seconds_per_token = 0.0
        """The time of a one-token step, which bounds the time per token of larger steps."""
        self._now = self._longest = 0
        # Maps a thread's id to the tick at which its step began, and the step's token count.
        self._watched: dict[int, tuple[int, int]] = {}

    def start(self) -> None:
        threading.Thread(target=self._keep_ticking, name="watchdog", daemon=True).start()

    def run(self, tokens: int, work: Callable[[], Result]) -> Result:
        """Calls `work` under the timeout for a step of that many tokens."""
        thread = threading.get_ident()
        self._watched[thread] = self._now, tokens
        try:
            return work()
        except Exception as error:
            self.require_working_device(error)
            raise
        except BaseException as panic:
            # A Rust panic is not an Exception, and gRPC would leave the stream open and silent.
            _exit(f"The CPU kernels failed in a step: {panic}")
        finally:
            started, _ = self._watched.pop(thread)
            self._longest = max(self._longest, self._now - started)

    def unwatched(self, wait: Callable[[], Result]) -> Result:
        """Suspends the timeout of `run` during an unbounded wait, such as one for the router."""
        thread = threading.get_ident()
        _, tokens = self._watched.pop(thread)
        try:
            return wait()
        finally:
            self._watched[thread] = self._now, tokens

    def require_working_device(self, cause: Exception) -> None:
        """Exits after a sticky CUDA error, such as an illegal address: no later kernel can run."""
        try:
            self._check_device()
        except RuntimeError:
            logger.opt(exception=cause).error("A step failed")
            first_line = str(cause).partition("\n")[0]
            _exit(f"A fault has left the GPU unusable ({type(cause).__name__}: {first_line})")

    def tick(self) -> None:
        """Advances the time by one second, and exits if a step has timed out."""
        self._now += 1
        for thread, (started, tokens) in self._watched.copy().items():
            slowest = max(self._longest, tokens * self.seconds_per_token)
            if (waited := self._now - started) > max(_MIN_TIMEOUT_SECONDS, _MARGIN * slowest):
                stack = traceback.format_stack(sys._current_frames().get(thread))
                logger.error(f"A step is stuck here:\n{''.join(stack).rstrip()}")
                _exit(f"A step of {tokens} tokens has hung for {waited} s")

    def _keep_ticking(self) -> None:
        while True:
            time.sleep(1)
            self.tick()


def _exit(cause: str) -> NoReturn:
    logs.fatal(f"{cause}; ending the shard so that it can be restarted")
    os._exit(1)  # An orderly exit would wait for the thread or the device that is stuck.
