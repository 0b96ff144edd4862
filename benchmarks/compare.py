"""Times Shardline's formats against their baselines, and against the machine's ceilings."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace

from benchmarks import cache, ceilings, memory, models, servers, weights
from benchmarks.ceilings import Ceilings, Probe
from benchmarks.commands import progress
from benchmarks.models import CONVERTED_FORMATS, HYBRID_MODELS, Baseline, Format, Model, Peer
from benchmarks.openvino import environment
from benchmarks.plan import ServerConfig, WorkloadRun
from benchmarks.results import Comparison, Results, Utilization
from benchmarks.servers import Server
from benchmarks.turns import alone, in_turns, wait_until_idle
from benchmarks.workloads import Metric, Workload


def compare_servers(
    results: Results, config: ServerConfig, runs: Sequence[WorkloadRun], peer_flags: Sequence[str]
) -> None:
    """Starts the baselines and a server for each format, and adds their timings to `results`."""
    (model, capacity, baselines), threads = config, results.threads
    formats = dict.fromkeys(format_ for run in runs for format_ in run.formats)
    flags = ("--backend", "cpu", "--threads", str(threads))
    # The memory figures take a KV cache off what a server holds, and know of no recurrent state.
    counts_memory = model not in HYBRID_MODELS

    with ExitStack() as stack:

        def start(format_: Format) -> Server:
            path, all_flags = models.checkpoint(model, format_), models.launcher_flags(format_)
            empty = stack.enter_context(cache.scratch())
            launch = servers.shardline(path, capacity, [*flags, *all_flags], weight_cache=empty)
            server = replace(stack.enter_context(launch), name=f"{model}-{format_}")
            wait_until_idle(server)
            return server

        def start_baseline(baseline: Baseline) -> Server:
            if baseline.format is None:
                results.openvino, path = environment.version(), models.openvino_model(model)
                return stack.enter_context(servers.openvino(path, capacity, threads))
            if baseline.peer is None:
                return start(baseline.format)
            gguf = models.checkpoint(model, baseline.format)
            server = stack.enter_context(servers.llama_cpp(gguf, capacity, threads, peer_flags))
            results.peer_kernels = servers.llama_cpp_kernels(server)
            return server

        names = ", ".join(map(str, [*formats, *baselines]))
        progress.print(f"Starting the servers of {model}: {names}")
        others = {baseline: start_baseline(baseline) for baseline in baselines}
        ours = {format_: start(format_) for format_ in formats}
        loading_peaks = {format_: memory.peak(server) for format_, server in ours.items()}
        results.kernels = "; ".join(sorted(set(map(servers.shardline_kernels, ours.values()))))

        probe = stack.enter_context(ceilings.probe(threads))
        for run in runs:
            _time_run(results, model, run, ours, others, probe)
        if not counts_memory:
            return
        for format_, server in ours.items():
            tokens = max(run.workload.peak_tokens for run in runs if format_ in run.formats)
            launch = memory.footprint(model, format_, server, tokens)
            results.footprints.append(launch)
            if peer := others.get(Baseline(Peer.LLAMA_CPP, format_)):
                weightless = memory.weightless_server(capacity, flags)
                usage = memory.same_file(launch, server, peer, loading_peaks[format_], weightless)
                results.same_file_memory.append(usage)


def _time_run(
    results: Results,
    model: Model,
    run: WorkloadRun,
    ours: Mapping[Format, Server],
    baselines: Mapping[Baseline, Server],
    probe: Probe,
) -> None:
    workload, all_servers = run.workload, [*baselines.values(), *ours.values()]
    timed = [*baselines.values(), *(ours[format_] for format_ in run.formats)]
    has_ceiling = bool(workload.rates.keys() & {Metric.DECODE, Metric.PREFILL})
    probed: dict[Server, list[Ceilings]] = {
        ours[format_]: [] for format_ in run.formats if has_ceiling and format_ in CONVERTED_FORMATS
    }
    for server in timed:
        workload.warm_up(server.url)

    measured: dict[tuple[Server, Metric], list[float]] = defaultdict(list)
    for number, server in in_turns(timed, workload.rounds):
        if server in probed:
            probed[server].append(probe())
        with alone(server, all_servers, f"round {number + 1}/{workload.rounds}") as figures:
            rates = workload.measure(server.url)
            figures += [f"{metric} {rate:.1f}" for metric, rate in rates.items()]
        if server in probed:
            probed[server].append(probe())
        for metric, rate in rates.items():
            measured[server, metric].append(rate)

    for metric in workload.rates:
        for format_ in run.formats:
            server, own = ours[format_], measured[ours[format_], metric]
            results.comparisons += [
                Comparison(model, format_, metric, str(baseline), own, measured[other, metric])
                for baseline, other in baselines.items()
            ]
            if server in probed:
                usage = _utilization(model, format_, workload, server, own, probed[server])
                results.utilizations.append(usage)


def _utilization(
    model: Model,
    format_: Format,
    workload: Workload,
    server: Server,
    rates: list[float],
    probed: Sequence[Ceilings],
) -> Utilization:
    checkpoint = models.checkpoint(model, format_)
    if Metric.PREFILL in workload.rates:
        work, peaks = weights.products_per_prompt_token(checkpoint), [p.products for p in probed]
        return Utilization(model, format_, Metric.PREFILL, work, rates, peaks)
    mean_context = workload.input_tokens + workload.output_tokens / 2
    kv_bytes = round(mean_context * servers.kv_bytes_per_token(server))
    work, bandwidths = weights.bytes_per_token(checkpoint) + kv_bytes, [p.bytes for p in probed]
    return Utilization(model, format_, Metric.DECODE, work, rates, bandwidths)
