"""The reader that the formats of one bit width share."""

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

Parts = dict[str, tuple[Shape, Sequence[str]]]
"""The shape and the possible types of each tensor, by its suffix."""


@dataclass(frozen=True)
class StoredModule:
    """A module whose tensors have the types and shapes that its scheme gives them."""

    name: str
    in_features: int
    out_features: int
    scheme: Scheme


class GroupedReader(ABC):
    """A `Reader` for a format that states its tensors' shapes, and how to read a part of them.

    Of several schemes, a module has the one that its tensors fit. The settings' own patterns would
    not do: they match the classes and names that modules had in the quantizer's process.
    """

    index_part: ClassVar[str | None] = None
    """The suffix of the optional tensor with each input's group."""

    def __init__(self, tensors: TensorFiles, schemes: Sequence[Scheme]) -> None:
        self._tensors, self._schemes = tensors, schemes

    @abstractmethod
    def parts(self, scheme: Scheme, inputs: int, outputs: int | None) -> Parts:
        """What a module must have. With `outputs` None, any number of them will do."""

    @abstractmethod
    def read_part(
        self, module: StoredModule, region: WeightSlice, inputs: slice, groups: slice
    ) -> tuple[Tensor, Tensor, Tensor]:
        """A `ReadPart` for the cut's columns, with words, scales and zeros as in `PackedWeight`."""

    def matrix(
        self, module: str, in_features: int, out_features: int, region: WeightSlice
    ) -> PackedWeight:
        scheme = self._scheme(module, in_features, out_features)
        read = partial(
            self.read_part, StoredModule(module, in_features, out_features, scheme), region
        )
        group_of_input = self._group_of_input(module, in_features, scheme)
        return read_grouped(read, scheme.bits, group_of_input, region.rows)

    def input_order(self, module: str, in_features: int) -> Tensor | None:
        scheme = self._scheme(module, in_features, None)
        return input_order(self._group_of_input(module, in_features, scheme))

    def layout(self, module: str, in_features: int, out_features: int) -> PackedLayout:
        scheme = self._scheme(module, in_features, out_features)
        group_of_input = self._group_of_input(module, in_features, scheme)
        parts = {*self.parts(scheme, in_features, out_features), *filter(None, [self.index_part])}
        return PackedLayout(
            self._tensors.measure([f"{module}.{part}" for part in parts]),
            padded_groups(group_of_input, scheme.bits),
            input_order(group_of_input),
            has_zeros=not scheme.is_symmetric,
        )

    def _scheme(self, module: str, inputs: int, outputs: int | None) -> Scheme:
        fitting: list[tuple[int, Scheme]] = []
        faults = []
        for scheme in self._schemes:
            parts = self.parts(scheme, inputs, outputs)
            try:
                for part, (shape, dtypes) in parts.items():
                    self._tensors.check(f"{module}.{part}", shape, dtypes)
                fitting.append((len(parts), scheme))
            except UserError as fault:
                faults.append(fault)
        if not fitting:
            raise faults[0]
        sizes = {min(Grouping(scheme.group_size).rows(inputs), inputs) for _, scheme in fitting}
        if len(sizes) > 1 and f"{module}.{self.index_part}" not in self._tensors:
            raise UserError(
                f"The tensors of {module} fit groups of {' or '.join(map(str, sorted(sizes)))} "
                "inputs, and the quantization settings have both; remove the one that is not used"
            )
        # The one that explains the most tensors.
        return max(fitting, key=lambda fit: fit[0])[1]

    def _group_of_input(self, module: str, inputs: int, scheme: Scheme) -> Tensor:
        name, grouping = f"{module}.{self.index_part}", Grouping(scheme.group_size)
        if self.index_part is None or name not in self._tensors:
            return grouping.in_order(inputs)
        groups, count = self._tensors.read(name, (inputs,), INTEGERS).long(), grouping.count(inputs)
        if groups.min() < 0 or groups.max() >= count:
            raise self._tensors.invalid(name, f"names groups outside 0 to {count - 1}")
        return groups
