"""The kernels that one model runs on, each chosen and checked for its own case."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor

from text_generation_server.backends.cuda.attention import ATTENTION_KERNELS
from text_generation_server.backends.cuda.choice import Chooser
from text_generation_server.backends.cuda.dense import DenseKernel
from text_generation_server.backends.cuda.kernel import (
    AttentionKernel,
    MatrixKernel,
    Product,
    Target,
)
from text_generation_server.backends.cuda.matrix import MATRIX_KERNELS
from text_generation_server.backends.cuda.routed import ROUTED_KERNELS
from text_generation_server.backends.cuda.routed.base import (
    Piece,
    RoutedKernel,
    RoutedProduct,
    RoutedWeights,
)
from text_generation_server.backends.cuda.rowwise import ROW_KERNELS, RowKernels
from text_generation_server.backends.cuda.self_check import Norm, Placement, SelfCheck
from text_generation_server.backends.device import Device
from text_generation_server.backends.options import BackendOptions
from text_generation_server.backends.specs import Activation, AttentionSpec
from text_generation_server.weights import DenseWeight, PackedWeight, Weight

SMALLEST_BLOCK = 16
_COMPARED_FORMS = 6


class _Bound(NamedTuple):
    product: Product
    token_counts: list[int]


class KernelSet:
    def __init__(self, target: Target, device: Device, options: BackendOptions) -> None:
        self._target = target
        self._check = SelfCheck(target, brief=device.is_simulated)
        self._packed = Chooser(
            "quantized matrices",
            [kernel(target) for kernel in MATRIX_KERNELS],
            device,
            "--matrix-kernel",
            options.matrix_kernel,
        )
        self._attention = Chooser(
            "attention",
            [kernel(target) for kernel in ATTENTION_KERNELS],
            device,
            "--attention-kernel",
            options.attention_kernel,
        )
        self._dense = Chooser("dense matrices", [DenseKernel()], device)
        routed = [kernel(target) for kernel in ROUTED_KERNELS]
        # exllamav2 has no routed product, so forcing it leaves this choice open.
        forced = next((it.name for it in routed if it.name == options.matrix_kernel), None)
        self._routed = {
            job: Chooser(job, routed, device, "--matrix-kernel", forced)
            for job in ("experts", "adapters")
        }
        self._rows = Chooser("the rest", [kernels(target) for kernels in ROW_KERNELS], device)
        self._tables: WeakKeyDictionary[DenseWeight, Tensor] = WeakKeyDictionary()

    def report(self) -> str:
        """What is in use, once everything has been chosen."""
        if not any(chooser.uses for chooser in self._routed.values()):
            self._packed.warn_if_forced_in_vain()
        choosers: list[Chooser[Any]] = [self._packed, self._dense, *self._routed.values()]
        choosers += [self._attention, self._rows]
        return ", ".join(chooser.summary() for chooser in choosers if chooser.uses)

    def uncapturable_jobs(self) -> list[str]:
        """The routed products whose kernel waits for the device."""
        waiting = {kernel.name for kernel in ROUTED_KERNELS if not kernel.capturable}
        return [job for job, chooser in self._routed.items() if waiting & chooser.uses.keys()]

    def table(self, matrix: DenseWeight) -> Tensor:
        """Its weights on the device. A tied table goes there once, for both its uses."""
        if matrix not in self._tables:
            weight = matrix.weight.to(self._target.dtype).contiguous()
            self._tables[matrix] = weight.to(self._target.device)
        return self._tables[matrix]

    def product(self, matrix: Weight, bias: Tensor | None, placement: Placement) -> Product:
        case = f"a matrix of {matrix.in_features} by {matrix.out_features}"
        signature = (case, bias is None, placement)

        def check(bound: _Bound) -> None:
            self._check.product(*bound, matrix, bias, placement)

        if isinstance(matrix, DenseWeight):
            weight = self.table(matrix)
            return self._dense.choose(
                case, signature, lambda kernel: _Bound(kernel.bind(weight, bias), [1, 17]), check
            ).product

        assert isinstance(matrix, PackedWeight)

        def bind(kernel: MatrixKernel) -> _Bound:
            return _Bound(kernel.bind(matrix, bias), list(kernel.warm_up_token_counts()))

        return self._packed.choose(
            case, (signature, _form(matrix)), bind, check, lambda kernel: kernel.refusal(matrix)
        ).product

    def routed(self, job: Literal["experts", "adapters"], weights: RoutedWeights) -> RoutedProduct:
        forms = [tuple(map(_piece_form, member)) for member in weights.members]
        # The last member of each form, and the first of all.
        last_of_form = {form: index for index, form in enumerate(forms)}
        compared = sorted({0, *sorted(last_of_form.values())[-_COMPARED_FORMS:]})

        def bind(kernel: RoutedKernel) -> tuple[RoutedProduct, Sequence[int]]:
            return kernel.bind(weights), kernel.warm_up_slot_counts(len(forms))

        product, _ = self._routed[job].choose(
            f"{job} of {weights.inputs} by {weights.width}",
            (tuple(forms), weights.inputs, weights.dtype, weights.adds),
            bind,
            lambda bound: self._check.routed(*bound, weights, compared),
            lambda kernel: kernel.refusal(weights),
        )
        return product

    def for_norm(self, norm: Norm) -> RowKernels:
        signature = (len(norm.weight), norm.bias is None, norm.is_layer_norm)
        return self._row_kernels("norms", signature, partial(self._check.norm, norm=norm))

    def for_qk_norm(self, spec: AttentionSpec, weights: Tensor, epsilon: float) -> RowKernels:
        check = partial(self._check.qk_norm, spec=spec, weights=weights, epsilon=epsilon)
        return self._row_kernels("norms of heads", (spec,), check)

    def for_activation(self, activation: Activation, width: int) -> RowKernels:
        signature = (width, activation.act_fn, activation.gated, activation.factors is None)
        check = partial(self._check.activation, activation=activation, width=width)
        return self._row_kernels("activations", signature, check)

    def for_rotation(self, spec: AttentionSpec, rotary_width: int, block_size: int) -> RowKernels:
        return self._row_kernels(
            "rotary embeddings",
            (spec, rotary_width, block_size),
            lambda kernels: self._check.rotation(kernels, spec, rotary_width, block_size),
        )

    def for_attention(
        self, specs: Sequence[AttentionSpec]
    ) -> tuple[dict[AttentionSpec, AttentionKernel], int]:
        """A kernel for each spec, and the block size, which all layers must share."""
        block_size = SMALLEST_BLOCK
        while True:
            self._attention.uses.clear()
            chosen = {spec: self._attention_kernel(spec, block_size) for spec in specs}
            shared = math.lcm(block_size, *(kernel.block_size for kernel in chosen.values()))
            if shared == block_size:
                return chosen, block_size
            block_size = shared  # The others are checked again, at the size that they will see.

    def _attention_kernel(self, spec: AttentionSpec, least_block: int) -> AttentionKernel:
        def check(kernel: AttentionKernel) -> None:
            self._check.attention(kernel, spec, math.lcm(least_block, kernel.block_size))

        return self._attention.choose(
            f"attention with {spec.query_heads} heads of {spec.head_size}",
            (spec, least_block),
            lambda kernel: kernel,
            check,
            lambda kernel: kernel.refusal(spec),
        )

    def _row_kernels(
        self, case: str, signature: tuple[object, ...], check: Callable[[RowKernels], None]
    ) -> RowKernels:
        return self._rows.choose(case, (case, signature), lambda kernels: kernels, check)


def _piece_form(piece: Piece) -> tuple[object, ...]:
    matrix = piece.matrix
    place = (piece.first_input, piece.first_column, matrix.in_features, matrix.out_features)
    return place, _form(matrix) if isinstance(matrix, PackedWeight) else None


def _form(matrix: PackedWeight) -> tuple[object, ...]:
    """All but the numbers: matrices of one form and shape run the same code."""
    scales = matrix.scales.dtype if isinstance(matrix.scales, Tensor) else "coded"
    return matrix.groups, scales, matrix.zeros is None, matrix.permutation is None
