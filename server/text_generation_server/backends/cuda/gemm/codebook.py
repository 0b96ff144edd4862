"""How the kernels turn a code into a float16, for each kind of codebook."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from text_generation_server.weights.codebooks import E2M1, E4M3

Method = Literal["integer", "e4m3", "e2m1", "int8 table", "float16 table"]

E4M3_GAIN = 2.0**-8
E2M1_GAIN = 2.0**-14
"""Copied into a float16, a small float's exponent has a larger bias, which scales it by this."""
INT8_BIAS = 128
"""The device holds an int8 with this added, since unsigned bytes widen more cheaply."""


@dataclass(frozen=True)
class Decoder:
    """It yields a code's value times `gain`, a power of two that the column factors undo."""

    method: Method
    gain: float = 1.0
    table: tuple[int, ...] = ()
    """The values as int32 words of four bytes. Of float16 values, all low bytes come first."""
    remainders: tuple[int, ...] = ()
    """A second table with what float16 rounds away, if anything. Only float32 kernels add it."""

    @classmethod
    def of(cls, codebook: Tensor | None) -> "Decoder":
        if codebook is None:
            return cls("integer")
        if codebook is E4M3:
            return cls("e4m3", E4M3_GAIN)
        if codebook.equal(E2M1):
            return cls("e2m1", E2M1_GAIN)
        # The largest magnitude lands in [64, 128), where the remainders are far from underflow.
        gain = 2.0 ** (7 - math.frexp(codebook.abs().max().item())[1])
        values = codebook * gain
        # One byte for each value halves the look-ups, but then costs a subtraction.
        if len(values) > 8 and values.equal(values.round()):
            return cls("int8 table", gain, _words((values + INT8_BIAS).byte()))
        remainders = values - values.half().float()
        second = _byte_planes(remainders) if remainders.any() else ()
        return cls("float16 table", gain, _byte_planes(values), second)


def _byte_planes(values: Tensor) -> tuple[int, ...]:
    return _words(values.half().view(torch.uint8).view(-1, 2).T.flatten())


def _words(entries: Tensor) -> tuple[int, ...]:
    return tuple(entries.view(torch.int32).tolist())
