"""How well a model predicts a text, and how far it is from another, in float32."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from text_generation_server.checkpoint import Checkpoint
from text_generation_server.quantize.layerwise import LayerwiseModel
from text_generation_server.quantize.sublayers import Head
from text_generation_server.quantize.text import Tokenizer, leading_text, too_short
from text_generation_server.utils.errors import UserError
from text_generation_server.utils.progress import Progress

_LOGIT_ROWS = 128
"""Logits are computed for this many positions at a time."""
_LONGEST_TOKEN = 64
"""A bound on the mean characters per token, which limits how much text is tokenized."""


class Comparison(NamedTuple):
    original_perplexity: float
    divergence: float
    """The mean over all positions of KL(original, model), in nats."""
    standard_error: float | None
    """The divergence's standard error across windows."""
    agreement: float


class Scores(NamedTuple):
    perplexity: float
    comparison: Comparison | None

    def __str__(self) -> str:
        lines = {"Perplexity": f"{self.perplexity:.2f}"}
        if self.comparison:
            perplexity, divergence, error, agreement = self.comparison
            spread = "" if error is None else f" (standard error {error:.4f})"
            lines["Original's perplexity"] = f"{perplexity:.2f}"
            lines["Mean KL divergence"] = f"{divergence:.4f}{spread}"
            lines["Top-1 agreement"] = f"{agreement:.2%}"
        return "\n".join(f"{name + ':':<23}{value}" for name, value in lines.items())


class Predictions(NamedTuple):
    """A model's next-token distributions, kept as the head's inputs, which are far smaller."""

    token_ids: Tensor
    """[windows, length]"""
    hidden_states: Tensor
    """[windows, length, hidden size]: the last block's outputs, before the final norm."""
    head: Head

    def log_probabilities(self) -> Iterator[Tensor]:
        """Yields `_LOGIT_ROWS` positions at a time, window after window."""
        for rows in torch.split(self.hidden_states.flatten(0, 1), _LOGIT_ROWS):
            yield self.head(rows).log_softmax(dim=-1)


def evaluate(
    checkpoint: Checkpoint,
    original: Checkpoint | None,
    path: Path,
    samples: int,
    length: int | None = None,
    device: str | None = None,
) -> Scores:
    """Scores the text's first `samples` windows, which get no special tokens."""
    models = [LayerwiseModel(checkpoint, length, device)]
    token_ids = _first_windows(models[0], path, samples)
    if original is not None:
        models.append(other := LayerwiseModel(original, models[0].length, device))
        if other.vocab_size != models[0].vocab_size or not token_ids.equal(
            _first_windows(other, path, samples)
        ):
            raise UserError(
                "The two models have different vocabularies; give --against the model's original"
            )
    return score(*predict(models, token_ids))


def predict(models: Sequence[LayerwiseModel], token_ids: Tensor) -> list[Predictions]:
    """Runs each model in turn on `token_ids` [windows, length]."""
    progress = Progress("Evaluating", sum(model.layer_count for model in models))
    predictions = []
    for model in models:
        windows = model.embed(token_ids)
        for layer in range(model.layer_count):
            windows = model.run_block(layer, windows)
            progress.advance(1)
        hidden_states = torch.cat([x.total for x in windows])
        predictions.append(Predictions(token_ids, hidden_states, model.head()))
        model.checkpoint.check_all_read()
    return predictions


def score(model: Predictions, original: Predictions | None = None) -> Scores:
    """Scores a model's predictions, against the original's for the same tokens if given."""
    token_ids, samples = model.token_ids, len(model.token_ids)
    streams = [each.log_probabilities() for each in (model, original) if each is not None]
    following = token_ids.roll(-1, dims=1).flatten().to(model.hidden_states.device)

    likelihoods, divergences, agreements = [], [], []
    for tokens, *predictions in zip(torch.split(following, _LOGIT_ROWS), *streams, strict=True):
        likelihoods.append(torch.cat([each.gather(1, tokens[:, None]) for each in predictions], 1))
        ours, theirs = predictions[0], predictions[-1]
        divergences.append((theirs.exp() * (theirs - ours)).sum(1))
        agreements.append(ours.argmax(1) == theirs.argmax(1))
    # Nothing follows a window's last position.
    means = torch.cat(likelihoods).view(*token_ids.shape, -1)[:, :-1].double().mean((0, 1))
    if not means.isfinite().all():
        raise UserError("The logits are not finite; check the weights")
    perplexities = (-means).exp().tolist()
    if original is None:
        return Scores(perplexities[0], None)
    by_window = torch.cat(divergences).view(samples, -1).double().mean(1)
    error = float(by_window.std()) / math.sqrt(samples) if samples > 1 else None
    agreement = float(torch.cat(agreements).double().mean())
    comparison = Comparison(perplexities[1], float(by_window.mean()), error, agreement)
    return Scores(perplexities[0], comparison)


def _first_windows(model: LayerwiseModel, path: Path, samples: int) -> Tensor:
    tokenizer = Tokenizer(model.checkpoint.directory, model.vocab_size)
    text = leading_text(tokenizer, path, samples * model.length * _LONGEST_TOKEN)
    token_ids = tokenizer.encode(text)
    if len(token_ids) < samples * model.length:
        raise too_short(path, len(token_ids), samples, model.length)
    return torch.tensor(token_ids[: samples * model.length]).view(samples, -1)
