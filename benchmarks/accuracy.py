"""What the fast path costs: its KL divergence from float32 on the same weights.

For a GGUF file that is its twin in transformers, and for other formats `--dtype float32`.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import models, twin
from benchmarks.cache import cached
from benchmarks.commands import BenchmarkError
from benchmarks.models import GGUF_FORMATS, Format, Model
from benchmarks.results import Divergence
from text_generation_server.backends import BackendOptions, create_backend
from text_generation_server.backends.base import HostBackend
from text_generation_server.backends.specs import Batch, Span
from text_generation_server.checkpoint import Checkpoint
from text_generation_server.runner.model import Model as LoadedModel

_WINDOW_TOKENS = 512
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
    try:
        content = text.read_text(encoding="utf-8")
    except UnicodeDecodeError as error:
        raise BenchmarkError(f"{text} is not UTF-8 text: {error}") from None
    tokenizer = AutoTokenizer.from_pretrained(models.dense_checkpoint(Model.SMALL))
    ids = tokenizer.encode(content, truncation=True, max_length=_WINDOWS * _WINDOW_TOKENS)
    if len(ids) < _WINDOW_TOKENS:
        raise BenchmarkError(f"{text} has {len(ids)} tokens; give it {_WINDOW_TOKENS} or more")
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
        exact = _log_probabilities(checkpoint, "float32", windows, threads)
    fast = _log_probabilities(checkpoint, None, windows, threads)
    nats = torch.cat([(p.exp() * (p - q)).sum(dim=-1) for p, q in zip(exact, fast, strict=True)])
    return Divergence(model, format_, len(nats), nats.mean().item())


def _log_probabilities(
    checkpoint: Path, dtype: str | None, windows: Sequence[list[int]], threads: int
) -> Iterator[torch.Tensor]:
    backend = create_backend(BackendOptions("cpu", dtype, threads))
    assert isinstance(backend, HostBackend)
    model = LoadedModel(Checkpoint.open(str(checkpoint)), backend)
    blocks = list(range(_WINDOW_TOKENS // backend.block_size + 1))
    caches = model.caches.allocate(len(blocks))
    forward = backend.compile(partial(model.forward, caches), _WINDOW_TOKENS, _WINDOW_TOKENS)
    for ids in windows:
        batch = Batch(ids, [Span(0, len(ids), blocks)], logits_indices=list(range(len(ids))))
        yield forward(batch).log_softmax(dim=-1)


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
