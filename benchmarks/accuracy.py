"""What the fast path costs: its KL divergence from float32 on the same weights.

For a GGUF file that is its twin in transformers, and for other formats `--dtype float32`.
"""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import models, texts, twin
from benchmarks.cache import cached
from benchmarks.commands import progress
from benchmarks.models import GGUF_FORMATS, Format, Model
from benchmarks.results import CacheDivergence, Divergence
from text_generation_server.backends import BackendOptions, create_backend
from text_generation_server.backends.base import HostBackend
from text_generation_server.backends.specs import Batch, Span
from text_generation_server.checkpoint import Checkpoint
from text_generation_server.runner.model import Model as LoadedModel

_WINDOW_TOKENS = 512
_STEP_TOKENS = 512
_WINDOWS = 4
_LARGE_MODEL_WINDOWS = 1

_OPENINGS = [
    "The history of the printing press begins",
    "Photosynthesis is the process by which",
    "It was nearly midnight when the train",
    "To bake a loaf of bread at home,",
    "def merge_sorted(left, right):",
    "The central bank said on Tuesday that",
    "A prime number is",
    "The river rises in the mountains and",
]


def load_windows(text: Path | None) -> list[list[int]]:
    """The first few windows of the text's tokens. By default the dense model writes the text."""
    text = text or cached(f"texts/{Model.SMALL}.txt", _write_sampled_text)
    ids = texts.token_ids(text, at_least=_WINDOW_TOKENS)[: _WINDOWS * _WINDOW_TOKENS]
    return [ids[start : start + _WINDOW_TOKENS] for start in range(0, len(ids), _WINDOW_TOKENS)]


def kl_divergence(
    model: Model, format_: Format, windows: Sequence[list[int]], threads: int
) -> Divergence:
    """The mean over all positions."""
    checkpoint = models.checkpoint(model, format_)
    if model is not Model.SMALL:
        windows = windows[:_LARGE_MODEL_WINDOWS]
    if format_ in GGUF_FORMATS:
        torch.set_num_threads(threads)  # An earlier backend has left it at 1.
        exact = twin.log_probabilities(checkpoint, models.dense_checkpoint(model), windows)
    else:
        exact = _log_probabilities(checkpoint, BackendOptions("cpu", "float32", threads), windows)
    fast = _log_probabilities(checkpoint, BackendOptions("cpu", None, threads), windows)
    return Divergence(model, format_, sum(map(len, windows)), _mean_divergence(exact, fast))


def cache_divergences(
    model: Model, format_: Format, ids: list[int], dtypes: Sequence[str], threads: int
) -> tuple[Divergence, list[CacheDivergence]]:
    """Of the default path over one long context, and of each quantized KV cache.

    Attention reads every key and value from the cache, those of its own step included. Any change
    to them rounds later activations differently, so a run differs from the float16 cache's by that
    noise too. What a cache adds is therefore judged by the distance of both from float32.
    """

    def run(dtype: str | None = None, cache: str | None = None) -> list[torch.Tensor]:
        progress.print(f"Scoring {len(ids)} tokens with a cache of {cache or dtype or 'float16'}")
        options = BackendOptions("cpu", dtype, threads, kv_cache_dtype=cache)
        return list(_log_probabilities(models.checkpoint(model, format_), options, [ids]))

    exact, usual = run("float32"), run()
    base = _mean_divergence(exact, usual)
    caches = []
    for dtype in dtypes:
        quantized = run(cache=dtype)
        added, direct = (
            _mean_divergence(exact, quantized) - base,
            _mean_divergence(usual, quantized),
        )
        caches.append(CacheDivergence(model, format_, dtype, len(ids), added, direct))
    return Divergence(model, format_, len(ids), base), caches


def _mean_divergence(exact: Iterable[torch.Tensor], other: Iterable[torch.Tensor]) -> float:
    nats = [(p.exp() * (p - q)).sum(dim=-1) for p, q in zip(exact, other, strict=True)]
    return torch.cat(nats).mean().item()


def _log_probabilities(
    checkpoint: Path, options: BackendOptions, windows: Sequence[list[int]]
) -> Iterator[torch.Tensor]:
    """Yields those of each step, as [tokens, vocabulary]. Each window is a context of its own."""
    backend = create_backend(options)
    assert isinstance(backend, HostBackend)
    model = LoadedModel(Checkpoint.open(str(checkpoint)), backend)
    blocks = list(range(model.caches.blocks_for(max(map(len, windows)))))
    forward = model.compile(model.caches.allocate(len(blocks)), _STEP_TOKENS, _STEP_TOKENS)
    for window in windows:
        for start in range(0, len(window), _STEP_TOKENS):
            ids = window[start : start + _STEP_TOKENS]
            spans = [Span(start, start + len(ids), blocks)]
            yield forward(Batch(ids, spans, logits_indices=list(range(len(ids))))).log_softmax(-1)


def _write_sampled_text(output: Path) -> None:
    dense = models.dense_checkpoint(Model.SMALL)
    tokenizer = AutoTokenizer.from_pretrained(dense, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(dense, dtype=torch.float32)
    length = _WINDOWS * _WINDOW_TOKENS // len(_OPENINGS)
    torch.manual_seed(0)
    sequences = model.generate(
        **tokenizer(_OPENINGS, padding=True, return_tensors="pt"),
        do_sample=True,
        min_new_tokens=length,
        max_new_tokens=length,
    )
    passages = tokenizer.batch_decode(sequences, skip_special_tokens=True)
    output.write_text("\n\n".join(passages), encoding="utf-8")
