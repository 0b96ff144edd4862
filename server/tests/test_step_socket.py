"""Steps over the plain socket, as the router sends them to a shard on its own machine."""

import socket
import struct
from contextlib import ExitStack

import grpc
import pytest

from logged import logged_from
from runners import both_runners, model_of
from steps import GREEDY, TIMEOUT, connected, limits, masks, step
from text_generation_server.pb import shard_pb2 as pb
from text_generation_server.pb.shard_pb2_grpc import ShardStub
from text_generation_server.service.server import start_server
from text_generation_server.service.servicer import ShardServicer

FIRST = step((0, 0, 24), admit=[{"slot": 0}])
MASKED = step((0, 0, 24), admit=[{"slot": 0}], awaits_masks=True)

pytestmark = both_runners


class Stream:
    def __init__(self, path, name):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(TIMEOUT)
        self.socket.connect(f"{path}.steps")
        self.write(name.encode())

    def write(self, message):
        self.socket.sendall(struct.pack(">I", len(message)) + message)

    def send(self, **kind):
        self.write(pb.StepInput(**kind).SerializeToString())

    def receive(self):
        """The next response, or None once the shard has closed the connection."""
        if not (length := self.socket.recv(4)):
            return None
        return pb.StepResponse.FromString(self.socket.recv(*struct.unpack(">I", length)))


class Shard:
    def __init__(self, path, stack):
        self._path, self._stack = path, stack
        self.stub = ShardStub(stack.enter_context(grpc.insecure_channel(f"unix:{path}")))

    def connect(self, name):
        stream = Stream(self._path, name)
        self._stack.enter_context(stream.socket)
        return stream

    def call(self, name):
        return self.stub.Step(iter(()), metadata=[("step-socket", name)], timeout=TIMEOUT)

    def open(self, name="a"):
        return self.connect(name), self.call(name)


@pytest.fixture
def shard(kind, tmp_path_factory):
    path = tmp_path_factory.mktemp("s") / "shard"
    server = start_server(ShardServicer(model_of(kind, "float32"), None, None), path)
    with ExitStack() as stack:
        stack.callback(lambda: server.stop(grace=None).wait())
        stack.enter_context(connected(path)).call("Warmup", limits())
        yield Shard(path, stack)


def test_steps_and_masks_are_answered_on_the_socket(shard):
    stream, call = shard.open()
    stream.send(step=FIRST)
    stream.send(step=step((0, 24, 1)))
    stream.send(step=step((0, 25, 1), awaits_masks=True))
    assert [stream.receive().token_ids[0] for _ in range(2)] == GREEDY[:2]
    stream.send(masks=masks({0: [7]}))
    assert stream.receive().token_ids == [7]
    stream.socket.close()
    assert list(call) == []


def test_a_failed_step_closes_the_socket_and_the_call_says_why(shard):
    stream, call = shard.open()
    stream.send(step=FIRST)
    stream.send(step=FIRST)
    assert stream.receive().token_ids == GREEDY[:1]
    assert stream.receive() is None
    assert call.code() == grpc.StatusCode.INTERNAL
    assert "slot 0 was admitted to while in use" in call.details()


def test_hanging_up_is_no_error_even_in_the_middle_of_a_step_or_a_message(shard):
    with logged_from("WARNING") as lines:
        stream, call = shard.open()
        stream.send(step=MASKED)
        stream.socket.sendall(b"\0\0\0\x09cut")
        stream.socket.close()
        assert call.code() == grpc.StatusCode.OK
    assert lines == []


def test_cancelling_the_call_closes_the_socket(shard):
    stream, call = shard.open()
    call.initial_metadata()
    call.cancel()
    assert stream.receive() is None


def test_a_call_takes_only_the_connection_that_it_names(shard):
    abandoned = shard.connect("a")
    stream, _call = shard.open("b")
    stream.send(step=FIRST)
    assert stream.receive().token_ids == GREEDY[:1]
    assert abandoned.receive() is None
    refused = shard.call("a")
    assert refused.code() == grpc.StatusCode.UNAVAILABLE
    assert "not connected to" in refused.details()
