"""The keys that name the files: each is a digest of all that decides its file's bits.

Clients choose the tokens, so the hash must resist collisions. A block's key is SHA-256 of the key
before it and its own tokens, and so covers the whole prefix.
"""

import platform
import sys
from array import array
from collections.abc import Mapping, Sequence
from hashlib import sha256

import torch

from text_generation_server.runner.model import ServedModel
from text_generation_server.utils.code_version import code_version


def extend(key: bytes, facts: Sequence[object]) -> bytes:
    return sha256(key + repr(facts).encode()).digest()


def of_files(fingerprints: Mapping[str, str]) -> str:
    """The config, weights and adapters that a shard has read. Token ids need no tokenizer."""
    return extend(
        b"", sorted(part for part in fingerprints.items() if part[0] != "tokenizer")
    ).hex()


def of_model(model: ServedModel, file_digests: Sequence[str]) -> bytes:
    """`file_digests` has one for each shard, since a layer's input depends on all their weights."""
    backend = model.backend
    facts = [
        file_digests,
        backend.group.rank,
        [adapter.name for adapter in model.adapters],
        type(model).__name__,
        dict(model.caches.specs),
        dict(model.caches.states),
        backend.dtype,
        backend.kv_cache_dtype,
        backend.block_size,
        backend.instruction_set,
        code_version(),
        # RoPE's tables come from torch's kernels and from the C library's sine.
        torch.backends.cpu.get_cpu_capability(),
        platform.libc_ver(),
        sys.byteorder,
    ]
    return extend(b"", facts)


def of_blocks(root: bytes, adapter: int, token_ids: Sequence[int], block_size: int) -> list[str]:
    """A key for each whole block."""
    key, tokens, found = extend(root, [adapter]), array("I", token_ids), []
    for end in range(block_size, len(tokens) + 1, block_size):
        key = sha256(key + tokens[end - block_size : end].tobytes()).digest()
        found.append(key.hex())
    return found
