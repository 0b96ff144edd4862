"""Writes the output directory atomically, and keeps unfinished work for a resumed run."""

import fcntl
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from loguru import logger
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from text_generation_server.checkpoint import Config, files
from text_generation_server.utils.errors import UserError

MAX_FILE_BYTES = 2 * 10**9
"""A file is assembled in memory, so this also bounds what a conversion holds."""


def check_output(output: Path, overwrite: bool) -> None:
    if not (output.exists() or output.is_symlink()):
        return
    if not overwrite:
        raise UserError(f"{output} already exists; name a new directory, or pass --overwrite")
    config = output / files.CONFIG
    is_quantized = config.is_file() and "quantization_config" in Config.read(config)
    if output.is_symlink() or not output.is_dir() or (not is_quantized and any(output.iterdir())):
        raise UserError(
            f"{output} is not the directory of a quantized checkpoint, so --overwrite leaves it "
            "alone; name another"
        )


class Workspace:
    """A hidden directory beside the output. Files appear in it atomically, so a run can resume."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.checkpoint = directory / "checkpoint"
        """This directory is renamed to the output at the end."""

    def begin(self, job: str) -> None:
        """Keeps what an earlier run left only if it had the same `job`."""
        path = self.directory / "job"
        if not (path.is_file() and path.read_text() == job):
            if path.is_file():
                logger.warning(
                    "An interrupted run had another model, text or options; starting anew"
                )
            for entry in self.directory.iterdir():
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
            self.save(path.name, lambda unfinished: unfinished.write_text(job))
        for leftover in (self.checkpoint, self.directory / "replaced"):
            shutil.rmtree(leftover, ignore_errors=True)
        self.checkpoint.mkdir()

    def save(self, name: str, write: Callable[[Path], object]) -> None:
        unfinished = self.directory / "unfinished"
        write(unfinished)
        _flush(unfinished)
        unfinished.rename(self.directory / name)

    def save_tensors(self, name: str, tensors: Mapping[str, Tensor]) -> None:
        whole = {key: tensor.contiguous() for key, tensor in tensors.items()}
        self.save(name, lambda path: save_file(whole, path))


@contextmanager
def staged(output: Path, overwrite: bool, job: str | None) -> Iterator[Workspace]:
    """Renames the workspace's checkpoint to `output` on success.

    With a `job`, which identifies the inputs, the workspace is kept after a failure.
    """
    directory = output.with_name(f".{output.name}.partial")
    try:
        with _locked(directory, output):
            workspace, keep = Workspace(directory), job is not None
            try:
                workspace.begin(job or "")
                yield workspace
                _publish(workspace, output, overwrite)
                keep = False
            finally:
                if keep:
                    logger.info(f"The work so far is in {directory}; the same command resumes it")
                else:
                    shutil.rmtree(directory, ignore_errors=True)
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"Cannot write {output} ({error}); check the free space and permissions there"
        ) from error


@contextmanager
def _locked(directory: Path, output: Path) -> Iterator[None]:
    directory.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise UserError(
                f"Another process is writing {output}; wait, or name another"
            ) from error
        yield
    finally:
        os.close(descriptor)


def _publish(workspace: Workspace, output: Path, overwrite: bool) -> None:
    for path in filter(Path.is_file, workspace.checkpoint.rglob("*")):
        _flush(path)
    check_output(output, overwrite)
    if output.exists():
        output.rename(workspace.directory / "replaced")
    workspace.checkpoint.rename(output)


def _flush(path: Path) -> None:
    """fsync before a rename, so that a power cut cannot leave an empty file."""
    with path.open("rb") as file:
        os.fsync(file.fileno())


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
        file_name = files.shard_name(stem, number, count) if count > 1 else f"{stem}.safetensors"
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
