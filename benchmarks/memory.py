"""What a server holds in memory, and how much of that is weights."""

import functools

from benchmarks import host, models, servers, weights
from benchmarks.commands import progress
from benchmarks.models import Format, Model
from benchmarks.results import Footprint, SameFileMemory
from benchmarks.servers import Server
from benchmarks.workloads import WORKLOADS, Capacity, WorkloadName


def footprint(model: Model, format_: Format, server: Server, workload_tokens: int) -> Footprint:
    """`workload_tokens` is the most that the requests of any one round have needed."""
    kv_tokens = max(workload_tokens, servers.prefix_cache_tokens(server))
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


def same_file(
    launch: Footprint, server: Server, peer: Server, loading_peak: int, weightless: int
) -> SameFileMemory:
    return SameFileMemory(
        launch.model,
        launch.format,
        file=launch.weight_files,
        loading_peak=loading_peak,
        peak=peak(server),
        resident=resident(server),
        kv_in_use=launch.kv_in_use,
        weightless=weightless,
        peer_peak=peak(peer),
        peer_kv=servers.llama_cpp_kv_bytes(peer),
    )


def resident(server: Server) -> int:
    return sum(process.memory_info().rss for process in server.processes)


def peak(server: Server) -> int:
    """The sum of the processes' peaks, which is no less than the peak of their sum."""
    return sum(map(host.peak_memory, server.processes))


@functools.cache
def weightless_server(capacity: Capacity, flags: tuple[str, ...]) -> int:
    """The resident bytes of a Shardline that has answered requests with next to no weights."""
    progress.print("Measuring the memory of a server without weights")
    with servers.shardline(models.weightless_gguf(), capacity, flags) as server:
        WORKLOADS[WorkloadName.CLIENTS].warm_up(server.url)
        return resident(server)
