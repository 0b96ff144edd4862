"""Times the servers in turns, so that drift in the machine's speed affects them equally."""

import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from benchmarks import host, models, servers, weights
from benchmarks.commands import BenchmarkError, progress
from benchmarks.models import Format, Model
from benchmarks.plan import WorkloadRun
from benchmarks.results import Comparison, Footprint, MemoryTraffic, Results
from benchmarks.servers import Server
from benchmarks.workloads import Capacity, Metric, Workload

# Together the idle servers may use this share of one core, plus the CPU clock's resolution.
_IDLE_SHARE = 0.02
_IDLE_SLACK_SECONDS = 0.05


def compare_servers(
    results: Results,
    model: Model,
    capacity: Capacity,
    runs: Sequence[WorkloadRun],
    peer_flags: Sequence[str],
) -> None:
    """Starts the peer and a server for each format, times the runs and adds them to `results`."""
    formats = dict.fromkeys(format_ for run in runs for format_ in run.formats)
    checkpoints = {format_: models.checkpoint(model, format_) for format_ in formats}
    gguf, threads = models.gguf(model), results.threads
    flags = ["--backend", "cpu", "--threads", str(threads)]

    with ExitStack() as stack:
        progress.print(f"Starting the servers of {model}")
        peer = stack.enter_context(servers.llama_cpp(gguf, capacity, threads, peer_flags))
        ours = {
            format_: stack.enter_context(servers.shardline(checkpoint, capacity, flags))
            for format_, checkpoint in checkpoints.items()
        }
        results.peer_kernels = servers.llama_cpp_kernels(peer)
        results.kernels = "; ".join(sorted(set(map(servers.shardline_kernels, ours.values()))))

        for run in runs:
            _time_run(results, model, run, ours, peer)
        for format_, server in ours.items():
            tokens = max(run.workload.peak_tokens for run in runs if format_ in run.formats)
            tokens = max(tokens, servers.prefix_cache_tokens(server))
            results.footprints.append(_footprint(model, format_, server, tokens))


def _time_run(
    results: Results, model: Model, run: WorkloadRun, ours: Mapping[Format, Server], peer: Server
) -> None:
    workload, all_servers = run.workload, [peer, *ours.values()]
    timed = [peer, *(ours[format_] for format_ in run.formats)]
    for server in timed:
        workload.warm_up(server.url)

    measured: dict[Server, list[dict[Metric, float]]] = {server: [] for server in timed}
    bandwidths = []
    for number in range(workload.rounds):
        if Metric.DECODE in workload.rates:
            bandwidths.append(host.read_bandwidth(results.threads))
        first = number % len(timed)
        for server in timed[first:] + timed[:first]:
            rates = _measure_alone(workload, server, all_servers)
            measured[server].append(rates)
            summary = ", ".join(f"{metric} {rate:.1f}" for metric, rate in rates.items())
            progress.print(f"  round {number + 1}/{workload.rounds}, {server.name}: {summary}")

    for metric in workload.rates:
        by_round = {server: [rates[metric] for rates in measured[server]] for server in timed}
        results.comparisons += [
            Comparison(model, format_, metric, by_round[ours[format_]], by_round[peer])
            for format_ in run.formats
        ]
    if bandwidths:
        results.traffic[model] = _traffic(model, run.formats, max(bandwidths))


def _measure_alone(
    workload: Workload, server: Server, all_servers: Sequence[Server]
) -> dict[Metric, float]:
    """Fails if a waiting server took processor time from the one that was timed."""
    before = {other: other.cpu_seconds() for other in all_servers if other is not server}
    started = time.monotonic()
    try:
        rates = workload.measure(server.url)
    except BenchmarkError as error:
        raise BenchmarkError(f"{error}\nThe log of {server.name}:\n{server.log_tail()}") from None
    elapsed = time.monotonic() - started
    used = {other.name: other.cpu_seconds() - seconds for other, seconds in before.items()}
    if sum(used.values()) > _IDLE_SHARE * elapsed + _IDLE_SLACK_SECONDS:
        usage = ", ".join(f"{name} {seconds:.2f} s" for name, seconds in used.items())
        raise BenchmarkError(
            f"Idle servers used the processor ({usage}) in the {elapsed:.1f} s that "
            f"{server.name} was timed; their threads must sleep, so unset OMP_WAIT_POLICY if set"
        )
    return rates


def _traffic(model: Model, formats: Sequence[Format], read_bandwidth: float) -> MemoryTraffic:
    sizes = {
        format_: weights.checkpoint_bytes_per_token(models.checkpoint(model, format_))
        for format_ in formats
    }
    return MemoryTraffic(sizes, weights.gguf_bytes_per_token(models.gguf(model)), read_bandwidth)


def _footprint(model: Model, format_: Format, server: Server, kv_tokens: int) -> Footprint:
    return Footprint(
        model,
        format_,
        ready_seconds=server.ready_seconds,
        peak_memory=host.peak_memory(*server.shards),
        weight_files=weights.file_bytes(models.checkpoint(model, format_)),
        kv_tokens=kv_tokens,
        kv_in_use=round(kv_tokens * servers.kv_bytes_per_token(server)),
        bare_torch=host.bare_torch_memory(),
    )
