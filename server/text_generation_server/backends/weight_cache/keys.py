"""Digests of everything that decides the repacked bytes."""

import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from torch import Tensor
from xxhash import xxh3_128, xxh3_128_hexdigest

from text_generation_server.checkpoint import Checkpoint
from text_generation_server.checkpoint.storage.recorded import Identity
from text_generation_server.utils.code_version import code_version

_SYSFS = Path("/sys/devices/system/cpu")
_SAMPLES = 32
_SAMPLE_BYTES = 1024


class Key(NamedTuple):
    name: str
    """Which files are loaded, and how. A new entry replaces the old one of the same name."""
    version: str
    """The name, the state of those files, and the code that repacks them."""


def of(checkpoint: Checkpoint, setting: object) -> Key:
    """`setting` is whatever else the repacked weights depend on."""
    files, states = [], []
    for file in checkpoint.recorded_files:
        if (identity := file.identity) is None:
            raise OSError(f"the status of {file.path} cannot be read")
        _outlast_tick(identity)
        # The device's number is left out, since it may differ from one mount to the next.
        files.append((file.path.name, identity.inode, identity.size))
        states.append((identity.modified_ns, identity.changed_ns, _sample(file.path, identity)))
    name = digest((files, checkpoint.format_name, setting, _numa_nodes()))
    values = [checkpoint.config.values, checkpoint.quantization_settings]
    return Key(name, digest((name, states, json.dumps(values, sort_keys=True), code_version())))


def digest(value: object) -> str:
    """Of plain values, slices, ranges and integer tensors, in lists and tuples."""
    return xxh3_128_hexdigest("\0".join(_words(value)).encode())


def _words(value: object) -> Iterator[str]:
    if isinstance(value, Tensor):
        yield f"{value.dtype} {xxh3_128_hexdigest(value.numpy().tobytes())}"
    elif isinstance(value, tuple | list):
        yield f"{len(value)} items"
        for item in value:
            yield from _words(item)
    else:
        yield repr(value)


def _outlast_tick(identity: Identity) -> None:
    """A write within the same tick of the file system's clock would leave the ctime as it is."""
    tick = 0.02 if identity.changed_ns % 10**9 else 2.0
    age = (time.time_ns() - identity.changed_ns) / 1e9
    if 0 <= age < tick:
        time.sleep(tick - age)


def _sample(path: Path, identity: Identity) -> str:
    """Tells apart the files of read-only images, whose inodes and times may all be alike."""
    found = xxh3_128()
    with path.open("rb", buffering=0) as file:
        for index in range(_SAMPLES):
            found.update(os.pread(file.fileno(), _SAMPLE_BYTES, identity.size * index // _SAMPLES))
    return found.hexdigest()


def _numa_nodes() -> list[int]:
    """The nodes that this process runs on. A file has one copy in memory, on the node that read
    it first, so replicas on different nodes need a file each."""
    if not hasattr(os, "sched_getaffinity"):
        return []
    links = ((_SYSFS / f"cpu{cpu}").glob("node[0-9]*") for cpu in os.sched_getaffinity(0))
    return sorted({int(link.name.removeprefix("node")) for each in links for link in each})
