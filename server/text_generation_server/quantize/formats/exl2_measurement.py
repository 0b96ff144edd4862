"""Stores measured losses, and chooses the widths and group sizes that minimize them."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from text_generation_server.checkpoint import Config
from text_generation_server.quantize.formats.exl2_allocation import (
    Allocation,
    require_reachable,
    stored_bits,
)
from text_generation_server.quantize.formats.exl2_presets import GROUP_SIZES, Band, groups_of
from text_generation_server.quantize.source import Projection
from text_generation_server.utils.errors import UserError
from text_generation_server.weights import WIDTHS, Group

FILE_NAME = "measurement.json"

Losses = dict[int, list[list[float]]]
"""One matrix's additions to the KL divergence: by group size, then group, then index in WIDTHS."""

_VERSION = 1
_LOG_PRICES = (-150.0, 50.0)
_BISECTIONS = 30


def _units(projections: Sequence[Projection]) -> list[list[Projection]]:
    """The matrices that must share their groups: a layer's routed experts are stacked by role."""
    units: dict[object, list[Projection]] = {}
    for each in projections:
        units.setdefault((each.layer, each.role) if each.is_routed else each, []).append(each)
    return list(units.values())


def pooled(projections: Sequence[Projection], losses: Mapping[str, Losses]) -> dict[str, Losses]:
    """Sums the losses of matrices that share their groups, under the name of the first."""
    return {
        unit[0].module: {
            size: np.sum([losses[each.module][size] for each in unit], axis=0).tolist()
            for size in GROUP_SIZES
        }
        for unit in _units(projections)
    }


def as_json(model: str, losses: Mapping[str, Losses]) -> str:
    """`model` is the fingerprint of the model that was measured."""
    short = {
        module: {
            size: [[float(f"{loss:.3g}") for loss in group] for group in groups]
            for size, groups in by_size.items()
        }
        for module, by_size in losses.items()
    }
    values = {"shardline_measurement": _VERSION, "model": model, "widths": WIDTHS, "losses": short}
    return json.dumps(values, separators=(",", ":"), sort_keys=True) + "\n"


def read_measurement(
    path: Path, model: str, projections: Sequence[Projection]
) -> dict[str, Losses]:
    values = Config.read(path).values
    remedy = "leave --measurement out to measure afresh"
    if values.get("shardline_measurement") != _VERSION:
        raise UserError(f"{path} is not a measurement that this command wrote; {remedy}")
    if values.get("model") != model:
        raise UserError(f"{path} is the measurement of another model; {remedy}")

    def table(projection: Projection, size: int) -> list[list[float]]:
        found = np.array(values["losses"][projection.module][str(size)], dtype=float)
        if not (np.isfinite(found) & (found >= 0)).all():
            raise ValueError("a loss is negative or not finite")
        shape = (-(-projection.in_features // size), len(WIDTHS))
        return list(found.reshape(shape).tolist())

    try:
        firsts = (unit[0] for unit in _units(projections))
        return {p.module: {size: table(p, size) for size in GROUP_SIZES} for p in firsts}
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} is damaged ({error!r}); {remedy}") from error


def check_target(projections: Sequence[Projection], target: float) -> None:
    narrowest = (Band(WIDTHS[0], max(GROUP_SIZES)),)
    smallest = sum(stored_bits(p, groups_of(narrowest, p.in_features)) for p in projections)
    require_reachable(smallest / sum(projection.size for projection in projections), target)


class _Table:
    """One unit at one group size: the bits and the loss of each group at each width."""

    def __init__(self, unit: Sequence[Projection], size: int, losses: list[list[float]]) -> None:
        first, count = unit[0], len(unit)
        self.rows = [group.rows for group in groups_of((Band(0, size),), first.in_features)]
        self.losses = np.array(losses)
        self.fixed_bits = count * stored_bits(first, ())
        by_rows = {
            rows: [count * stored_bits(first, [Group(rows, bits)]) for bits in WIDTHS]
            for rows in set(self.rows)
        }
        self.bits = np.array([by_rows[rows] for rows in self.rows]) - self.fixed_bits


class _Choice(NamedTuple):
    table: _Table
    widths: list[int]
    """Each group's index in WIDTHS. EXL2 requires that the widths never rise."""

    @property
    def bits(self) -> int:
        return self.table.fixed_bits + int(
            self.table.bits[range(len(self.widths)), self.widths].sum()
        )

    @property
    def loss(self) -> float:
        return float(self.table.losses[range(len(self.widths)), self.widths].sum())

    @property
    def groups(self) -> tuple[Group, ...]:
        pairs = zip(self.table.rows, self.widths, strict=True)
        return tuple(Group(rows, WIDTHS[width]) for rows, width in pairs)


def allocate_measured(
    projections: Sequence[Projection], losses: Mapping[str, Losses], target: float
) -> Allocation:
    """Bisects the Lagrange multiplier, a price in loss for each bit, until the budget is met."""
    units = _units(projections)
    tables = [
        [_Table(unit, size, losses[unit[0].module][size]) for size in GROUP_SIZES] for unit in units
    ]
    weights = sum(projection.size for projection in projections)

    def choose(log_price: float) -> list[_Choice]:
        return [_cheapest_choice(sizes, math.exp(log_price)) for sizes in tables]

    cheap, dear = _LOG_PRICES
    for _ in range(_BISECTIONS):
        middle = (cheap + dear) / 2
        fits = sum(choice.bits for choice in choose(middle)) <= target * weights
        cheap, dear = (cheap, middle) if fits else (middle, dear)
    choices = choose(dear)
    unspent = target * weights - sum(choice.bits for choice in choices)
    while cost := _widen_one(choices, unspent):
        unspent -= cost
    pairs = zip(units, choices, strict=True)
    groups = {each: choice.groups for unit, choice in pairs for each in unit}
    return Allocation(groups, target - unspent / weights)


def _cheapest_choice(tables: Sequence[_Table], price: float) -> _Choice:
    choices = [
        _Choice(table, _falling_widths(table.losses + price * table.bits)) for table in tables
    ]
    return min(choices, key=lambda choice: choice.loss + price * choice.bits)


def _falling_widths(costs: np.ndarray) -> list[int]:
    """The cheapest widths that never rise, for `costs` [groups, widths].

    A cost is convex in the width, so each step up can pick by itself how many groups take it.
    """
    steps = np.vstack([np.zeros(len(WIDTHS) - 1), np.diff(costs, axis=1).cumsum(axis=0)])
    counts = np.minimum.accumulate(steps.argmin(axis=0))
    return list((np.arange(len(costs))[:, None] < counts).sum(axis=1).tolist())


def _widen_one(choices: Sequence[_Choice], unspent: float) -> int:
    """Widens the group that gains most for its bits, if that lands closer. Returns the cost."""
    offers = []
    for table, widths in choices:
        for group, width in enumerate(widths):
            if width < (widths[group - 1] if group else len(WIDTHS) - 1):
                cost = int(table.bits[group, width + 1] - table.bits[group, width])
                gain = table.losses[group, width] - table.losses[group, width + 1]
                if cost < 2 * unspent:
                    offers.append((gain / cost, cost, widths, group))
    if not offers:
        return 0
    fitting = [offer for offer in offers if offer[1] <= unspent]
    _, cost, widths, group = (
        max(fitting, key=lambda offer: offer[0]) if fitting else min(offers, key=lambda o: o[1])
    )
    widths[group] += 1
    return cost
