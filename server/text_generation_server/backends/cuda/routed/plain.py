"""The last resort: the host reads who chose what, and multiplies member by member."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor

from text_generation_server.backends.cuda.dense import DenseKernel
from text_generation_server.backends.cuda.kernel import Product
from text_generation_server.backends.cuda.matrix.torch_kernel import TorchMatrixKernel
from text_generation_server.backends.cuda.routed.base import (
    RoutedKernel,
    RoutedProduct,
    RoutedWeights,
    Routes,
)
from text_generation_server.weights import DenseWeight, PackedWeight, Weight


class TorchRoutedKernel(RoutedKernel):
    name = "torch"
    capturable = False

    def refusal(self, weights: RoutedWeights) -> str | None:
        return None

    def bind(self, weights: RoutedWeights) -> RoutedProduct:
        adds = weights.adds
        members = [
            [(self._product(piece.matrix), piece.inputs, piece.columns) for piece in member]
            for member in weights.members
        ]

        def multiply(x: Tensor, routes: Routes, output: Tensor) -> None:
            for member, (start, stop) in zip(
                members, pairwise(routes.starts.tolist()), strict=True
            ):
                if start == stop:
                    continue
                slots = routes.order[start:stop]
                rows = x.index_select(0, slots // (len(output) // len(x)))
                for product, inputs, columns in member:
                    part = output.new_empty(len(slots), columns.stop - columns.start)
                    product(rows[:, inputs], part)
                    output[:, columns].index_put_((slots,), part, accumulate=adds)

        return multiply

    def warm_up_slot_counts(self, members: int) -> Sequence[int]:
        return (1,)

    def _product(self, matrix: Weight) -> Product:
        if isinstance(matrix, DenseWeight):
            return DenseKernel().bind(matrix.weight.to(self.target.device, self.target.dtype), None)
        assert isinstance(matrix, PackedWeight)
        return TorchMatrixKernel(self.target).bind(matrix, None)
