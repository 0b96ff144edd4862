"""Decides which formats of which model run which workload, and which have their accuracy taken."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

from benchmarks.commands import BenchmarkError
from benchmarks.models import (
    CONVERTED_FORMATS,
    FOUR_BIT_FORMATS,
    FOUR_BIT_GGUF_FORMATS,
    GGUF_FORMATS,
    HYBRID_MODELS,
    RANDOM_FORMATS,
    REAL_MODELS,
    Baseline,
    Format,
    Model,
    Peer,
    baselines_of,
)
from benchmarks.workloads import WORKLOADS, Capacity, Workload, WorkloadName

_BASIC_WORKLOADS = (WorkloadName.DECODE, WorkloadName.PREFILL, WorkloadName.CLIENTS)
_USUAL_WORKLOADS = {
    Model.LARGE: (*_BASIC_WORKLOADS, WorkloadName.PREFIX),
    Model.SMALL: tuple(WorkloadName),
    Model.RANDOM: _BASIC_WORKLOADS,
    **dict.fromkeys(HYBRID_MODELS, (WorkloadName.DECODE, WorkloadName.PREFILL)),
}
_ACCURACY_FORMATS = {
    Model.LARGE: GGUF_FORMATS,
    Model.SMALL: (*GGUF_FORMATS, *FOUR_BIT_FORMATS),
}


@dataclass(frozen=True)
class WorkloadRun:
    """One workload, in which Shardline's formats and their baselines take turns."""

    workload: Workload
    formats: list[Format]


class ServerConfig(NamedTuple):
    """Runs with the same config share their servers, and no other servers are up meanwhile."""

    model: Model
    capacity: Capacity
    baselines: tuple[Baseline, ...]


def plan_runs(
    models: Collection[Model],
    formats: Collection[Format],
    workloads: Collection[WorkloadName],
    rounds: Mapping[str, int],
    peers: Collection[Peer] = (),
) -> dict[ServerConfig, list[WorkloadRun]]:
    """An empty collection selects all that have a target. A named one runs even without one."""
    for model, format_ in product(models, formats):
        if format_ in RANDOM_FORMATS and model is not Model.RANDOM:
            raise BenchmarkError(f"{format_} exists only for {Model.RANDOM}; select no other model")
        if model is Model.RANDOM and format_ not in RANDOM_FORMATS:
            raise BenchmarkError(f"{model} is only for EXL3; run {format_} on {Model.LARGE}")
    if Format.EXL2_RANDOM in formats:
        raise BenchmarkError(f"{Format.EXL2_RANDOM} is only a baseline; select {Format.EXL3}")

    plan: dict[ServerConfig, list[WorkloadRun]] = {}
    for model in dict.fromkeys(models or Model):
        named = [each for each in formats if models or model in _usual_models(each)]
        for name in dict.fromkeys(workloads or WorkloadName):
            if name not in _USUAL_WORKLOADS[model] and not (models and workloads):
                continue
            # llama.cpp takes minutes over each round of this one.
            is_slow = model is not Model.SMALL and name is WorkloadName.PREFIX
            usual_rounds = 1 if is_slow else WORKLOADS[name].rounds
            workload = replace(WORKLOADS[name], rounds=rounds.get(name, usual_rounds))
            groups: dict[tuple[Baseline, ...], list[Format]] = {}
            for format_ in dict.fromkeys(named if formats else _usual_formats(model, name)):
                # Only converted formats have a target for it.
                if is_slow and format_ not in CONVERTED_FORMATS and not (models and workloads):
                    continue
                if baselines := baselines_of(model, format_, peers):
                    groups.setdefault(baselines, []).append(format_)
            for baselines, chosen in groups.items():
                config = ServerConfig(model, workload.capacity, baselines)
                plan.setdefault(config, []).append(WorkloadRun(workload, chosen))
    if not plan:
        raise BenchmarkError(
            "These formats have no usual model for that workload, or not that peer; add --model, "
            "or leave out --peer"
        )
    return plan


def plan_accuracy(
    models: Collection[Model], formats: Collection[Format]
) -> list[tuple[Model, Format]]:
    """Those of the selection that have a target. An empty collection selects all."""
    return [
        (model, format_)
        for model, with_target in _ACCURACY_FORMATS.items()
        for format_ in with_target
        if model in (models or Model) and format_ in (formats or Format)
    ]


def _usual_formats(model: Model, workload: WorkloadName) -> tuple[Format, ...]:
    if model in HYBRID_MODELS:
        return (Format.Q4_K_M,)
    if model is Model.RANDOM:
        return (Format.EXL3,)
    if model is Model.SMALL or workload not in _BASIC_WORKLOADS:
        return FOUR_BIT_FORMATS
    if workload is WorkloadName.DECODE:
        return (*CONVERTED_FORMATS, *FOUR_BIT_GGUF_FORMATS, Format.GENERIC)
    return (*FOUR_BIT_FORMATS, *FOUR_BIT_GGUF_FORMATS)


def _usual_models(format_: Format) -> tuple[Model, ...]:
    """Where a format runs if it is named and no model is."""
    if format_ in CONVERTED_FORMATS:
        return REAL_MODELS
    if format_ is Format.Q4_K_M:
        return Model.LARGE, *HYBRID_MODELS
    return (Model.RANDOM,) if format_ in RANDOM_FORMATS else (Model.LARGE,)
