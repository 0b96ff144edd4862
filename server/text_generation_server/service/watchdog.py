"""Ends a shard that is alive but can compute no more, so that the launcher starts another."""

import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import NoReturn, TypeVar

from loguru import logger

from text_generation_server.utils import logs

# Enough to compile a kernel, or to read swapped weights back in.
_LEAST_TIMEOUT_SECONDS = 60
# How many times slower than the worst that is known a step must be to count as hung.
_MARGIN = 10

Result = TypeVar("Result")


class Watchdog:
    """It counts its own ticks and reads no clock, so time in a paused container is not a hang."""

    def __init__(self, check_device: Callable[[], None]) -> None:
        self._check_device = check_device
        self.seconds_per_token = 0.0
        """What a step of one token takes. Larger steps take less for each of theirs."""
        self._now = self._longest = 0
        # By thread: when its work began, and the tokens of its step.
        self._watched: dict[int, tuple[int, int]] = {}

    def start(self) -> None:
        threading.Thread(target=self._keep_ticking, name="watchdog", daemon=True).start()

    def run(self, tokens: int, work: Callable[[], Result]) -> Result:
        """Watches over work on a step of `tokens`."""
        thread = threading.get_ident()
        self._watched[thread] = self._now, tokens
        try:
            return work()
        except Exception as error:
            self.require_working_device(error)
            raise
        except BaseException as panic:  # From Rust. gRPC would leave the stream open and silent.
            _end(f"The CPU kernels failed in a step: {panic}")
        finally:
            started, _ = self._watched.pop(thread)
            self._longest = max(self._longest, self._now - started)

    def excuse(self, wait: Callable[[], Result]) -> Result:
        """Interrupts `run` for something that may take any time, such as waiting for the router."""
        thread = threading.get_ident()
        _, tokens = self._watched.pop(thread)
        try:
            return wait()
        finally:
            self._watched[thread] = self._now, tokens

    def require_working_device(self, cause: Exception) -> None:
        """After some faults, such as a stray address, a GPU runs nothing more for this process."""
        try:
            self._check_device()
        except RuntimeError:
            logger.opt(exception=cause).error("A step failed")
            gist = str(cause).partition("\n")[0]
            _end(f"A fault has left the GPU unusable ({type(cause).__name__}: {gist})")

    def tick(self) -> None:
        """A second has passed."""
        self._now += 1
        for thread, (started, tokens) in self._watched.copy().items():
            slowest = max(self._longest, tokens * self.seconds_per_token)
            if (waited := self._now - started) > max(_LEAST_TIMEOUT_SECONDS, _MARGIN * slowest):
                stack = traceback.format_stack(sys._current_frames().get(thread))
                logger.error(f"A step is stuck here:\n{''.join(stack).rstrip()}")
                _end(f"A step of {tokens} tokens has hung for {waited} s")

    def _keep_ticking(self) -> None:
        while True:
            time.sleep(1)
            self.tick()


def _end(cause: str) -> NoReturn:
    logs.fatal(f"{cause}; ending the shard so that it can be restarted")
    os._exit(1)  # An orderly exit would wait for the thread or the device that is stuck.
