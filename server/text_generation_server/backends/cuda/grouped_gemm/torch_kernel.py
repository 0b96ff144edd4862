"""The last resort: the host reads the routing, and runs a plain GEMM for each expert in turn."""

from itertools import pairwise

from torch import Tensor

from text_generation_server.backends.cuda.gemm import GEMM_KERNELS
from text_generation_server.backends.cuda.gemm.base import Gemm
from text_generation_server.backends.cuda.grouped_gemm.base import (
    GroupedGemm,
    GroupedGemmKernel,
    GroupedWeights,
    SortedPairs,
)
from text_generation_server.weights import Weight


class TorchGroupedGemm(GroupedGemmKernel):
    name = "torch"
    capturable = False

    def bind(self, weights: GroupedWeights) -> GroupedGemm:
        accumulates, plain = weights.accumulates, weights.bind_plain or self._last_resort
        experts = [
            [(plain(matrix.weight), matrix.inputs, matrix.columns) for matrix in expert]
            for expert in weights.experts
        ]

        def grouped_gemm(x: Tensor, pairs: SortedPairs, output: Tensor) -> None:
            for expert, (start, stop) in zip(experts, pairwise(pairs.starts.tolist()), strict=True):
                if start == stop:
                    continue
                own = pairs.order[start:stop]
                rows = x.index_select(0, own // (len(output) // len(x)))
                for gemm, inputs, columns in expert:
                    part = output.new_empty(len(own), columns.stop - columns.start)
                    gemm(rows[:, inputs], part)
                    output[:, columns].index_put_((own,), part, accumulate=accumulates)

        return grouped_gemm

    def _last_resort(self, weight: Weight) -> Gemm:
        last_resort = GEMM_KERNELS[weight.encoding].kernels[-1]
        return last_resort(self.target).bind(weight, None)
