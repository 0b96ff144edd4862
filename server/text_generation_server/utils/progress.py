"""How far a long task has come, as log lines: they read the same in a terminal, a file and JSON."""

import threading
from collections.abc import Collection, Iterator
from time import monotonic
from typing import TypeVar

from loguru import logger

# The pause between lines grows with the time spent, so that a long task does not flood the log.
_SHORTEST_PAUSE_SECONDS = 5.0
_LONGEST_PAUSE_SECONDS = 60.0
_PAUSE_SHARE_OF_ELAPSED = 0.2

Item = TypeVar("Item")


class Progress:
    """Logs nothing for a task that ends within a few seconds. Threads may share an instance."""

    def __init__(self, task: str, total: float) -> None:
        self._task = task
        self._total = total
        self._done = self._skipped = 0.0
        self._started = monotonic()
        self._due = _SHORTEST_PAUSE_SECONDS
        self._lock = threading.Lock()

    def skip(self, amount: float) -> None:
        """Counts work that an earlier run did, and leaves it out of the speed."""
        with self._lock:
            self._skipped += amount

    def advance(self, amount: float) -> None:
        with self._lock:
            self._done += amount
            elapsed = monotonic() - self._started
            left = self._total - self._skipped - self._done
            if elapsed < self._due or self._done <= 0 or left <= 0:
                return
            pause = max(elapsed * _PAUSE_SHARE_OF_ELAPSED, _SHORTEST_PAUSE_SECONDS)
            self._due = elapsed + min(pause, _LONGEST_PAUSE_SECONDS)
            speed = self._done / elapsed
        percent = int(100 * (self._total - left) / self._total)
        logger.info(
            f"{self._task}: {percent}%{self._pace(speed)}, about {_time(left / speed)} left"
        )

    def _pace(self, speed: float) -> str:
        return ""


class Transfer(Progress):
    """Progress in bytes, which also gives the total and the speed."""

    def _pace(self, speed: float) -> str:
        return f" of {self._total / 1e6:,.0f} MB at {speed / 1e6:,.1f} MB/s"


def track(task: str, items: Collection[Item], *, quiet: bool = False) -> Iterator[Item]:
    """Yields the items, and counts each as done when the next is asked for."""
    progress = Progress(task, len(items))
    for item in items:
        yield item
        if not quiet:
            progress.advance(1)


def _time(seconds: float) -> str:
    if seconds < 100:
        return f"{max(seconds, 1):.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"
