"""The windows that a model is calibrated on: from the user's file, its own text, or both."""

import torch
from loguru import logger
from torch import Tensor

from text_generation_server.quantize import held_out
from text_generation_server.quantize.layerwise import LayerwiseModel
from text_generation_server.quantize.options import Calibration
from text_generation_server.quantize.own_text import own_windows
from text_generation_server.quantize.text import Tokenizer, calibration_windows


class CalibrationText:
    """Constructing one reads the file. The model writes its own text only in `windows`."""

    def __init__(
        self, model: LayerwiseModel, tokenizer: Tokenizer, calibration: Calibration
    ) -> None:
        self._model, self._tokenizer, self._seed = model, tokenizer, calibration.seed
        count, windows = calibration.file_windows, torch.empty(0, model.length, dtype=torch.long)
        if calibration.file is not None:
            windows = calibration_windows(
                tokenizer, calibration.file, count, model.length, self._seed, held_out.WINDOWS
            )
        self._own_count = calibration.own_windows
        self.from_file, self.held_out = windows[:count], windows[count:]
        """Token ids [windows, length]. Some more of the file are held out, if it has enough."""

    def windows(self) -> Tensor:
        """The file's windows are spread evenly among the model's.

        The gradients and the measurement take only the first windows, and need the same mix.
        """
        count, own_count = len(self.from_file), self._own_count
        if not own_count:
            return self.from_file
        logger.info(f"The model writes {own_count} of the {count + own_count} calibration windows")
        own = own_windows(self._model, self._tokenizer, own_count, self._seed)
        turns = torch.cat([torch.arange(count) * own_count, torch.arange(own_count) * count])
        return torch.cat([self.from_file, own])[turns.argsort(stable=True)]
