"""Times the servers in turns, so that the machine's drift falls on all of them alike."""

import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from benchmarks import host, models, servers, weights
from benchmarks.commands import BenchmarkError, progress
from benchmarks.models import Format, Model
from benchmarks.plan import Heat
from benchmarks.record import Comparison, Footprint, Record, Traffic
from benchmarks.servers import Server
from benchmarks.workloads import Capacity, Figure, Workload

# What waiting servers may use between them: a share of one core, and the clock's coarseness.
_IDLE_SHARE = 0.02
_IDLE_SLACK_SECONDS = 0.05


def race(
    record: Record,
    model: Model,
    capacity: Capacity,
    heats: Sequence[Heat],
    peer_flags: Sequence[str],
) -> None:
    """Starts the peer and a server for each format, runs the heats and adds to `record`."""
    formats = dict.fromkeys(format_ for heat in heats for format_ in heat.formats)
    checkpoints = {format_: models.checkpoint(model, format_) for format_ in formats}
    gguf, threads = models.gguf(model), record.threads
    flags = ["--backend", "cpu", "--threads", str(threads)]

    with ExitStack() as stack:
        progress.print(f"Starting the servers of {model}")
        peer = stack.enter_context(servers.llama_cpp(gguf, capacity, threads, peer_flags))
        ours = {
            format_: stack.enter_context(servers.shardline(checkpoint, capacity, flags))
            for format_, checkpoint in checkpoints.items()
        }
        record.peer_kernels = servers.llama_cpp_kernels(peer)
        record.kernels = "; ".join(sorted(set(map(servers.shardline_kernels, ours.values()))))

        for heat in heats:
            _run_heat(record, model, heat, ours, peer)
        for format_, server in ours.items():
            tokens = max(heat.workload.peak_tokens for heat in heats if format_ in heat.formats)
            tokens = max(tokens, servers.prefix_cache_tokens(server))
            record.footprints.append(_footprint(model, format_, server, tokens))


def _run_heat(
    record: Record, model: Model, heat: Heat, ours: Mapping[Format, Server], peer: Server
) -> None:
    workload, everyone = heat.workload, [peer, *ours.values()]
    entrants = [peer, *(ours[format_] for format_ in heat.formats)]
    for server in entrants:
        workload.warm_up(server.url)

    results: dict[Server, list[dict[Figure, float]]] = {server: [] for server in entrants}
    bandwidths = []
    for number in range(workload.rounds):
        if Figure.DECODE in workload.rates:
            bandwidths.append(host.read_bandwidth(record.threads))
        first = number % len(entrants)
        for server in entrants[first:] + entrants[:first]:
            rates = _measure_alone(workload, server, everyone)
            results[server].append(rates)
            figures = ", ".join(f"{figure} {rate:.1f}" for figure, rate in rates.items())
            progress.print(f"  round {number + 1}/{workload.rounds}, {server.name}: {figures}")

    for figure in workload.rates:
        by_round = {server: [rates[figure] for rates in results[server]] for server in entrants}
        record.comparisons += [
            Comparison(model, format_, figure, by_round[ours[format_]], by_round[peer])
            for format_ in heat.formats
        ]
    if bandwidths:
        record.traffic[model] = _traffic(model, heat.formats, max(bandwidths))


def _measure_alone(
    workload: Workload, server: Server, everyone: Sequence[Server]
) -> dict[Figure, float]:
    """Fails if a waiting server took processor time from the one that was timed."""
    before = {other: other.cpu_seconds() for other in everyone if other is not server}
    started = time.monotonic()
    try:
        rates = workload.measure(server.url)
    except BenchmarkError as error:
        raise BenchmarkError(f"{error}\nThe log of {server.name}:\n{server.log_tail()}") from None
    elapsed = time.monotonic() - started
    used = {other.name: other.cpu_seconds() - seconds for other, seconds in before.items()}
    if sum(used.values()) > _IDLE_SHARE * elapsed + _IDLE_SLACK_SECONDS:
        culprits = ", ".join(f"{name} {seconds:.2f} s" for name, seconds in used.items())
        raise BenchmarkError(
            f"Idle servers used the processor ({culprits}) in the {elapsed:.1f} s that "
            f"{server.name} was timed; their threads must sleep, so unset OMP_WAIT_POLICY if set"
        )
    return rates


def _traffic(model: Model, formats: Sequence[Format], read_bandwidth: float) -> Traffic:
    sizes = {
        format_: weights.checkpoint_bytes_per_token(models.checkpoint(model, format_))
        for format_ in formats
    }
    return Traffic(sizes, weights.gguf_bytes_per_token(models.gguf(model)), read_bandwidth)


def _footprint(model: Model, format_: Format, server: Server, kv_tokens: int) -> Footprint:
    return Footprint(
        model,
        format_,
        ready_seconds=server.ready_seconds,
        peak_memory=servers.shard_peak_memory(server),
        weight_files=weights.file_bytes(models.checkpoint(model, format_)),
        kv_tokens=kv_tokens,
        kv_in_use=round(kv_tokens * servers.kv_bytes_per_token(server)),
        bare_torch=host.bare_torch_memory(),
    )
