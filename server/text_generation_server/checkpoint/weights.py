"""A checkpoint as models see it: tensors and matrices by name, with no trace of the format."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Protocol, TypeVar

import torch
from loguru import logger
from torch import Tensor

from text_generation_server.checkpoint import files, model_card, model_keys, rope
from text_generation_server.checkpoint.formats import FORMATS
from text_generation_server.checkpoint.formats.on_load import LoadQuantizer
from text_generation_server.checkpoint.formats.rounding import ROUNDINGS
from text_generation_server.checkpoint.formats.row_range import padded_order
from text_generation_server.checkpoint.matrix_header import MatrixHeader
from text_generation_server.checkpoint.repository import Repository
from text_generation_server.checkpoint.slicing import WHOLE, WeightSlice
from text_generation_server.checkpoint.tensors import FLOATS
from text_generation_server.utils.errors import UserError
from text_generation_server.weights import BLOCK_ROWS, DenseWeight, PackedWeight, Weight

# Older versions of transformers saved these buffers: rotary tables and causal masks.
_BUFFERS = (".rotary_emb.inv_freq", ".attention.bias", ".attention.masked_bias")
_SURPLUS_SUFFIXES = (*_BUFFERS, *(suffix for each in FORMATS for suffix in each.surplus_suffixes))

RESCALED_KEY = "activations_rescaled"
"""In `config.json`: a quantizer has folded scales into the norms, as AWQ does."""

_ROWS_COMPARED_AT_ONCE = 4096
_CODE_DTYPES = ("F8_E4M3", "I8", "U8")
_DTYPES = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32}


Fact = TypeVar("Fact", bound=bool | None)


class ReadCache(Protocol):
    """Keeps what earlier starts made of the large tensors. A key has a read's arguments."""

    def weight(self, key: tuple[object, ...], read: Callable[[], Weight]) -> Weight: ...

    def fact(self, key: tuple[object, ...], find: Callable[[], Fact]) -> Fact: ...


def is_surplus(name: str) -> bool:
    """Whether a tensor is known to have no effect on the model's output."""
    return name.endswith(_SURPLUS_SUFFIXES)


def module_of(name: str) -> str:
    """The module that a tensor belongs to. bitsandbytes' names go on after `.weight`."""
    return re.sub(r"\.(weight\..+|[^.]+)$", "", name)


