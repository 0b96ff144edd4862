"""Two steps in flight: one thread queues steps on the device while another answers them."""

import threading
from collections.abc import Callable, Iterable, Iterator
from queue import SimpleQueue

from text_generation_server.pb.shard_pb2 import StepRequest, StepResponse
from text_generation_server.runner.base import PendingStep


def overlapped(
    requests: Iterable[StepRequest], launch: Callable[[StepRequest], PendingStep]
) -> Iterator[StepResponse]:
    """Launches each request when it arrives, and yields each response when it is ready.

    One thread could not do both: waiting for a request would hold back a response that the router
    may need first, and waiting for a response would leave the device with nothing to do next.
    An error is raised only after the responses of the earlier steps have been yielded.
    """
    launched: SimpleQueue[PendingStep | Exception | None] = SimpleQueue()
    abandoned = threading.Event()

    def launch_all() -> None:
        try:
            for request in requests:
                if abandoned.is_set():
                    break
                launched.put(launch(request))
        except Exception as error:
            launched.put(error)
        finally:
            launched.put(None)

    threading.Thread(target=launch_all, name="launch", daemon=True).start()
    try:
        while (pending := launched.get()) is not None:
            if isinstance(pending, Exception):
                raise pending
            yield pending()
    finally:
        abandoned.set()
