"""The extension called directly: its operations, and its guards against Python's threads."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event

import numpy as np
import pytest
import torch

from text_generation_server._kernels import Buffer, Engine, KvCache, Matrix, Op, Program
from text_generation_server.backends.specs import Span

ENGINE = Engine("portable", 2)


def embedding_table(rows):
    return Matrix.dense(rows.view(np.uint8), "float32")


def read(buffer, *shape):
    array = np.empty(shape, np.float32)
    ENGINE.read(buffer, array)
    return array


@contextmanager
def repeating(action):
    """Calls `action` over and over in another thread, which gets the GIL whenever it is free."""
    stop, interval = Event(), sys.getswitchinterval()

    def repeat():
        while not stop.is_set():
            action()

    sys.setswitchinterval(1e-4)
    with ThreadPoolExecutor(1) as threads:
        repeated = threads.submit(repeat)
        try:
            yield
        finally:
            stop.set()
            sys.setswitchinterval(interval)
    repeated.result()


def test_learned_positions_are_looked_up_by_position_and_end_with_the_table():
    rows, output = np.arange(20, dtype=np.float32).reshape(5, 4), Buffer(3, 4, False)
    program = Program([Op.embed_positions(embedding_table(rows), output)])
    ENGINE.run(program, [90, 91, 92], [Span(3, 5, [0]), Span(0, 1, [1])], [])
    assert read(output, 3, 4).tolist() == rows[[3, 4, 0]].tolist()
    with pytest.raises(ValueError, match="position is outside the table"):
        ENGINE.run(program, [0], [Span(5, 6, [0])], [])


def test_attention_without_rope_is_plain_causal_attention():
    tokens, size = 37, 8
    rows = torch.randn(tokens, 3 * size, generator=torch.Generator().manual_seed(0))
    qkv, queries, output = (Buffer(tokens, width, False) for width in (3 * size, size, size))
    cache = KvCache((1, 1, size, 0), "float32", False, 2)
    ops = [
        Op.embed(embedding_table(rows.numpy()), 1.0, qkv),
        Op.rotate_and_cache(cache, qkv, None, queries),
        Op.attend(cache, (size**-0.5, False, None, None, None), None, queries, output),
    ]
    ENGINE.run(Program(ops), range(tokens), [Span(0, tokens, [1, 0])], [])
    attention = torch.nn.functional.scaled_dot_product_attention
    expected = attention(*rows[None].split(size, dim=2), is_causal=True)[0]
    torch.testing.assert_close(torch.from_numpy(read(output, tokens, size)), expected)


def test_spans_share_a_block_only_if_each_continues_the_one_before():
    def run(*spans):
        ENGINE.run(Program([]), [0] * sum(span.stop - span.start for span in spans), spans, [])

    run(Span(0, 5, [1, 0]), Span(5, 8, [1, 0]), Span(8, 32, [1, 0]), Span(32, 40, [1, 0]))
    for spans in (
        [Span(0, 5, [0]), Span(4, 8, [0])],
        [Span(0, 5, [0]), Span(5, 8, [0]), Span(5, 8, [0])],
        [Span(0, 32, [0, 0]), Span(32, 33, [0, 0])],
        [Span(0, 5, [0, 0]), Span(5, 33, [0, 0])],
        [Span(5, 8, [0]), Span(0, 5, [1]), Span(5, 8, [0])],
        [Span(5, 8, [0], 0, [0]), Span(0, 5, [1], 0, [1]), Span(5, 8, [1], 0, [0])],
    ):
        with pytest.raises(ValueError, match="one writer"):
            run(*spans)


def test_rows_are_copied_in_and_out_and_never_shared():
    values = np.arange(7 * 100_003, dtype=np.float32).reshape(7, -1)  # Several tasks' worth.
    buffer, source = Buffer(8, values.shape[1], False), values.copy()
    ENGINE.write(buffer, source)
    source[:] = -1
    read(buffer, *values.shape)[:] = -2
    assert np.array_equal(read(buffer, *values.shape), values)


@pytest.mark.parametrize("copy", [ENGINE.read, ENGINE.write])
@pytest.mark.parametrize(("shape", "order"), [((3, 4), "C"), ((2, 3), "C"), ((2, 4), "F")])
def test_an_array_that_does_not_fit_its_buffer_is_refused(copy, shape, order):
    with pytest.raises(ValueError, match="the buffer's width and at most its rows"):
        copy(Buffer(2, 4, False), np.zeros(shape, np.float32, order))


@pytest.mark.parametrize("intruder", ["program", "write"])
def test_a_program_has_its_buffers_to_itself(intruder):
    """The intruder has an engine of its own, so the pools' locks do not keep the two apart."""
    rows, width = 64, 4096
    table = embedding_table(np.array([[1], [3]], np.float32).repeat(width, axis=1))
    x, y, output = (Buffer(rows, width, False) for _ in range(3))
    doublings = [Op.add(x, x, y), Op.add(y, y, x)] * 5
    program = Program([Op.embed(table, 1.0, x), *doublings, Op.add(x, x, output)])
    other, spans = Engine("portable", 1), [Span(0, rows, [0, 1])]
    garbage = np.full((rows, width), np.nan, np.float32)
    actions = {
        "program": lambda: other.run(program, [1] * rows, spans, []),
        "write": lambda: other.write(x, garbage),
    }
    with repeating(actions[intruder]):
        for _ in range(50):
            ENGINE.run(program, [0] * rows, spans, [])
            assert np.unique(read(output, rows, width)).tolist() in ([2**11], [3 * 2**11])


def test_no_python_code_runs_while_logits_are_filtered():
    """Sampling shifts the first row's logits to 0 long before it reaches the last row."""
    logits, seen = np.ones((200, 20_000), np.float32), set()
    logits[:, -1] = -9
    with repeating(lambda: seen.add((logits.item(0), logits.item(-1)))):
        ENGINE.sample(logits, [(None, 5, None, None, None, None)] * len(logits))
    assert logits[-1, -1] == -np.inf
    assert (0.0, -9.0) not in seen


def test_rows_of_logits_that_share_memory_are_refused():
    with pytest.raises(ValueError, match="must not overlap"):
        ENGINE.sample(torch.zeros(1, 9).expand(2, 9).numpy(), [(None,) * 6] * 2)
