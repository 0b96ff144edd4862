"""Which formats of which model run which workload."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from benchmarks.models import FOUR_BIT_FORMATS, Format, Model
from benchmarks.workloads import WORKLOADS, Capacity, Workload, WorkloadName


@dataclass(frozen=True)
class Heat:
    """One workload, in which the formats and the peer take turns."""

    workload: Workload
    formats: list[Format]


Plan = dict[tuple[Model, Capacity], list[Heat]]
"""Heats with the same key share their servers."""


def make_plan(
    models: Collection[Model],
    formats: Collection[Format],
    workloads: Collection[WorkloadName],
    rounds: int | None,
) -> Plan:
    """An empty collection stands for all that have a target. What is named runs regardless."""
    plan: Plan = {}
    for model in dict.fromkeys(models or Model):
        for name in dict.fromkeys(workloads or WorkloadName):
            if name is WorkloadName.LONG and model is Model.LARGE and not (models and workloads):
                continue
            # llama.cpp takes minutes over each round of this one.
            is_slow = model is Model.LARGE and name is WorkloadName.PREFIX
            usual_rounds = 1 if is_slow else WORKLOADS[name].rounds
            workload = replace(WORKLOADS[name], rounds=rounds or usual_rounds)
            every_width = model is Model.LARGE and name is WorkloadName.DECODE
            chosen = formats or (list(Format) if every_width else FOUR_BIT_FORMATS)
            heat = Heat(workload, list(dict.fromkeys(chosen)))
            plan.setdefault((model, workload.capacity), []).append(heat)
    return plan
