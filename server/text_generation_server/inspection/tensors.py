"""Checks the tensors of a part of the tree without reading a matrix, and goes on after a fault."""

from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager

from text_generation_server.checkpoint import Checkpoint
from text_generation_server.checkpoint.matrix_header import MatrixHeader
from text_generation_server.checkpoint.weights import module_of
from text_generation_server.inspection.report import StoredMatrix
from text_generation_server.layers import Decoder, Embedding, Layer, Linear, Vector
from text_generation_server.utils.errors import UserError
from text_generation_server.weights import Weight
from text_generation_server.weights.base import concat_refusal


class TensorChecks:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._meta_weights: dict[str, Weight] = {}
        self.matrices: dict[str, StoredMatrix] = {}
        self.problems: dict[str, str] = {}
        """By the name of the tensor or module."""

    def check(self, tree: Layer) -> None:
        checkpoint = self._checkpoint
        for vector in tree.walk(Vector):
            if vector.is_used(checkpoint):
                with self._noting(vector.name):
                    vector.read(checkpoint)
        for module in stored_modules(tree.walk(Linear), checkpoint):
            shape = module.in_features, module.out_features
            with self._noting(module.name):
                header = checkpoint.matrix_header(module.name, *shape, module.transposed)
                self._add(module.name, header)
            self._check_bias(module)

    def check_tables(self, tree: Layer) -> None:
        checkpoint = self._checkpoint
        for table in tree.walk(Embedding):
            with self._noting(table.name):
                self._add(table.name, checkpoint.table_header(table.name, table.width, table.count))

    def check_outside_blocks(self, decoder: Decoder) -> None:
        checkpoint, head = self._checkpoint, decoder.head
        self.check_tables(decoder)
        if decoder.per_layer_embedding:
            self.check(decoder.per_layer_embedding)
        if not decoder.shares_embedding(checkpoint):
            is_packed = checkpoint.has_packed_parts(head.name)
            read = checkpoint.matrix_header if is_packed else checkpoint.dense_header
            with self._noting(head.name):
                self._add(head.name, read(head.name, head.in_features, head.out_features))
        self._check_bias(head)
        self.check(decoder.norm)

    def concat_refusal(self, linears: Iterable[Linear]) -> str | None:
        """Why linear layers that have passed their check would not become one matrix."""
        modules = stored_modules(linears, self._checkpoint)
        return concat_refusal([self._meta_weights[module.name] for module in modules])

    def _add(self, module: str, header: MatrixHeader) -> None:
        weight, stored_bytes, widths = header
        size = weight.in_features * weight.out_features
        self.matrices[module] = StoredMatrix(module, size, stored_bytes, widths)
        self._meta_weights[module] = weight

    def _check_bias(self, module: Linear) -> None:
        with self._noting(f"{module.name}.bias"):
            self._checkpoint.bias(module.name, module.out_features)

    @contextmanager
    def _noting(self, name: str) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            self.problems[name] = str(error)


def skip_faulty(checkpoint: Checkpoint, faulty: Container[str]) -> None:
    """A faulty module's other tensors must not be reported again, as unused."""
    names = [name for name in checkpoint.tensors if name in faulty or module_of(name) in faulty]
    checkpoint.tensors.skip(names)


def stored_modules(linears: Iterable[Linear], checkpoint: Checkpoint) -> list[Linear]:
    """The modules that hold the layers' weights, each once."""
    return list(dict.fromkeys(linear.stored_in(checkpoint)[0] for linear in linears))
