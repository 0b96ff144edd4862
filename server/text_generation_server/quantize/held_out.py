"""Scores a finished checkpoint on text that its calibration has not seen."""

from importlib.resources import files
from pathlib import Path

import torch
from torch import Tensor

from text_generation_server.checkpoint import Checkpoint
from text_generation_server.quantize.evaluate import Predictions, predict, score
from text_generation_server.quantize.layerwise import LayerwiseModel
from text_generation_server.quantize.text import Tokenizer, pack_windows

WINDOWS = 4
"""For each text."""
_LENGTH = 256


class HeldOut:
    """Constructing one runs the original, and so refuses one that the server would refuse."""

    def __init__(self, original: LayerwiseModel, tokenizer: Tokenizer, from_file: Tensor) -> None:
        length = min(_LENGTH, original.length)
        self._texts = {"built-in prose, code, advice and French": _built_in(tokenizer, length)}
        if len(from_file):
            self._texts["the calibration file"] = from_file[:, :length]
        self._token_ids = torch.cat(list(self._texts.values()))
        self._original, self._device = original, original.device.type
        self._hidden_states = self._predict(original.checkpoint).hidden_states

    def report(self, written: Path) -> list[str]:
        """A line for each text."""
        quantized, head = self._predict(Checkpoint.open(str(written))), self._original.head()
        lines, stop = [], 0
        for name, token_ids in self._texts.items():
            own = slice(stop, stop := stop + len(token_ids))
            result = score(
                Predictions(token_ids, quantized.hidden_states[own], quantized.head),
                Predictions(token_ids, self._hidden_states[own], head),
            ).comparison
            assert result is not None
            lines.append(
                f"On {token_ids.numel():,} held-out tokens of {name}, the mean KL divergence from "
                f"the original is {result.divergence:.4f}, and {1 - result.agreement:.1%} of the "
                "top tokens differ"
            )
        return lines

    def _predict(self, checkpoint: Checkpoint) -> Predictions:
        model = LayerwiseModel(checkpoint, self._token_ids.shape[1], self._device)
        return predict([model], self._token_ids)[0]


def _built_in(tokenizer: Tokenizer, length: int) -> Tensor:
    """Windows that are spread evenly over the text, whose parts are of different kinds."""
    text = files(__package__).joinpath("held_out.txt").read_text(encoding="utf-8")
    token_ids = tokenizer.encode(text)
    count = min(WINDOWS, len(token_ids) // length)
    starts = (index * len(token_ids) // count for index in range(count))
    return torch.cat([pack_windows(tokenizer, token_ids[at:], 1, length) for at in starts])
