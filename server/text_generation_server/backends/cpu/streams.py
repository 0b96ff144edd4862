"""Where operations go: to the threads at once, or into a recording.

A recording is the CPU's twin of a CUDA graph. It is native programs with host operations between
them, over buffers that fit the largest batch.
"""

import weakref
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from text_generation_server._kernels import Blocks, Buffer, Engine, Op, Program
from text_generation_server.backends.base import BatchOperation
from text_generation_server.backends.specs import Batch, Span

Space = TypeVar("Space")


class Shape(NamedTuple):
    capacity: int
    width: int
    for_outputs: bool
    """Whether the rows stand for the batch's output rows, and not for all its tokens."""

    def rows(self, batch: Batch) -> int:
        return len(batch.logits_indices if self.for_outputs else batch.token_ids)


class Stream(ABC):
    """Activations are tensors over native buffers, which the stream finds again by identity."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._places = WeakIdKeyDictionary()

    def shape(self, x: Tensor) -> Shape:
        return self._place(x)[0]

    def buffer(self, x: Tensor) -> Buffer:
        return self._place(x)[1]

    def allocate(self, shape: Shape) -> Tensor:
        return self._view(shape, Buffer(*shape))

    def allocate_blocks(self, shape: Shape, use: Hashable) -> Blocks:
        """Space for a quantized input, valid until the next one with the same shape and `use`."""
        return self.scratch((shape, use), lambda: Blocks(*shape))

    def scratch(self, key: Hashable, make: Callable[[], Space]) -> Space:
        """Working memory, which all that ask with the same `key` may be given in turn."""
        return make()

    def own(self, x: Tensor) -> Tensor:
        """`x` or a copy of it, which an operation can update in place."""
        return x if x in self._places else self._adopt(x)

    @abstractmethod
    def batch_shape(self, batch: Batch, width: int, for_outputs: bool) -> Shape: ...

    @abstractmethod
    def submit(self, op: Op, shape: Shape, batch: Batch | None) -> None:
        """`shape` is that of the output. An operation that reads no batch has None."""

    @abstractmethod
    def submit_to_host(self, update: Callable[..., object], *tensors: Tensor) -> None:
        """`update` gets the rows of each tensor that the batch uses."""

    @abstractmethod
    def _adopt(self, x: Tensor) -> Tensor:
        """A copy of a tensor that this stream did not allocate."""

    def _view(self, shape: Shape, buffer: Buffer) -> Tensor:
        tensor = torch.from_numpy(buffer.array())
        self._places[tensor] = shape, buffer
        return tensor

    def _place(self, x: Tensor) -> tuple[Shape, Buffer]:
        place: tuple[Shape, Buffer] = self._places[self.own(x)]
        return place


class Eager(Stream):
    """Runs each operation by itself, on tensors from anywhere."""

    def batch_shape(self, batch: Batch, width: int, for_outputs: bool) -> Shape:
        return Shape(Shape(0, width, for_outputs).rows(batch), width, for_outputs)

    def submit(self, op: Op, shape: Shape, batch: Batch | None) -> None:
        self._engine.run(Program([op]), *(batch or self._batch_of(shape.capacity)))

    def submit_to_host(self, update: Callable[..., object], *tensors: Tensor) -> None:
        update(*tensors)

    def _adopt(self, x: Tensor) -> Tensor:
        return self.allocate(Shape(len(x), x.shape[1], False)).copy_(x)

    @staticmethod
    def _batch_of(count: int) -> Batch:
        """It names an adapter, since `low_rank` skips a batch that has none."""
        rows = list(range(count))
        return Batch(rows, [Span(0, count, rows, lora_id=1)] if rows else [], rows)


class Recorder(Stream):
    """Collects operations. A buffer is reused once the model has dropped its tensor."""

    def __init__(self, engine: Engine, max_tokens: int, max_outputs: int) -> None:
        super().__init__(engine)
        self._capacities = {False: max_tokens, True: max_outputs}
        self._free: defaultdict[Shape, list[Buffer]] = defaultdict(list)
        self._scratch: dict[Hashable, object] = {}
        self._ops: list[Op] = []
        self._segments: list[Callable[[Batch], object]] = []

    def record(self, forward: BatchOperation) -> BatchOperation:
        with _ForbidTorch():
            result = forward(Batch([], [], []))
        self._end_program()
        segments, rows_of_result = self._segments, self._live_rows(result)

        def replay(batch: Batch) -> Tensor:
            for segment in segments:
                segment(batch)
            return rows_of_result(batch)

        return replay

    def allocate(self, shape: Shape) -> Tensor:
        free = self._free[shape]
        buffer = free.pop() if free else Buffer(*shape)
        tensor = self._view(shape, buffer)
        weakref.finalize(tensor, free.append, buffer)
        return tensor

    def scratch(self, key: Hashable, make: Callable[[], Space]) -> Space:
        if key not in self._scratch:
            self._scratch[key] = make()
        return cast(Space, self._scratch[key])

    def batch_shape(self, batch: Batch, width: int, for_outputs: bool) -> Shape:
        return Shape(self._capacities[for_outputs], width, for_outputs)

    def submit(self, op: Op, shape: Shape, batch: Batch | None) -> None:
        self._ops.append(op)

    def submit_to_host(self, update: Callable[..., object], *tensors: Tensor) -> None:
        self._end_program()
        views = list(map(self._live_rows, tensors))
        self._segments.append(lambda batch: update(*(rows(batch) for rows in views)))

    def _adopt(self, x: Tensor) -> Tensor:
        raise RuntimeError("an operation was given a tensor that the recording did not compute")

    def _live_rows(self, x: Tensor) -> BatchOperation:
        shape, array = self.shape(x), self.buffer(x).array()
        # Making a tensor takes tens of microseconds once the weights have swept the caches.
        first_rows = cache(lambda count: torch.from_numpy(array[:count]))
        return lambda batch: first_rows(shape.rows(batch))

    def _end_program(self) -> None:
        engine, program = self._engine, Program(self._ops)
        self._segments.append(lambda batch: engine.run(program, *batch))
        self._ops = []


class _ForbidTorch(TorchFunctionMode):
    """A torch call would run once, on no data, and be missing from every replay."""

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: object = (), kwargs: object = None
    ) -> None:
        raise RuntimeError(f"{func.__name__} was called while recording; use the backend instead")
