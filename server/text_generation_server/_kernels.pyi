"""The native CPU kernels, built from `server/kernels`.

An `Op` works on `Buffer`s, and its output is its last argument. An `Engine` runs a `Program` of
them without the GIL. Its `read` and `write` copy rows, and wait for any program that is running.
"""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

_Bytes = NDArray[np.uint8]
_Floats = NDArray[np.float32]
_Heads = tuple[int, int, int, int]
_Activation = tuple[str, bool, _Floats | None, float | None]
_Routing = tuple[int, bool, bool, int, int, _Floats | None, _Floats]
_Scores = tuple[float, bool, int | None, float | None, tuple[float, int] | None]
_StateUpdate = tuple[int, int | None, int, int, Sequence[tuple[int, int]]]
_Span = tuple[int, int, list[int], int, list[int] | None, _StateUpdate, bool]
_Gemms = Sequence[tuple[Matrix, Buffer | Q8Buffer | Int16Buffer]]
_Indices = NDArray[np.uint32]
_InputTransform = tuple[_Indices | None, _Floats | None]
_OutputTransform = tuple[Sequence[tuple[int, _Floats | None, _Indices | None]], _Floats | None]
_Projection = tuple[
    Sequence[tuple[Matrix, _InputTransform | None]], _Floats | None, _OutputTransform | None
]
_Table = tuple[_Bytes, str, tuple[_Bytes, str, int] | None]
_Values = tuple[_Bytes | None, _Table | None, tuple[list[float], float] | None, bool]

BLOCK_TOKENS: int
RUN_BLOCKS: int

def instruction_sets() -> list[str]: ...
def find_mismatch(instruction_set: str) -> str | None: ...
def usable_cores() -> int: ...

class Buffer:
    def __init__(self, capacity: int, width: int, for_outputs: bool) -> None: ...

class Q8Buffer:
    def __init__(self, capacity: int, width: int, for_outputs: bool) -> None: ...

class Int16Buffer:
    def __init__(self, capacity: int, width: int, for_outputs: bool) -> None: ...

class Matrix:
    @staticmethod
    def packed(
        words: _Bytes,
        groups: Sequence[tuple[int, int]],
        scales: _Table,
        has_half_blocks: bool,
        values: _Values,
    ) -> Matrix: ...
    @staticmethod
    def trellis(trellis: _Bytes, rows: int, columns: int, codebook: str) -> Matrix: ...
    @staticmethod
    def dense(weight: _Bytes, weight_dtype: str) -> Matrix: ...
    @property
    def takes_q8(self) -> bool: ...

class Arena:
    def __init__(self) -> None: ...
    @staticmethod
    def mapped(file: BinaryIO, size: int) -> Arena: ...
    @staticmethod
    def copied(file: BinaryIO, size: int) -> Arena: ...
    @property
    def size(self) -> int: ...
    def build(self, make: Callable[[], Matrix]) -> Matrix: ...
    def save_matrix(self, matrix: Matrix) -> int: ...
    def matrix(self, position: int) -> Matrix: ...
    def save_record(self, content: bytes) -> int: ...
    def record(self, position: int) -> bytes: ...
    def checksum(self, threads: int) -> int: ...
    def write(self, file: BinaryIO) -> None: ...
    def move_to(self, file: BinaryIO) -> None: ...

class Expert:
    def __init__(
        self,
        hidden_size: int,
        up: _Projection,
        fields: _Activation,
        down: _Projection,
        quantize_inputs: bool,
    ) -> None: ...

class MoeWeights:
    def __init__(self, experts: Sequence[Expert], fields: _Routing) -> None: ...
    def widths(self) -> MoeWidths: ...

class MoeWidths: ...

class MoeWorkspace:
    def __init__(self, input: Buffer, widths: MoeWidths) -> None: ...

class Lora:
    def __init__(self, updates: Sequence[tuple[int, int, _Floats, _Floats]]) -> None: ...
    def partials_width(self) -> int: ...

class KvCache:
    def __init__(self, shape: _Heads, cache_dtype: str, windowed: bool, blocks: int) -> None: ...
    @staticmethod
    def block_bytes(shape: _Heads, cache_dtype: str) -> int: ...

class States:
    def __init__(self, shape: tuple[int, ...], count: int, ring_size: int) -> None: ...
    @staticmethod
    def state_bytes(shape: tuple[int, ...], ring_size: int) -> int: ...

class CachePool:
    def __init__(self, layers: Sequence[KvCache | States]) -> None: ...
    @property
    def file_bytes(self) -> int: ...
    def write(self, entry: int, key: bytes, file: BinaryIO) -> None: ...
    def read(self, entry: int, key: bytes, file: BinaryIO) -> None: ...

class ShmCommunicator:
    def __init__(
        self, path: str, rank: int, world_size: int, spins: bool, timeout: timedelta
    ) -> None: ...

