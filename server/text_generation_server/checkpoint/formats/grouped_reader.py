"""The base class for formats that have one bit width in each matrix, such as GPTQ and AWQ."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from torch import Tensor

from text_generation_server.checkpoint.formats.grouping import (
    Grouping,
    input_order,
    padded_groups,
    read_grouped,
)
from text_generation_server.checkpoint.formats.schemes import Scheme
from text_generation_server.checkpoint.layout import PackedLayout
from text_generation_server.checkpoint.slicing import WeightSlice
from text_generation_server.checkpoint.tensors import INTEGERS, Shape, TensorFiles
from text_generation_server.utils.errors import UserError
from text_generation_server.weights import PackedWeight

TensorSpecs = dict[str, tuple[Shape, Sequence[str]]]
"""The shape and the possible types of each tensor, by its suffix."""


@dataclass(frozen=True)
class StoredModule:
    """A module whose tensors have the types and shapes that its scheme gives them."""

    name: str
    in_features: int
    out_features: int
    scheme: Scheme


class GroupedReader(ABC):
    """A `Reader` whose subclass gives its tensors' shapes, and reads a region of them.

    If there are several schemes, a module gets the one that its tensors fit. The patterns in the
    settings cannot decide: they match the classes and names that modules had in the quantizer.
    """

    g_idx_suffix: ClassVar[str | None] = None
    """The suffix of the optional tensor with each input's group."""

    def __init__(self, tensors: TensorFiles, schemes: Sequence[Scheme]) -> None:
        self._tensors, self._schemes = tensors, schemes

    @abstractmethod
    def tensor_specs(self, scheme: Scheme, inputs: int, outputs: int | None) -> TensorSpecs:
        """The tensors that a module must have. If `outputs` is None, that axis is unchecked."""

    @abstractmethod
    def read_region(
        self, module: StoredModule, region: WeightSlice, inputs: slice, groups: slice
    ) -> tuple[Tensor, Tensor, Tensor]:
        """A `ReadRegion` for `region`'s columns. Its results are laid out as in `PackedWeight`."""

    def matrix(
        self, module: str, in_features: int, out_features: int, region: WeightSlice
    ) -> PackedWeight:
        scheme = self._scheme(module, in_features, out_features)
        read = partial(
            self.read_region, StoredModule(module, in_features, out_features, scheme), region
        )
        group_of_input = self._group_of_input(module, in_features, scheme)
        return read_grouped(read, scheme.bits, group_of_input, region.rows)

    def input_order(self, module: str, in_features: int) -> Tensor | None:
        scheme = self._scheme(module, in_features, None)
        return input_order(self._group_of_input(module, in_features, scheme))

    def layout(self, module: str, in_features: int, out_features: int) -> PackedLayout:
        scheme = self._scheme(module, in_features, out_features)
        group_of_input = self._group_of_input(module, in_features, scheme)
        suffixes = {
            *self.tensor_specs(scheme, in_features, out_features),
            *filter(None, [self.g_idx_suffix]),
        }
        return PackedLayout(
            self._tensors.measure([f"{module}.{suffix}" for suffix in suffixes]),
            padded_groups(group_of_input, scheme.bits),
            input_order(group_of_input),
            has_zeros=not scheme.is_symmetric,
        )

    def _scheme(self, module: str, inputs: int, outputs: int | None) -> Scheme:
        fitting: list[tuple[int, Scheme]] = []
        errors = []
        for scheme in self._schemes:
            specs = self.tensor_specs(scheme, inputs, outputs)
            try:
                for suffix, (shape, dtypes) in specs.items():
                    self._tensors.check(f"{module}.{suffix}", shape, dtypes)
                fitting.append((len(specs), scheme))
            except UserError as error:
                errors.append(error)
        if not fitting:
            raise errors[0]
        sizes = {min(Grouping(scheme.group_size).rows(inputs), inputs) for _, scheme in fitting}
        if len(sizes) > 1 and f"{module}.{self.g_idx_suffix}" not in self._tensors:
            raise UserError(
                f"The tensors of {module} fit groups of {' or '.join(map(str, sorted(sizes)))} "
                "inputs, and the quantization settings have both; remove the one that is not used"
            )
        # Prefer the scheme that accounts for the most tensors.
        return max(fitting, key=lambda fit: fit[0])[1]

    def _group_of_input(self, module: str, inputs: int, scheme: Scheme) -> Tensor:
        name, grouping = f"{module}.{self.g_idx_suffix}", Grouping(scheme.group_size)
        if self.g_idx_suffix is None or name not in self._tensors:
            return grouping.in_order(inputs)
        groups, count = self._tensors.read(name, (inputs,), INTEGERS).long(), grouping.count(inputs)
        if groups.min() < 0 or groups.max() >= count:
            raise self._tensors.invalid(name, f"names groups outside 0 to {count - 1}")
        return groups
