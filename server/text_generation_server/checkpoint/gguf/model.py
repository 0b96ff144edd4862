"""A GGUF model as an ordinary checkpoint: a config, and tensors by name."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from loguru import logger

from text_generation_server.checkpoint.config import Config
from text_generation_server.checkpoint.gguf import (
    mtp_naming,
    naming,
    recurrent_naming,
    rope,
    settings,
)
from text_generation_server.checkpoint.gguf.file import GgufFile
from text_generation_server.checkpoint.gguf.header import TensorInfo
from text_generation_server.checkpoint.gguf.selection import FORMAT
from text_generation_server.checkpoint.storage import RecordedFile
from text_generation_server.checkpoint.tensors import TensorFiles
from text_generation_server.utils.errors import UserError

_TABLE, _HEAD = "token_embd.weight", "output.weight"
_MAX_FACTORS = 2048


class GgufModel:
    """Constructing one reads only the headers and RoPE's factors, and checks them."""

    def __init__(self, parts: Sequence[Path | GgufFile]) -> None:
        """`parts` are the files of a split model in order, or just one. A path is a local file."""
        opened = [
            RecordedFile(part, GgufFile) if isinstance(part, Path) else part for part in parts
        ]
        files = [each.file if isinstance(each, RecordedFile) else each for each in opened]
        _check_split(files)
        self.first_file, origin = files[0], str(files[0].path)
        stored = {name: info for file in files for name, info in file.header.tensors.items()}
        factors = {
            name: _read_factors(file, file.header.tensors[name])
            for file in files
            for name in rope.FACTOR_TENSORS
            if name in file.header.tensors
        }
        shapes = {name: info.shape for name, info in stored.items()}
        found = settings.translate(files[0].header.metadata, factors, shapes, origin)
        names = recurrent_naming if found.architecture.is_recurrent else naming
        self.tensors = TensorFiles(
            opened, split=partial(mtp_naming.translate, names.translate, found)
        )
        self.config = Config(found.config | _from_tensors(stored, origin), origin)
        if any(name.endswith(naming.CALIBRATION_SCALES) for name in stored):
            logger.info(f"The scales for activations in {origin} are not needed, and are left out")


def _check_split(files: Sequence[GgufFile]) -> None:
    total = sum(len(file.header.tensors) for file in files)
    for number, file in enumerate(files):
        metadata = file.header.metadata
        # llama.cpp's tool leaves a count of 0 in a file that it has merged.
        count, index = metadata.get("split.count") or 1, metadata.get("split.no", 0)
        if type(count) is not int or type(index) is not int:
            raise file.damaged("`split.count` or `split.no` is not a number")
        if (index, count) != (number, len(files)):
            raise UserError(
                f"{file.path} is part {index + 1} of {count}, but is named as part {number + 1} of "
                f"{len(files)}; restore the names, which end like -00001-of-{count:05}.gguf"
            )
        if count > 1 and metadata.get("split.tensors.count") != total:
            raise UserError(
                f"`split.tensors.count` in {file.path} is not {total}, the number of tensors in "
                "all the parts; they may be from different models, so fetch them again"
            )


def _read_factors(file: GgufFile, info: TensorInfo) -> list[float]:
    if info.type.name != "F32" or len(info.shape) != 1 or info.shape[0] > _MAX_FACTORS:
        raise file.damaged(f"{info.name} is not a short list of F32 values")
    factors: list[float] = np.frombuffer(
        file.read(info.offset, info.offset + info.nbytes), "<f4"
    ).tolist()
    return factors


def _from_tensors(stored: Mapping[str, TensorInfo], origin: str) -> dict[str, Any]:
    """The table may have fewer rows than there are tokens, as Gemma 3's does."""
    if _TABLE not in stored:
        raise UserError(f"{origin} has no {_TABLE}; name a file that has a model's weights")
    values = {"vocab_size": stored[_TABLE].shape[0], "tie_word_embeddings": _HEAD not in stored}
    if all(info.type.is_dense for info in stored.values()):
        return values
    return values | {"quantization_config": {"quant_method": FORMAT}}
