"""The Hessian of a matrix's inputs, its Cholesky factor, and the least-squares correction."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import torch
from loguru import logger
from torch import Tensor

from text_generation_server.quantize.gemm import add_product, matmul
from text_generation_server.utils.errors import UserError

_BANDS = 8
_SHRINKAGE = 0.05
"""Each input's own energy is raised by this share, so that no chance correlation is relied on."""
_PRIOR_TOKENS = 10
"""How many tokens for each input the text needs, before it weighs as much as the ridge does."""
_LEAST_RETRY_DAMPING = 1e-3
_MOST_DAMPING = 100
_TINY = 1e-30


class Factor(NamedTuple):
    """`upper.T @ upper` is the inverse of a damped Hessian whose inputs are in `order`."""

    upper: Tensor
    order: Tensor

    @classmethod
    def of(
        cls,
        hessian: Tensor,
        order: Tensor,
        damping: float,
        module: str,
        ridge: Tensor | None = None,
    ) -> Factor:
        """`ridge` [inputs] is added to the diagonal, in place of the usual share of itself."""
        if not hessian.isfinite().all():
            raise UserError(f"The inputs of {module} are not finite; check the model's weights")
        # In reverse order, the inverse of the Hessian's own factor is the factor of its inverse.
        backwards = order.flip(0)
        mean = float(hessian.diagonal().mean()) or 1.0
        ridge = _SHRINKAGE * hessian.diagonal() if ridge is None else ridge
        while damping <= _MOST_DAMPING:
            damped = hessian[backwards][:, backwards]
            damped.diagonal().add_(ridge[backwards] + damping * mean)
            lower, failure = torch.linalg.cholesky_ex(damped)
            if not failure:
                identity = torch.eye(len(order), device=lower.device)
                inverse = torch.linalg.solve_triangular(lower, identity, upper=False)
                return cls(inverse.flip(0, 1).contiguous(), order)
            damping = max(10 * damping, _LEAST_RETRY_DAMPING)
            logger.warning(f"The Hessian of {module} did not factorize; damping it by {damping:g}")
        raise UserError(f"The Hessian of {module} cannot be factorized; use other calibration text")

    @property
    def costs(self) -> Tensor:
        """The loss for a squared error of 1 in each row, after later rows compensate for it."""
        return self.upper.diagonal() ** -2

    @property
    def propagation(self) -> Tensor:
        """Row i holds the share of its rounding error that GPTQ subtracts from each later row."""
        return self.upper / self.upper.diagonal()[:, None]

    def ridge(self, tokens: int) -> Tensor:
        """What to add to the diagonal of this Hessian, if it is a sum over so many tokens.

        GPTQ predicts each input from the others, which overfits unless there are many tokens for
        each. The ridge is in proportion to what the others leave unexplained of an input, so it
        spares the strong correlations, which are real.
        """
        unexplained = self.upper.square().sum(0).reciprocal()[self.order.argsort()]
        return unexplained * (_PRIOR_TOKENS * len(self.order) / max(tokens, 1))


def held_out_costs(
    halves: Tensor, tokens: float, order: Tensor, damping: float, module: str
) -> Tensor:
    """`Factor.costs` on unseen text, from the Hessians [2, inputs, inputs] of `tokens` each.

    On the text that made a factor, compensation looks better than it is, and most so in the widest
    matrices. So one half makes the factor, and the other says what share of each error is left.
    """
    fitted, held_out = halves.unbind()
    ridge = fitted.diagonal() * (_SHRINKAGE + len(order) / tokens)
    propagation = Factor.of(fitted, order, damping, module, ridge).propagation
    unseen = held_out[order][:, order]
    energies = halves.diagonal(dim1=1, dim2=2).mean(0)[order]
    floor = damping * energies.mean() + _TINY
    unseen.diagonal().add_(floor)
    shares = matmul(propagation, unseen).mul_(propagation).sum(1) / unseen.diagonal()
    return shares.clamp(0, 1) * (energies + floor)


class Inputs(NamedTuple):
    """A matrix's Hessian, and the number of tokens that it sums."""

    hessian: Tensor
    tokens: int


class Moments:
    """Sums of `x.T @ x` and `x.T @ target`, kept apart for the even and the odd windows."""

    def __init__(self, windows: Iterable[tuple[Tensor, Tensor]]) -> None:
        self._tokens = 0
        for index, (x, target) in enumerate(windows):
            if index == 0:
                self._grams = x.new_zeros(2, x.shape[-1], x.shape[-1])
                self._crosses = x.new_zeros(2, x.shape[-1], target.shape[-1])
            self._tokens += x.shape[:-1].numel()
            add_lower_gram(self._grams[index % 2], x)
            add_product(self._crosses[index % 2], x.flatten(0, -2).T, target.flatten(0, -2))
        self._grams = mirrored(self._grams)

    @property
    def hessian(self) -> Tensor:
        return self._grams.sum(0)

    @property
    def inputs(self) -> Inputs:
        return Inputs(self.hessian, self._tokens)

    def divide(self, scales: Tensor) -> None:
        """Updates the sums as if the inputs and the targets had both been divided by `scales`."""
        for sums in (self._grams, self._crosses):
            sums /= scales[:, None] * scales

    def toward_inputs(self, weight: Tensor, factor: Factor) -> Tensor:
        """`weight`, corrected so that `x @ weight` comes closer to `target @ weight`."""
        return weight + _correction((self._crosses - self._grams) @ weight, factor)

    def toward_outputs(self, weight: Tensor, factor: Factor) -> Tensor:
        """`weight`, corrected so that `x @ weight` comes closer to `target`."""
        return weight + _correction(self._crosses - self._grams @ weight, factor)


def _correction(gradients: Tensor, factor: Factor) -> Tensor:
    """The least-squares step, in each direction only as far as both halves of the text agree.

    Most of what earlier blocks lost cannot be recovered from these inputs, and a full step would
    fit that noise. What the halves share is the signal, so this is a Wiener filter.
    """
    even, odd = factor.upper @ gradients[:, factor.order]
    whitened = even + odd
    trust = (4 * (even * odd).sum(1) / whitened.square().sum(1)).nan_to_num(0).clamp(0, 1)
    return torch.mm(factor.upper.T, whitened * trust[:, None])[factor.order.argsort()]


def add_lower_gram(total: Tensor, x: Tensor) -> None:
    """Adds `x.T @ x` on and below the diagonal, which takes little over half of the work."""
    rows, stop = x.flatten(0, -2), 0
    for band in rows.chunk(_BANDS, dim=1):
        start, stop = stop, stop + band.shape[1]
        add_product(total[start:stop, :stop], band.T, rows[:, :stop])


def mirrored(lower: Tensor) -> Tensor:
    return lower.tril() + lower.tril(-1).mT
