"""Lets the vision tower take turns with the steps."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch


class ComputeLock:
    """Whoever computes holds it: a step, or the vision tower for one layer at a time."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting_steps: set[int] = set()
        self.release = self._lock.release

    def acquire(self) -> None:
        self._waiting_steps.add(thread := threading.get_ident())
        self._lock.acquire()
        self._waiting_steps.remove(thread)

    __enter__ = acquire

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    @contextmanager
    def in_turns(self, threads: int) -> Iterator[Callable[[], None]]:
        """Holds the lock for work on torch's threads, which calls the result between its parts.

        If a step is waiting then, the steps get as much time as the last part took.
        """
        began, usual = 0.0, 0

        def begin() -> None:
            nonlocal began, usual
            self._lock.acquire()
            began, usual = time.monotonic(), torch.get_num_threads()
            torch.set_num_threads(threads)

        def end() -> None:
            torch.set_num_threads(usual)
            self._lock.release()

        def give_way() -> None:
            if self._waiting_steps:
                end()
                time.sleep(time.monotonic() - began)
                begin()

        begin()
        try:
            yield give_way
        finally:
            end()
