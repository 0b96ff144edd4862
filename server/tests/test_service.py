"""The stream of steps over gRPC, and what ends the shard."""

import threading
from contextlib import suppress
from queue import SimpleQueue

import grpc
import pytest
from loguru import logger

from runners import Shard, SimulatedGpuBackend, both_runners, model_of
from steps import GREEDY, TIMEOUT, limits, masks, served, step
from text_generation_server.pb import shard_pb2 as pb
from text_generation_server.runner.base import ModelRunner
from text_generation_server.service import watchdog
from text_generation_server.service.watchdog import Watchdog

FIRST = step((0, 0, 24), admit=[{"slot": 0}])
MASKED = step((0, 0, 24), admit=[{"slot": 0}], awaits_masks=True)


@pytest.fixture
def watchdogs(monkeypatch):
    """They tick only when the test says so."""
    started = []
    monkeypatch.setattr(Watchdog, "start", lambda self: started.append(self))
    return started


@pytest.fixture
def client(kind, tmp_path_factory, watchdogs):
    with served(model_of(kind, "float32"), tmp_path_factory.mktemp("s")) as client:
        yield client


class ExitedError(Exception):
    pass


@pytest.fixture
def exit_lines(monkeypatch):
    """Gets the last line of the log each time that the process would have ended."""
    lines, last = [], SimpleQueue()

    def leave(status):
        assert status != 0
        last.put(lines[-1])
        raise ExitedError

    monkeypatch.setattr(watchdog.os, "_exit", leave)
    sink = logger.add(lambda message: lines.append(message.record["message"]))
    yield last
    logger.remove(sink)


def pass_seconds(dog, seconds):
    with suppress(ExitedError):
        for _ in range(seconds):
            dog.tick()


def signal_when_masks_are_awaited(monkeypatch):
    awaited, launch = threading.Event(), ModelRunner.launch

    def signalling(self, slots, request, read_masks):
        return launch(self, slots, request, lambda: awaited.set() or read_masks())

    monkeypatch.setattr(ModelRunner, "launch", signalling)
    return awaited


@pytest.mark.parametrize("kind", ["cpu"])
def test_a_cpu_asks_for_timed_steps_and_a_bounded_idle_cache(client):
    assert client.call("Info", pb.InfoRequest()).preferred_step_milliseconds == 150
    assert client.call("Warmup", limits()).max_idle_blocks > 0


@both_runners
def test_masks_are_read_after_the_forward_pass_and_also_if_nothing_samples(kind):
    shard, events = Shard(kind), []
    shard.watch_passes(lambda _: events.append("pass"))
    for request in (MASKED, step(release=[0], awaits_masks=True)):
        shard.runner.step(shard.slots, request, lambda: events.append("masks") or masks({}))
    assert events == ["pass", "masks", "masks"]


@both_runners
def test_the_step_before_is_answered_while_masks_are_awaited(client):
    send, responses = client.open()
    send(FIRST)
    send(step((0, 24, 1), awaits_masks=True))
    assert next(responses).token_ids == GREEDY[:1]
    send(masks({0: [77]}))
    send(step(release=[0], awaits_masks=True))
    send(masks({}))
    send(FIRST)
    assert [next(responses).token_ids for _ in range(3)] == [[77], [], GREEDY[:1]]


@both_runners
def test_messages_that_break_the_protocol_end_only_their_stream(client):
    for messages, fault in (
        ([masks({})], "expected step"),
        ([MASKED, FIRST], "expected masks"),
        ([MASKED, pb.Masks(slots=[0], allowed=[b"\xff" * 62])], "fewer than 500 bits"),
    ):
        send, responses = client.open()
        for message in messages:
            send(message)
        with pytest.raises(grpc.RpcError, match=fault):
            next(responses)
    send, responses = client.open()
    send(FIRST)
    assert next(responses).token_ids == GREEDY[:1]


@both_runners
def test_masks_that_never_come_keep_no_new_stream_out(client, monkeypatch):
    awaited = signal_when_masks_are_awaited(monkeypatch)
    send_old, old = client.open()
    send_old(MASKED)
    assert awaited.wait(TIMEOUT)
    send, responses = client.open()
    send(FIRST)
    assert next(responses).token_ids == GREEDY[:1]
    send_old(masks({0: [77]}))
    with pytest.raises(grpc.RpcError, match="a newer stream"):
        next(old)
    send(step((0, 24, 1)))
    assert next(responses).token_ids == GREEDY[1:2]


@both_runners
def test_waiting_for_the_router_is_no_hang(client, watchdogs, exit_lines, monkeypatch):
    awaited = signal_when_masks_are_awaited(monkeypatch)
    send, _responses = client.open()
    send(MASKED)
    assert awaited.wait(TIMEOUT)
    client.call("Warmup", limits())  # Returns only once the step has given up its turn.
    pass_seconds(watchdogs[0], 10_000)
    assert exit_lines.empty()


@pytest.mark.parametrize(("kind", "place"), [("cpu", "launch"), ("gpu", "collect")])
def test_a_step_that_hangs_ends_the_shard(client, watchdogs, exit_lines, monkeypatch, place):
    hanging, freed = threading.Event(), threading.Event()

    def hang(*_):
        hanging.set()
        freed.wait(TIMEOUT)
        return pb.StepResponse

    monkeypatch.setattr(ModelRunner, "launch", hang if place == "launch" else lambda *_: hang)
    send, responses = client.open()
    send(FIRST)
    assert hanging.wait(TIMEOUT)
    pass_seconds(watchdogs[0], 60)
    assert exit_lines.empty()
    pass_seconds(watchdogs[0], 10_000)
    assert "A step of 24 tokens has hung" in exit_lines.get_nowait()
    responses.cancel()
    freed.set()


def test_timeout_grows_with_the_step_and_with_the_slowest_so_far(exit_lines):
    dog = Watchdog(lambda: None)
    dog.seconds_per_token = 0.5
    dog.run(100, lambda: pass_seconds(dog, 500))
    assert exit_lines.empty()
    dog.run(1, lambda: pass_seconds(dog, 10_000))
    assert "has hung for 5001 s" in exit_lines.get_nowait()


class PanicException(BaseException):
    """As PyO3 raises it."""


@pytest.mark.parametrize(
    ("kind", "fault", "words"),
    [
        (
            "gpu",
            RuntimeError("bad address\nHints"),
            "unusable (RuntimeError: bad address)",
        ),
        ("cpu", PanicException("out of bounds"), "kernels failed in a step: out of bounds"),
    ],
)
def test_a_fault_beyond_repair_ends_the_shard(client, exit_lines, monkeypatch, fault, words):
    def fail(*_):
        raise fault

    monkeypatch.setattr(ModelRunner, "launch", fail)
    monkeypatch.setattr(SimulatedGpuBackend.device, "synchronize", fail)
    send, _responses = client.open()
    send(FIRST)
    assert words in exit_lines.get(timeout=TIMEOUT)
