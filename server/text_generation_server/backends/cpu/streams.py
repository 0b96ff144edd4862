"""Streams take native operations, and either run them at once or record them for replay.

A recording is the CPU's counterpart of a CUDA graph: native programs with host operations between
them, over buffers that fit the largest batch.

Programs run without the GIL, so Python has no view of their buffers. Each buffer has a NumPy array
as its mirror, and rows are copied between the two when Python needs them.
"""

import weakref
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import cache
from threading import Lock, get_ident
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from text_generation_server._kernels import Buffer, Engine, Op, Program, Q8Buffer
from text_generation_server.backends.base import BatchOperation
from text_generation_server.backends.specs import Batch, Span

Space = TypeVar("Space")


class Shape(NamedTuple):
    capacity: int
    width: int
    for_outputs: bool
    """Whether there is a row for each of the batch's `logits_indices`, and not for each token."""

    def rows(self, batch: Batch) -> int:
        return len(batch.logits_indices if self.for_outputs else batch.token_ids)


class _Storage(NamedTuple):
    shape: Shape
    buffer: Buffer
    mirror: NDArray[np.float32]
    """Its pages take no memory until rows are copied into them."""

    @staticmethod
    def zeroed(shape: Shape) -> "_Storage":
        return _Storage(shape, Buffer(*shape), np.zeros((shape.capacity, shape.width), np.float32))


class Stream(ABC):
    """An activation is a tensor over a buffer's mirror. The stream finds the buffer by identity."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._storages = WeakIdKeyDictionary()

    def shape(self, x: Tensor) -> Shape:
        return self._storage(x).shape

    def buffer(self, x: Tensor) -> Buffer:
        return self._storage(x).buffer

    def allocate(self, shape: Shape) -> Tensor:
        return self._tensor(_Storage.zeroed(shape))

    def allocate_q8(self, shape: Shape, use: Hashable) -> Q8Buffer:
        """Space for a quantized input, valid until the next one with the same shape and `use`."""
        return self.scratch((shape, use), lambda: Q8Buffer(*shape))

    def scratch(self, key: Hashable, make: Callable[[], Space]) -> Space:
        """Working memory. Operations that ask with the same `key` may share it."""
        return make()

    def own(self, x: Tensor) -> Tensor:
        """`x` or a copy of it, which an operation can update in place."""
        return x if x in self._storages else self._adopt(x)

    @abstractmethod
    def batch_shape(self, batch: Batch, width: int, for_outputs: bool) -> Shape: ...

    @abstractmethod
    def submit(self, op: Op, shape: Shape, batch: Batch | None) -> None:
        """`shape` is that of the output. `batch` is None if the operation does not read it."""

    @abstractmethod
    def submit_to_host(self, update: Callable[..., object], *tensors: Tensor) -> None:
        """`update` gets the rows of each tensor that the batch uses."""

    @abstractmethod
    def _adopt(self, x: Tensor) -> Tensor:
        """A copy of a tensor that this stream did not allocate."""

    def _tensor(self, storage: _Storage) -> Tensor:
        tensor = torch.from_numpy(storage.mirror)
        self._storages[tensor] = storage
        return tensor

    def _storage(self, x: Tensor) -> _Storage:
        storage: _Storage = self._storages[self.own(x)]
        return storage


class Eager(Stream):
    """Runs each operation at once, on any tensors, copying its operands in and out."""

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        # For each thread, the buffers that it has asked for since its last operation.
        self._operands: defaultdict[int, list[_Storage]] = defaultdict(list)

    def buffer(self, x: Tensor) -> Buffer:
        self._operands[get_ident()].append(storage := self._storage(x))
        return storage.buffer

    def batch_shape(self, batch: Batch, width: int, for_outputs: bool) -> Shape:
        return Shape(Shape(0, width, for_outputs).rows(batch), width, for_outputs)

    def submit(self, op: Op, shape: Shape, batch: Batch | None) -> None:
        operands = self._operands.pop(get_ident(), [])
        for _, buffer, mirror in operands:
            self._engine.write(buffer, mirror)
        self._engine.run(Program([op]), *(batch or self._dummy_batch(shape.capacity)))
        for _, buffer, mirror in operands:
            self._engine.read(buffer, mirror)

    def submit_to_host(self, update: Callable[..., object], *tensors: Tensor) -> None:
        update(*tensors)

    def _adopt(self, x: Tensor) -> Tensor:
        return self.allocate(Shape(len(x), x.shape[1], False)).copy_(x)

    @staticmethod
    def _dummy_batch(count: int) -> Batch:
        """A batch of `count` rows. It names an adapter, since LoRA skips a batch without one."""
        rows = list(range(count))
        return Batch(rows, [Span(0, count, rows, lora_id=1)] if rows else [], rows)


class Recorder(Stream):
    """Collects operations. A buffer is reused once the model has dropped its tensor."""

    def __init__(self, engine: Engine, max_tokens: int, max_outputs: int) -> None:
        super().__init__(engine)
        self._capacities = {False: max_tokens, True: max_outputs}
        self._free: defaultdict[Shape, list[_Storage]] = defaultdict(list)
        self._scratch: dict[Hashable, object] = {}
        self._ops: list[Op] = []
        self._segments: list[Callable[[Batch], object]] = []

    def record(self, forward: BatchOperation) -> BatchOperation:
        with _ForbidTorch():
            result = forward(Batch([], [], []))
        self._end_program()
        segments, read_result, lock = self._segments, self._reader(result), Lock()

        def replay(batch: Batch) -> Tensor:
            with lock:  # Between segments, the buffers hold this batch's activations.
                for segment in segments:
                    segment(batch)
                return read_result(batch)

        return replay

    def allocate(self, shape: Shape) -> Tensor:
        free = self._free[shape]
        storage = free.pop() if free else _Storage.zeroed(shape)
        tensor = self._tensor(storage)
        weakref.finalize(tensor, free.append, storage)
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
        engine, readers = self._engine, list(map(self._reader, tensors))
        storages = list(map(self._storage, tensors))

        def run_on_host(batch: Batch) -> None:
            update(*(read(batch) for read in readers))
            for shape, buffer, mirror in storages:
                engine.write(buffer, mirror[: shape.rows(batch)])

        self._segments.append(run_on_host)

    def _adopt(self, x: Tensor) -> Tensor:
        raise RuntimeError("an operation was given a tensor that the recording did not compute")

    def _reader(self, x: Tensor) -> BatchOperation:
        """A function that copies a batch's rows of `x` into its mirror, and returns them."""
        engine, (shape, buffer, mirror) = self._engine, self._storage(x)

        @cache  # Making a tensor takes tens of microseconds once the weights have swept the caches.
        def first_rows(count: int) -> tuple[NDArray[np.float32], Tensor]:
            return mirror[:count], torch.from_numpy(mirror[:count])

        def read(batch: Batch) -> Tensor:
            array, tensor = first_rows(shape.rows(batch))
            engine.read(buffer, array)
            return tensor

        return read

    def _end_program(self) -> None:
        engine, program = self._engine, Program(self._ops)
        self._segments.append(lambda batch: engine.run(program, *batch))
        self._ops = []


class _ForbidTorch(TorchFunctionMode):
    """Refuses torch calls: one would run once, on no data, and be missing from every replay."""

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: object = (), kwargs: object = None
    ) -> None:
        raise RuntimeError(f"{func.__name__} was called while recording; use the backend instead")
