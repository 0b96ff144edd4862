"""Decides which formats of which model run which workload."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from benchmarks.models import FOUR_BIT_FORMATS, Format, Model
from benchmarks.workloads import WORKLOADS, Capacity, Workload, WorkloadName


@dataclass(frozen=True)
class WorkloadRun:
    """One workload, in which Shardline's formats and llama.cpp take turns."""

    workload: Workload
    formats: list[Format]


RunsByServerConfig = dict[tuple[Model, Capacity], list[WorkloadRun]]
"""Runs with the same key share their servers."""


def plan_runs(
    models: Collection[Model],
    formats: Collection[Format],
    workloads: Collection[WorkloadName],
    rounds: int | None,
) -> RunsByServerConfig:
    """An empty collection selects all that have a target. A named one runs even without one."""
    plan: RunsByServerConfig = {}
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
            run = WorkloadRun(workload, list(dict.fromkeys(chosen)))
            plan.setdefault((model, workload.capacity), []).append(run)
    return plan
