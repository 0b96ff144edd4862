"""gRPC interceptors for a shard that is one of several."""

import hmac
import os
import time
from collections.abc import Callable
from typing import Any, NoReturn

import grpc

from text_generation_server.utils import logs

# If a peer's crash caused this exit, the delay lets the launcher see that peer exit first.
_EXIT_DELAY_SECONDS = 0.5

_Handler = grpc.RpcMethodHandler
_Continuation = Callable[[grpc.HandlerCallDetails], "_Handler[Any, Any] | None"]


class RequireSecret(grpc.ServerInterceptor):
    """Refuses every call that lacks `authorization: Bearer SECRET`, before reading its body."""

    def __init__(self, secret: str) -> None:
        self._expected = f"Bearer {secret}".encode()

    def intercept_service(
        self, continuation: _Continuation, handler_call_details: grpc.HandlerCallDetails
    ) -> "_Handler[Any, Any] | None":
        given = dict(handler_call_details.invocation_metadata).get("authorization", "")
        if hmac.compare_digest(str(given).encode(), self._expected):
            return continuation(handler_call_details)
        return grpc.stream_stream_rpc_method_handler(_refuse)


class ExitOnReconnect(grpc.ServerInterceptor):
    """Allows one Warmup call and one Step stream, and ends the process on a second.

    When either breaks off, some shards may have begun a step that the others never got. Their
    collectives would then pair up with those of a later step, so only a restart is safe.
    """

    def __init__(self) -> None:
        self._called: set[str] = set()  # gRPC runs interceptors on one thread, so no lock.

    def intercept_service(
        self, continuation: _Continuation, handler_call_details: grpc.HandlerCallDetails
    ) -> "_Handler[Any, Any] | None":
        method = handler_call_details.method.rpartition("/")[2]
        if method in self._called:
            exit_now(
                "The router is starting over, so the shards may be out of step and must restart"
            )
        # A Step stream before Warmup is refused and computes nothing, so it does not count.
        if method == "Warmup" or (method == "Step" and self._called):
            self._called.add(method)
        return continuation(handler_call_details)


def exit_now(cause: str | None = None) -> NoReturn:
    """Ends the process at once: an orderly exit would wait for threads that wait for a peer."""
    if cause is not None:
        logs.fatal(cause)
        time.sleep(_EXIT_DELAY_SECONDS)
    os._exit(0 if cause is None else 1)


def _refuse(requests: object, context: grpc.ServicerContext) -> NoReturn:
    context.abort(
        grpc.StatusCode.UNAUTHENTICATED,
        "The shard's secret is missing or wrong; set the same SHARD_SECRET on every node",
    )
