"""Embedding throughput on texts of mixed lengths, beside that of sentence-transformers."""

import json
import random
import time
from base64 import b64decode
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pydoc_data.topics import topics
from statistics import median
from urllib.request import Request, urlopen

import numpy as np
from numpy.typing import NDArray

from benchmarks import servers
from benchmarks.commands import progress
from benchmarks.results import EmbeddingSpeed
from benchmarks.turns import wait_until_idle

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = 1024

_CLIENTS, _TEXTS_PER_REQUEST = 4, 32
_PEER_BATCH_SIZES = (8, 16, 32)
"""The last is its default. It sorts all texts by length first, so smaller batches pad less."""
_LEAST_WORDS = 3

Vectors = NDArray[np.float32]


def measure_embeddings(threads: int, rounds: int) -> EmbeddingSpeed:
    import torch  # These two are slow to import.
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(threads)
    peer, texts = SentenceTransformer(MODEL, device="cpu"), paragraphs(TEXTS)
    flags = ["--backend", "cpu", "--threads", str(threads), "--auto-truncate"]
    with servers.embedder(MODEL, flags) as server:
        engines: dict[int | None, Callable[[list[str]], Vectors]] = {
            size: partial(peer.encode, batch_size=size) for size in _PEER_BATCH_SIZES
        }
        engines[None] = partial(_embed_over_http, server.url)
        rates: dict[int | None, list[float]] = {size: [] for size in engines}
        vectors = {size: embed(texts[:_TEXTS_PER_REQUEST]) for size, embed in engines.items()}
        for _ in range(rounds):
            for size, embed in engines.items():
                wait_until_idle(server)
                started = time.perf_counter()
                vectors[size] = embed(texts)
                rates[size].append(len(texts) / (time.perf_counter() - started))
                name = f"sentence-transformers in batches of {size}" if size else "Shardline"
                progress.print(f"  embeddings, {name}: {rates[size][-1]:.1f} texts/s")
    best = max(_PEER_BATCH_SIZES, key=lambda size: median(rates[size]))
    cosines = (vectors[None] * vectors[best]).sum(axis=1)  # Both have unit length.
    default = rates[_PEER_BATCH_SIZES[-1]]
    return EmbeddingSpeed(MODEL, rates[None], rates[best], best, default, float(cosines.min()))


def paragraphs(count: int) -> list[str]:
    """A sample of the language reference that comes with Python, from headings to long passages."""
    blocks = (block.split() for topic in topics.values() for block in topic.split("\n\n"))
    distinct = sorted({" ".join(words) for words in blocks if len(words) >= _LEAST_WORDS})
    return random.Random(0).sample(distinct, count)


def _embed_over_http(url: str, texts: Sequence[str]) -> Vectors:
    """A few clients send the texts in their own order, and ask for base64 as OpenAI's SDK does."""

    def post(start: int) -> list[bytes]:
        body = {"input": texts[start : start + _TEXTS_PER_REQUEST], "encoding_format": "base64"}
        headers = {"Content-Type": "application/json"}
        with urlopen(Request(f"{url}/v1/embeddings", json.dumps(body).encode(), headers)) as reply:
            return [b64decode(entry["embedding"]) for entry in json.load(reply)["data"]]

    with ThreadPoolExecutor(_CLIENTS) as clients:
        replies = clients.map(post, range(0, len(texts), _TEXTS_PER_REQUEST))
        return np.stack([np.frombuffer(vector, "<f4") for reply in replies for vector in reply])