class Checkpoint:
    """Every call reads from disk and keeps nothing, so memory is freed with its result."""

    def __init__(self, repository: Repository, quantize: str | None = None) -> None:
        """`quantize` is the flag with which `repository` was opened."""
        self.directory = repository.directory
        self.sha = repository.sha
        self.pipeline_tag = model_card.pipeline_tag(self.directory)
        self.config = repository.config
        self.tensors = repository.tensors
        self.cache: ReadCache | None = None
        """With one, `matrix`, `table` and `head` may put off reading, and may never need to."""
        self.recorded_files = repository.tensors.recorded_files
        found = repository.quantization
        method = quantize if not found and quantize in ROUNDINGS else None
        self._quantizer = LoadQuantizer(self.tensors, method) if method else None
        self._kept_dense: set[str] = set()
        self.quantization_settings = found.settings.values if found else method
        """Shards that differ in this differ in their weights, even with the same files."""
        self.is_quantized = bool(found or method)
        self.format_name = found.format.name if found else method or "dense"
        is_usual = found is not None and found.format.rescales_activations
        self.has_rescaled_activations = self.config.flag(RESCALED_KEY, is_usual)
        self._packed_parts = found.format.suffixes if found else ()
        self._keeps_weight = found is not None and found.format.keeps_weight
        self._has_extras = found is not None and found.format.has_extras
        self._quantizes_embeddings = found is not None and found.format.quantizes_embeddings
        self.padding = found.format.padding if found else 1
        """Matrices are stored and multiplied in whole blocks of this many rows and columns."""
        self._reader = found.format.open(self.tensors, found.settings) if found else None
        self.warnings = found.warnings if found else ()
        """One for each quantization setting that is ignored."""
        self.is_multimodal = repository.is_multimodal

    @classmethod
    def open(
        cls,
        model_id: str,
        revision: str | None = None,
        quantize: str | None = None,
        rope_scaling: str | None = None,
        rope_factor: float | None = None,
    ) -> Checkpoint:
        """`model_id` is a directory or a Hub id. The rest are the flags of the same names."""
        repository = Repository.open(
            model_id, revision, quantize, lambda config, _: model_keys.refuse_unsupported(config)
        )
        config = rope.override(repository.config, rope_scaling, rope_factor)
        checkpoint = cls(replace(repository, config=config), quantize)
        if checkpoint._quantizer:
            logger.info(f"The dense weights are quantized at load, as --quantize {quantize} asks")
        checkpoint.log_warnings()
        return checkpoint

    def log_warnings(self) -> None:
        for warning in self.warnings:
            logger.warning(warning)

    @property
    def stored_bytes(self) -> int:
        return sum(self.tensors.header(name).nbytes for name in self.tensors)

    def keep_dense(self, modules: Iterable[str]) -> None:
        """Exempts modules from quantization at load. Those read with `dense` need no exemption."""
        self._kept_dense.update(modules)

    def quantized_at_load(self, method: str) -> Checkpoint:
        """The same tensors, of which the dense matrices are read as with `--quantize METHOD`."""
        view = copy(self)
        view._quantizer = self._quantizer or LoadQuantizer(self.tensors, method)
        return view

    def quantized_bytes(self, module: str, in_features: int, out_features: int) -> int | None:
        """The size of a matrix that is quantized at load. None if it is used as it is stored."""
        quantizer = self._quantizer_of(module)
        return quantizer.matrix_bytes(in_features, out_features) if quantizer else None

    def has(self, name: str) -> bool:
        return name in self.tensors

    def tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """A small floating-point tensor, in the type that it is stored in."""
        self.tensors.check(name, shape, FLOATS)
        return self.tensors.load_finite(name)

    def common_row(self, name: str, length: int) -> Tensor:
        """A vector that all heads share. exllamav2's converter stores a copy for each head."""
        shape = self.tensors.header(name).shape if self.has(name) else ()
        if len(shape) != 2 or not shape[0]:
            return self.tensor(name, (length,))
        rows = self.tensor(name, (shape[0], length))
        if not rows.equal(rows[0].expand_as(rows)):
            raise self.tensors.invalid(name, "differs between heads")
        return rows[0]

    def has_own_head(self, module: str, embedding: str) -> bool:
        """Whether a dense head is stored that is no copy of the embedding table."""
        names = [f"{module}.weight", f"{embedding}.weight"]
        if not all(map(self.has, names)) or any(map(self._weight_is_packed, (module, embedding))):
            return False
        return self.fact(("differ", names), partial(self._differ, names))

    def fact(self, key: tuple[object, ...], find: Callable[[], Fact]) -> Fact:
        """`find()`, or what it gave at an earlier start. `key` must say what it finds out."""
        return self.cache.fact(key, find) if self.cache else find()

    def has_matrix(self, module: str) -> bool:
        return self.has_packed_parts(module) or self.has(f"{module}.weight")

    def is_packed(self, module: str) -> bool:
        # With no tensors at all, the error should name the ones that this format would have.
        is_absent = not self.has(f"{module}.weight")
        return self.has_packed_parts(module) or (self._reader is not None and is_absent)

    def row_alignment(self, module: str) -> int:
        if self._quantizer_of(module):
            return PackedWeight.row_alignment
        source = self._reader if self._reader and self.is_packed(module) else DenseWeight
        return source.row_alignment

    def matrix(
        self,
        module: str,
        in_features: int,
        out_features: int,
        region: WeightSlice = WHOLE,
        transposed: bool = False,
    ) -> Weight:
        """With `transposed`, a dense matrix is stored as [inputs, outputs], as in `Conv1D`."""
        method = quantizer.method if (quantizer := self._quantizer_of(module)) else None
        return self._cached(
            self._matrix, module, in_features, out_features, region, transposed, method
        )

    def table(self, module: str, width: int, count: int, region: WeightSlice = WHOLE) -> Weight:
        """An embedding table, as a matrix with a column for each token."""
        if self._is_packed_table(module) or self._rounds_table(width):
            return self.matrix(module, width, count, region)
        return self._cached(self.dense, module, width, count, region)

    def head(self, module: str, width: int, count: int, region: WeightSlice = WHOLE) -> Weight:
        """The output head, which `--quantize` leaves dense."""
        if self.has_packed_parts(module) or self._rounds_table(width):
            return self.matrix(module, width, count, region)
        return self._cached(self.dense, module, width, count, region)

    def table_header(self, module: str, width: int, count: int) -> MatrixHeader:
        read = self.matrix_header if self._is_packed_table(module) else self.dense_header
        return read(module, width, count)

    def dense(
        self,
        module: str,
        in_features: int,
        out_features: int,
        region: WeightSlice = WHOLE,
        transposed: bool = False,
    ) -> DenseWeight:
        name = self._check_dense(module, in_features, out_features, transposed)
        rows = slice(region.rows.start, region.rows.stop) if region.rows else slice(in_features)
        columns = region.columns
        if isinstance(columns, slice):  # An open end would reach into any padding.
            columns = slice(*columns.indices(out_features))
        if transposed:
            return DenseWeight(self.tensors.load(name, (rows, columns)).T.contiguous())
        return DenseWeight(self.tensors.load(name, (columns, rows)))

    def matrix_header(
        self, module: str, in_features: int, out_features: int, transposed: bool = False
    ) -> MatrixHeader:
        """Checks a matrix's tensors, reads only the small ones, and counts all as used."""
        if self._reader and self.is_packed(module):
            return self._reader.header(module, in_features, out_features)
        return self.dense_header(module, in_features, out_features, transposed)

    def dense_header(
        self, module: str, in_features: int, out_features: int, transposed: bool = False
    ) -> MatrixHeader:
        name = self._check_dense(module, in_features, out_features, transposed)
        dtype = _DTYPES[self.tensors.header(name).dtype]
        weight = DenseWeight(torch.empty(out_features, in_features, dtype=dtype, device="meta"))
        return MatrixHeader(weight, self.tensors.measure([name]), [8 * dtype.itemsize])

    def input_order(self, module: str, in_features: int) -> Tensor | None:
        """The matrix's `permutation`, without reading its values."""
        if self._reader and self.is_packed(module):
            return self._reader.input_order(module, in_features)
        return padded_order(in_features) if self._quantizer_of(module) else None

    def bias(self, module: str, out_features: int) -> Tensor | None:
        """None if absent or all zeros, which some quantizers write for layers that have none."""
        if not self.has(f"{module}.bias"):
            return None
        name = f"{module}.bias"
        bias = self.tensor(name, self._stored_shape(name, (out_features,)))[:out_features]
        return bias if bias.any() else None

    def check_all_read(self) -> None:
        """Refuses a checkpoint with weights that the model left out: its answers would be wrong."""
        self.check_read(self.tensors)

    def check_read(self, names: Iterable[str]) -> None:
        """`check_all_read` for some of the tensors."""
        unread = set(self.tensors.unread).intersection(names)
        unused = [name for name in sorted(unread) if not self._is_harmless(name)]
        self.tensors.release()
        if unused and self._has_extras and not any(map(self._is_parameter, unused)):
            logger.warning(f"Ignoring {files.some_of(unused)}, which no layer has")
            return
        if unused:
            raise UserError(
                f"The {self.config.model_type} model does not use {files.some_of(unused)}, "
                f"found in {self.tensors.header(unused[0]).path}; "
                "check that config.json belongs to these weights, or remove the tensors"
            )

    def _cached(self, read: Callable[..., Weight], *arguments: object) -> Weight:
        if self.cache is None:
            return read(*arguments)
        return self.cache.weight((read.__name__, *arguments), partial(read, *arguments))

    def _matrix(
        self,
        module: str,
        in_features: int,
        out_features: int,
        region: WeightSlice,
        transposed: bool,
        method: str | None,
    ) -> Weight:
        """`method` quantizes a dense matrix."""
        if self._reader and self.is_packed(module):
            return self._reader.matrix(module, in_features, out_features, region)
        read = partial(self.dense, module, in_features, out_features, transposed=transposed)
        if method is None:
            return read(region)
        return LoadQuantizer(self.tensors, method).matrix(module, in_features, region, read)

    def _differ(self, names: list[str]) -> bool:
        shape = self.tensors.header(names[1]).shape
        for start in range(0, shape[0] if len(shape) == 2 else 0, _ROWS_COMPARED_AT_ONCE):
            part = [slice(start, start + _ROWS_COMPARED_AT_ONCE)]
            first, second = (self.tensors.read(name, shape, FLOATS, part) for name in names)
            if not first.float().equal(second.float()):
                return True
        return False

    def _check_dense(
        self, module: str, in_features: int, out_features: int, transposed: bool
    ) -> str:
        """Returns the name of the tensor."""
        name = f"{module}.weight"
        if self._weight_is_packed(module) or (self.has_packed_parts(module) and not self.has(name)):
            raise UserError(
                f"{module} is quantized in {self.directory}, but must be dense; "
                "use a copy of the model in which only projections and the head are quantized"
            )
        if self._keeps_weight and (dtype := self.tensors.header(name).dtype) in _CODE_DTYPES:
            scale = f"{module}.{self._packed_parts[0]}"
            raise self.tensors.invalid(name, f"has type {dtype}, but its scale {scale} is missing")
        shape = (in_features, out_features) if transposed else (out_features, in_features)
        self.tensors.check(name, self._stored_shape(name, shape), FLOATS)
        return name

    def _stored_shape(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        """`shape`, or the padded one if the tensor has that."""
        padded = tuple(size + -size % self.padding for size in shape)
        return padded if self.tensors.header(name).shape == padded else shape

    def _quantizer_of(self, module: str) -> LoadQuantizer | None:
        is_exempt = module in self._kept_dense or self.is_packed(module)
        return None if is_exempt else self._quantizer

    def _rounds_table(self, width: int) -> bool:
        quantizer = self._quantizer
        return quantizer is not None and quantizer.includes_tables and width % BLOCK_ROWS == 0

    def _weight_is_packed(self, module: str) -> bool:
        return self._keeps_weight and self.has_packed_parts(module)

    def _is_packed_table(self, module: str) -> bool:
        return self._quantizes_embeddings and self.has_packed_parts(module)

    def has_packed_parts(self, module: str) -> bool:
        return any(self.has(f"{module}.{part}") for part in self._packed_parts)

    def _is_parameter(self, name: str) -> bool:
        return name.rpartition(".")[2] in ("weight", "bias", *self._packed_parts)

    def _is_harmless(self, name: str) -> bool:
        if is_surplus(name):
            return True
        header = self.tensors.header(name)
        is_bias = name.endswith(".bias") and header.dtype in FLOATS
        return is_bias and not self.tensor(name, header.shape).any()