class Op:
    @staticmethod
    def all_reduce(communicator: ShmCommunicator, input: Buffer, output: Buffer) -> Op: ...
    @staticmethod
    def all_gather(
        communicator: ShmCommunicator, widths: Sequence[int], input: Buffer, output: Buffer
    ) -> Op: ...
    @staticmethod
    def embed(table: Matrix, scale: float, output: Buffer) -> Op: ...
    @staticmethod
    def embed_part(table: Matrix, scale: float, first_id: int, output: Buffer) -> Op: ...
    @staticmethod
    def embed_positions(table: Matrix, output: Buffer) -> Op: ...
    @staticmethod
    def cos_sin(inv_freq: _Floats, mscale: float, output: Buffer) -> Op: ...
    @staticmethod
    def adapters(output: Buffer) -> Op: ...
    @staticmethod
    def select_outputs(input: Buffer, output: Buffer) -> Op: ...
    @staticmethod
    def add(left: Buffer, right: Buffer, output: Buffer) -> Op: ...
    @staticmethod
    def norm(
        weight: _Floats,
        bias: _Floats | None,
        epsilon: float,
        layer_norm: bool,
        input: Buffer,
        output: Buffer,
    ) -> Op: ...
    @staticmethod
    def qk_norm(
        shape: _Heads,
        query_weight: _Floats,
        key_weight: _Floats,
        epsilon: float,
        input: Buffer,
        output: Buffer,
    ) -> Op: ...
    @staticmethod
    def activation(fields: _Activation, input: Buffer, output: Buffer) -> Op: ...
    @staticmethod
    def head_norm(weights: _Floats, epsilon: float, input: Buffer, output: Buffer) -> Op: ...
    @staticmethod
    def gate(name: str, gates: Buffer, input: Buffer, output: Buffer) -> Op: ...
    @staticmethod
    def columns(start: int, stop: int, input: Buffer, output: Buffer) -> Op: ...
    @staticmethod
    def concat(left: Buffer, right: Buffer, output: Buffer) -> Op: ...
    @staticmethod
    def soft_cap(cap: float, input: Buffer, output: Buffer) -> Op: ...
    @staticmethod
    def transform_input(fields: _InputTransform, input: Buffer, output: Buffer) -> Op: ...
    @staticmethod
    def transform_output(fields: _OutputTransform, input: Buffer, output: Buffer) -> Op: ...
    @staticmethod
    def quantize(input: Buffer, output: Q8Buffer) -> Op: ...
    @staticmethod
    def round_to_int16(input: Buffer, output: Int16Buffer) -> Op: ...
    @staticmethod
    def linear(gemms: _Gemms, bias: _Floats | None, output: Buffer) -> Op: ...
    @staticmethod
    def activated_linear(
        gemms: _Gemms, bias: _Floats | None, fields: _Activation, output: Q8Buffer
    ) -> Op: ...
    @staticmethod
    def head_linear(
        matrices: Sequence[Matrix], passed: int, input: Buffer, output: Buffer
    ) -> Op: ...
    @staticmethod
    def moe(
        weights: MoeWeights, workspace: MoeWorkspace, input: Buffer, logits: Buffer, output: Buffer
    ) -> Op: ...
    @staticmethod
    def lora(
        weights: Lora, input: Buffer, adapters: Buffer, partials: Buffer, output: Buffer
    ) -> Op: ...
    @staticmethod
    def rotate_and_cache(
        cache: KvCache, qkv: Buffer, cos_sin: Buffer | None, output: Buffer
    ) -> Op: ...
    @staticmethod
    def rotate(size: int, input: Buffer, cos_sin: Buffer, output: Buffer) -> Op: ...
    @staticmethod
    def causal_conv(
        weight: _Floats,
        bias: _Floats | None,
        name: str,
        states: States,
        input: Buffer,
        output: Buffer,
    ) -> Op: ...
    @staticmethod
    def gated_delta(
        shape: tuple[int, ...],
        decay_rate: _Floats,
        dt_bias: _Floats,
        states: States,
        qkv: Buffer,
        gates: Buffer,
        output: Buffer,
    ) -> Op: ...
    @staticmethod
    def attend(
        cache: KvCache,
        fields: _Scores,
        sinks: _Floats | None,
        queries: Buffer,
        output: Buffer,
    ) -> Op: ...

class Program:
    def __init__(self, ops: Sequence[Op]) -> None: ...
    def task_counts(
        self,
        threads: int,
        token_ids: Sequence[int],
        spans: Sequence[_Span],
        logits_indices: Sequence[int],
    ) -> list[tuple[str, int]]: ...

class Engine:
    def __init__(self, instruction_set: str, threads: int) -> None: ...
    @staticmethod
    def pinned(instruction_set: str, cores: Sequence[Sequence[int]]) -> Engine: ...
    def run(
        self,
        program: Program,
        token_ids: Sequence[int],
        spans: Sequence[_Span],
        logits_indices: Sequence[int],
    ) -> None: ...
    def round_to_bytes(self, matrix: Matrix) -> Matrix: ...
    def round_to_int16(self, matrix: Matrix) -> Matrix: ...
    def read(self, buffer: Buffer, array: _Floats) -> None: ...
    def write(self, buffer: Buffer, array: _Floats) -> None: ...
    def sample(
        self,
        logits: _Floats,
        params: Sequence[
            tuple[float | None, int | None, float | None, float | None, float | None, float | None]
        ],
    ) -> list[tuple[int, float]]: ...
