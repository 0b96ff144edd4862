"""Carries the messages of a `Step` call over a plain Unix socket, as `proto/shard.proto` describes.

gRPC's Python server passes every message through several threads, and each hand-over takes a core
from the kernels. Here the thread that computes also reads and writes. The call itself stays gRPC's,
with its guards, its status and its cancellation.
"""

import socket
import struct
import weakref
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import grpc

_METADATA_KEY = "step-socket"
_LENGTH = struct.Struct(">I")
# The router writes a connection's name before it makes the call, so only a stranger is slower.
_NAME_TIMEOUT_SECONDS = 1

_Handler = grpc.RpcMethodHandler


class _HungUpError(grpc.RpcError):
    """The socket has closed. gRPC's own iterator raises an `RpcError` when a call is cancelled."""


class StepSocket(grpc.ServerInterceptor):
    """Listens beside the gRPC socket at `grpc_path`, and so is open to the same users."""

    def __init__(self, grpc_path: Path) -> None:
        self.path = Path(f"{grpc_path}.steps")
        if self.path.is_socket():
            self.path.unlink()
        self._listener = socket.create_server(str(self.path), family=socket.AF_UNIX)
        self._listener.setblocking(False)
        weakref.finalize(self, self._listener.close)

    def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], "_Handler[Any, Any] | None"],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> "_Handler[Any, Any] | None":
        handler = continuation(handler_call_details)
        name = dict(handler_call_details.invocation_metadata).get(_METADATA_KEY)
        if name is None or handler is None or handler.stream_stream is None:
            return handler
        return grpc.stream_stream_rpc_method_handler(partial(self._relay, handler, str(name)))

    def _relay(
        self, handler: Any, name: str, _: object, context: grpc.ServicerContext
    ) -> Iterator[bytes]:
        """Runs the whole call over the connection, and leaves gRPC no message to send."""
        connection = self._accept(name.encode())
        if connection is None:
            context.abort(
                grpc.StatusCode.UNAVAILABLE, f"The router is not connected to {self.path}"
            )
        hang_up = partial(_hang_up, connection)
        context.add_callback(hang_up)
        context.send_initial_metadata(())
        with connection, open(connection.fileno(), "rb", closefd=False) as reader:
            inputs = map(handler.request_deserializer, _frames(reader))
            try:
                with closing(handler.stream_stream(inputs, context)) as responses:
                    for message in map(handler.response_serializer, responses):
                        connection.sendall(_LENGTH.pack(len(message)) + message)
            except (_HungUpError, ConnectionError):
                pass
            finally:
                hang_up()  # A GPU runner reads on a thread of its own, which this wakes.
        return iter(())

    def _accept(self, name: bytes) -> socket.socket | None:
        """The waiting connection with this name. Those before it belong to abandoned calls."""
        expected = _LENGTH.pack(len(name)) + name
        while True:
            try:
                connection, _ = self._listener.accept()
            except BlockingIOError:
                return None
            connection.settimeout(_NAME_TIMEOUT_SECONDS)
            with suppress(OSError):
                if connection.recv(len(expected)) == expected:
                    connection.settimeout(None)
                    return connection
            connection.close()


def _frames(reader: BinaryIO) -> Iterator[bytes]:
    def read(count: int) -> bytes:
        try:
            data = reader.read(count)
        except ConnectionError:
            raise _HungUpError from None
        if len(data) < count:
            raise _HungUpError
        return data

    while True:
        yield read(*_LENGTH.unpack(read(_LENGTH.size)))


def _hang_up(connection: socket.socket) -> None:
    with suppress(OSError):  # It may be closed already.
        connection.shutdown(socket.SHUT_RDWR)
