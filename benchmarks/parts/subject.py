"""The checkpoint that a part measures."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks import models, servers
from benchmarks.commands import Argument, progress
from benchmarks.models import Format, Model
from benchmarks.results import Contrast, Feature
from benchmarks.servers import Server
from benchmarks.workloads import Capacity

_CAPACITY = Capacity(sequences=16, tokens=8192)


@dataclass(frozen=True)
class Subject:
    model: Model
    format: Format
    threads: int

    @contextmanager
    def serve(
        self, name: str, *flags: Argument, weight_cache: Path | None = None
    ) -> Iterator[Server]:
        checkpoint = models.checkpoint(self.model, self.format)
        flags = (*flags, "--backend", "cpu", "--threads", self.threads)
        flags = (*flags, *models.launcher_flags(self.format))
        with servers.shardline(checkpoint, _CAPACITY, flags, weight_cache=weight_cache) as server:
            progress.print(f"  {name}: ready in {server.ready_seconds:.2f} s")
            yield replace(server, name=name)

    def contrast(
        self, feature: Feature, unit: str, values: list[float], others: list[float], note: str = ""
    ) -> Contrast:
        return Contrast(self.model, self.format, feature, unit, values, others, note)
