"""The output directory, which appears whole or not at all."""

import json
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from text_generation_server.checkpoint.files import shard_name
from text_generation_server.errors import UserError

MAX_FILE_BYTES = 2 * 10**9
"""A file is assembled in memory, so this also bounds what a conversion holds."""


def require_absent(output: Path) -> None:
    if output.exists() or output.is_symlink():
        raise UserError(f"{output} already exists; remove it, or name a new directory")


@contextmanager
def staged(output: Path) -> Iterator[Path]:
    """A hidden directory beside `output`, renamed to it on success and removed otherwise."""
    staging = output.with_name(f".{output.name}.partial-{uuid.uuid4().hex[:8]}")
    try:
        staging.mkdir(parents=True)
        yield staging
        require_absent(output)
        staging.rename(output)
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"Cannot write {output} ({error}); check the free space and permissions there"
        ) from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def write_json(path: Path, values: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n")


def write_weights(
    directory: Path, tensors: Iterable[tuple[str, Tensor]], stem: str, for_transformers: bool
) -> None:
    """Writes one file or a numbered series, with the metadata and index that transformers wants."""
    names_by_file: dict[Path, list[str]] = {}
    total_bytes = 0
    for batch in _batches(tensors):
        path = directory / f"{len(names_by_file)}.part"
        save_file(batch, path, {"format": "pt"} if for_transformers else None)
        path.chmod(directory.stat().st_mode & 0o666)  # The library ignores the umask.
        names_by_file[path] = list(batch)
        total_bytes += sum(tensor.nbytes for tensor in batch.values())

    count = len(names_by_file)
    weight_map: dict[str, str] = {}
    for number, (path, names) in enumerate(names_by_file.items(), start=1):
        file_name = shard_name(stem, number, count) if count > 1 else f"{stem}.safetensors"
        path.rename(directory / file_name)
        weight_map |= dict.fromkeys(names, file_name)
    if for_transformers and count > 1:
        index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
        write_json(directory / f"{stem}.safetensors.index.json", index)


def _batches(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    """Each batch is emptied when the next is asked for."""
    batch: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if batch and size + tensor.nbytes > MAX_FILE_BYTES:
            yield batch
            batch.clear()
            size = 0
        batch[name] = tensor.contiguous()
        size += tensor.nbytes
    yield batch
