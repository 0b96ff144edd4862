"""The kernels that truncate a distribution, and the self-check that chooses between them."""

from abc import ABC, abstractmethod
from functools import partial
from typing import get_args

import torch
from torch import Tensor

from text_generation_server.backends.cuda.choice import Chooser
from text_generation_server.backends.cuda.kernel import Kernel, Target
from text_generation_server.backends.cuda.sampling import truncation_jit
from text_generation_server.backends.cuda.sampling.truncation import (
    Rule,
    Truncate,
    truncate_by_sorting,
)
from text_generation_server.backends.cuda.self_check import MismatchError
from text_generation_server.backends.device import Device

# A row has one multiprocessor to itself, so it takes the most warps that a program can have.
_WARPS = 32
_TILE = 8192


class TruncationKernel(Kernel[None], ABC):
    @abstractmethod
    def truncate(self, logits: Tensor, rule: Rule, settings: Tensor) -> None:
        """See `Truncate`."""


class TritonTruncation(TruncationKernel):
    """One launch, which sorts nothing and allocates nothing."""

    name = "triton"

    def truncate(self, logits: Tensor, rule: Rule, settings: Tensor) -> None:
        assert logits.stride(1) == settings.stride(1) == 1
        truncation_jit.truncate[(settings.shape[1],)](
            logits, logits.stride(0), logits.shape[1], *settings, rule, _TILE, num_warps=_WARPS
        )


class TorchTruncation(TruncationKernel):
    name = "torch"

    def truncate(self, logits: Tensor, rule: Rule, settings: Tensor) -> None:
        truncate_by_sorting(logits, rule, settings)


def choose_truncation(target: Target, device: Device) -> Truncate:
    """The best kernel that passes its self-check, which compiles all that it will ever launch."""
    chooser = Chooser(target, device, "sampling", (TritonTruncation, TorchTruncation))
    check = partial(_self_check, size=20 if device.is_simulated else 2 * _TILE + 3)
    return chooser.choose("top-k, top-p and typical-p", None, check).truncate


def _self_check(kernel: TruncationKernel, size: int) -> None:
    """The logits are whole numbers, so ties are many, and rounding cannot move a threshold."""
    logits = torch.randn(2, size, generator=torch.Generator().manual_seed(0)).mul_(2).round_()
    logits[:, ::7] = -torch.inf
    logits -= logits.amax(dim=1, keepdim=True)
    device = kernel.target.device
    for rule in get_args(Rule):
        settings = torch.tensor([[1], [size // 3 if rule == "top_k" else 0.8]], dtype=torch.float64)
        expected, actual = logits.clone(), logits.to(device, copy=True)
        truncate_by_sorting(expected, rule, settings)
        kernel.truncate(actual, rule, settings.to(device))
        if not actual.cpu().equal(expected):
            raise MismatchError("it disagrees with a sort on the CPU", rule)
