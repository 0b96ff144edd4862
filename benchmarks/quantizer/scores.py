"""Scores a model's quantized copies, and keeps the results so that separate runs add up."""

import json
from functools import partial
from pathlib import Path
from typing import NamedTuple

from safetensors.torch import load_file, save_file
from torch import Tensor

from benchmarks import cache
from benchmarks.quantizer.checkpoints import Checkpoints, Cost, ggml_types
from benchmarks.quantizer.digests import digest
from benchmarks.quantizer.rows import RECIPES, Row
from benchmarks.quantizer.texts import Kind
from text_generation_server.checkpoint import Checkpoint
from text_generation_server.inspection.sizes import weight_sizes
from text_generation_server.quantize.evaluate import Comparison, Predictions, predict, score
from text_generation_server.quantize.layerwise import LayerwiseModel


class Result(NamedTuple):
    bits_per_weight: float
    """Of the decoder's matrices, with their scales."""
    comparisons: dict[Kind, Comparison]
    cost: Cost | None
    """None for llama.cpp's rows."""
    ggml_types: dict[str, float]
    """Empty for our rows."""


class Scorer:
    """Every copy gets the same token ids, so a GGUF file's own tokenizer plays no part."""

    def __init__(self, checkpoints: Checkpoints, windows: Tensor) -> None:
        """`windows` has the shape [kinds, windows, length]."""
        self._checkpoints, self._windows = checkpoints, windows
        self._key = digest(windows.tolist())

    def measure(self, row: Row) -> None:
        cache.cached(self._name(row), partial(self._write_result, row))

    def results(self) -> dict[Row, Result]:
        """What any run has measured with this source, calibration file and text."""
        paths = {row: cache.root() / self._name(row) for row in Row}
        return {row: _read_result(path) for row, path in paths.items() if path.exists()}

    def _name(self, row: Row) -> str:
        return f"{self._checkpoints.name(row)}-{self._key}.json"

    def _write_result(self, row: Row, output: Path) -> None:
        path = self._checkpoints.quantized(row)
        original, model = self._original(), self._open(path)
        pairs = zip(self._by_kind(self._predict(model)), self._by_kind(original), strict=True)
        result = [
            weight_sizes(model.checkpoint).bits_per_weight,
            {kind: score(*pair).comparison for kind, pair in zip(Kind, pairs, strict=True)},
            self._checkpoints.cost(row) if row in RECIPES else None,
            {} if row in RECIPES else ggml_types(path),
        ]
        output.write_text(json.dumps(dict(zip(Result._fields, result, strict=True))))

    def _original(self) -> Predictions:
        """The original's blocks run once for these windows, and only its head runs for each row."""
        model = self._open(self._checkpoints.original())

        def write(output: Path) -> None:
            save_file({"hidden_states": self._predict(model).hidden_states}, output)

        name = f"quantizer/{self._checkpoints.size}/original-{self._key}.safetensors"
        hidden_states = load_file(cache.cached(name, write))["hidden_states"].to(model.device)
        return Predictions(self._windows.flatten(0, 1), hidden_states, model.head())

    def _open(self, path: Path) -> LayerwiseModel:
        return LayerwiseModel(Checkpoint.open(str(path)), self._windows.shape[-1], None)

    def _predict(self, model: LayerwiseModel) -> Predictions:
        return predict([model], self._windows.flatten(0, 1))[0]

    def _by_kind(self, whole: Predictions) -> list[Predictions]:
        parts = zip(self._windows, whole.hidden_states.chunk(len(Kind)), strict=True)
        return [Predictions(token_ids, states, whole.head) for token_ids, states in parts]


def _read_result(path: Path) -> Result:
    saved = Result(**json.loads(path.read_text()))
    return saved._replace(
        comparisons={kind: Comparison(*saved.comparisons[kind]) for kind in Kind},
        cost=saved.cost and Cost(*saved.cost),
    )
