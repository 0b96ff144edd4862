"""What an implementation of the elementwise operations provides."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor

from text_generation_server.backends.cuda.kernel import Kernel
from text_generation_server.backends.cuda.kv_cache import KvCache
from text_generation_server.backends.cuda.operand import Operand, OperandFormat
from text_generation_server.backends.specs import Activation, AttentionSpec, Qkv


class Norm(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    epsilon: float
    is_layer_norm: bool


class ElementwiseKernel(Kernel[None], ABC):
    """Each operation computes in float32 and rounds once. Its weights are float32 on the device.

    A norm or an activation writes the `form` that the next GEMM reads. Without one, its result is
    in order, unscaled, and in the target's dtype.
    """

    @abstractmethod
    def norm(
        self, x: Tensor, addend: Tensor | None, norm: Norm, form: OperandFormat | None = None
    ) -> tuple[Tensor, Operand]:
        """Returns `x + addend` in float32, or else `x`, and its norm."""

    @abstractmethod
    def qk_norm(self, spec: AttentionSpec, qkv: Tensor, weights: Tensor, epsilon: float) -> Tensor:
        """Returns `qkv` in float32, with the RMSNorm of each query head and each key head.

        `weights` is [2, head size]: the queries' weight, then the keys'.
        """

    @abstractmethod
    def activation(
        self, x: Tensor, activation: Activation, form: OperandFormat | None = None
    ) -> Operand: ...

    @abstractmethod
    def rotate_and_cache(
        self, spec: AttentionSpec, qkv: Qkv, cache: KvCache, slot_mapping: Tensor
    ) -> Tensor:
        """Applies any pending RoPE, stores the keys and the values, and returns the queries.

        The queries are [tokens, query heads, head size] in the target's dtype. A row whose slot is
        -1 is not stored. An 8-bit cache saturates finite values, and stores all others as NaN.
        """
