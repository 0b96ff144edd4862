"""What a set of row-wise kernels provides."""

from abc import ABC, abstractmethod
from typing import ClassVar

import torch
from torch import Tensor

from text_generation_server.backends.cuda.kernel import Target
from text_generation_server.backends.specs import ActFn, AttentionSpec


class RowKernels(ABC):
    """Each computes in float32 and rounds once. Each can be captured in a CUDA graph.

    One call compiles all that any number of tokens needs, for its widths, types and options.
    """

    name: ClassVar[str]

    def __init__(self, target: Target) -> None:
        self.target = target

    @abstractmethod
    def norm(
        self,
        x: Tensor,
        addend: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        epsilon: float,
        is_layer_norm: bool,
        dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor]:
        """`x + addend` in float32, or `x` itself without an addend, and its norm in `dtype`."""

    @abstractmethod
    def qk_norm(self, spec: AttentionSpec, qkv: Tensor, weights: Tensor, epsilon: float) -> Tensor:
        """`qkv` in float32, with the RMSNorm of each query head and each key head.

        `weights` is float32 [2, head size]: that of the queries, and that of the keys.
        """

    @abstractmethod
    def activation(self, x: Tensor, kind: ActFn, gated: bool, factors: Tensor | None) -> Tensor:
        """What `Activation` describes, in the target's dtype."""

    @abstractmethod
    def rotate_and_cache(
        self,
        spec: AttentionSpec,
        qkv: Tensor,
        angles: Tensor,
        keys: Tensor,
        values: Tensor,
        cache_slots: Tensor,
    ) -> Tensor:
        """Stores the rotated keys and the values, and returns the rotated queries.

        `angles` is float32 [tokens, rotary width]: cosines, then sines. The result is
        [tokens, query heads, head size] in the target's dtype. A row whose slot is -1 is not
        stored. An 8-bit cache saturates finite values, and keeps all others as NaN.
        """
