"""Digests of what a shard has loaded, which tell whether two shards give the same answers.

The router compares a restarted shard's with those of the first start, and nodes compare theirs with
each other. They depend on contents alone, never on paths or times. They guard against accidents,
not forgery, so the hash is a fast one. Any release may change them.
"""

import json
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

from xxhash import xxh3_64

from text_generation_server.checkpoint import files, tokenizer
from text_generation_server.checkpoint.lora.adapter import Adapter
from text_generation_server.checkpoint.storage import RecordedFile, WeightsFile
from text_generation_server.checkpoint.weights import Checkpoint
from text_generation_server.utils.errors import UserError


class Fingerprints:
    """Construct this before loading anything. The keys of its results appear in error messages."""

    def __init__(
        self, checkpoint: Checkpoint, adapters: Sequence[Adapter], with_tokenizer: bool
    ) -> None:
        self._checkpoint, self._adapters = checkpoint, adapters
        of_adapters = [file for adapter in adapters for file in adapter.recorded_files]
        self._files = checkpoint.recorded_files + of_adapters
        self._tokenizer = _of_tokenizer(checkpoint.directory) if with_tokenizer else None

    def of_whole_model(self) -> dict[str, str]:
        """Digests that are equal on all ranks with the same files. Call it before loading.

        This reads every tensor, unless the weight cache has their digests. It leaves out the
        tokenizer, which only rank 0 needs.
        """
        checkpoint = self._checkpoint
        checkpoint.fact(("every tensor",), partial(_read_all, checkpoint.recorded_files))
        for adapter in self._adapters:
            _read_all(adapter.recorded_files)
        return self._of_reads()

    def of_loaded(self) -> dict[str, str]:
        """Digests of what this rank has read. Raises if a file changed during the load."""
        changed = [str(file.path) for file in self._files if file.has_changed()]
        found = self._of_reads()
        if self._tokenizer is not None:
            found["tokenizer"] = self._tokenizer
            if _of_tokenizer(self._checkpoint.directory) != self._tokenizer:
                changed.append(f"the tokenizer's files in {self._checkpoint.directory}")
        if changed:
            raise UserError(
                f"Files changed on disk while the model was loading: {files.some_of(changed)}; "
                "start the server again once they are complete"
            )
        return found

    def _of_reads(self) -> dict[str, str]:
        checkpoint = self._checkpoint
        found = {
            "config": of_json([checkpoint.config.values, checkpoint.quantization_settings]),
            "weights": of_tensors(checkpoint.recorded_files),
        }
        for adapter in self._adapters:
            tensors = of_tensors(adapter.recorded_files)
            found[f"adapter {adapter.name}"] = of_json([adapter.scales, tensors])
        return found


def _read_all(recorded: Iterable[RecordedFile[WeightsFile]]) -> None:
    for file in recorded:
        for header in file.headers():
            file.load(header.stored_name)


def of_json(values: object) -> str:
    return xxh3_64(json.dumps(values, sort_keys=True).encode()).hexdigest()


def of_tensors(recorded: Iterable[RecordedFile[WeightsFile]]) -> str:
    """The digest depends neither on the order of reads nor on which file holds a tensor."""
    digests = sorted({digest for file in recorded for digest in file.digests})
    return xxh3_64(b"".join(digests)).hexdigest()


def _of_tokenizer(directory: Path) -> str:
    """Hashes the vocabulary, the chat templates and the generation settings."""
    contents = dict(tokenizer.read_sources(directory))
    for name in files.text_files(files.list_names(directory)) - {files.TOKENIZER}:
        try:
            contents[name] = (directory / name).read_bytes()
        except OSError as error:
            raise UserError(f"Cannot read {directory / name}: {error.strerror}") from error
    return of_json({name: xxh3_64(content).hexdigest() for name, content in contents.items()})
