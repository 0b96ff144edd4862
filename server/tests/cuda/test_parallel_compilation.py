"""Kernels compile side by side, with progress."""

import ast
import gc
import threading
import time
from functools import partial

import pytest
from triton.runtime._async_compile import active_mode

from logged import logged_from
from text_generation_server.backends.cuda.compilation import compile_in_parallel
from text_generation_server.utils import progress


def compile_with(*jobs):
    """Each job stands for a kernel's compilation, which `warmup` hands to the active mode."""

    def warm_up(job):
        mode = active_mode.get()
        # Triton 3.9 takes one more callback than 3.6.
        callbacks = [lambda _: None] * (mode.submit.__code__.co_argcount - 3)
        return mode.submit(job, job, *callbacks)

    return compile_in_parallel("Compiling", [partial(warm_up, job) for job in jobs])


def test_they_run_at_once_and_come_back_in_order(monkeypatch):
    monkeypatch.setattr(progress, "_SHORTEST_PAUSE_SECONDS", 0)
    everyone = threading.Barrier(3, timeout=60)

    def meet(name):
        everyone.wait()
        return name

    with logged_from("INFO") as lines:
        assert compile_with(*(partial(meet, name) for name in "abc")) == ["a", "b", "c"]
    assert lines[0].startswith("Compiling: 33%")


def test_a_collection_cannot_switch_threads_while_one_parses():
    """Python 3.11 would raise "AST constructor recursion depth mismatch"."""

    def parse(depth):
        return parse(depth - 1) if depth else len(ast.parse("f(x[1] + 2)\n" * 2000).body)

    gc.callbacks.append(lambda *_: time.sleep(0.001))
    try:
        assert compile_with(*(partial(parse, depth) for depth in range(4))) == [2000] * 4
    finally:
        gc.callbacks.pop()
    assert gc.isenabled()


def test_a_failure_is_raised_and_spares_later_compilations():
    with pytest.raises(ZeroDivisionError):
        compile_with(lambda: "sound", lambda: 1 / 0)
    assert gc.isenabled()
    assert compile_with(lambda: "sound") == ["sound"]
