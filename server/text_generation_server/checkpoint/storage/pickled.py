"""Reads `torch.save` files with `weights_only`, which builds only tensors and runs no code."""

import pickle
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path

import torch
from loguru import logger
from torch import Tensor

from text_generation_server.checkpoint.slicing import Index
from text_generation_server.checkpoint.storage.base import Header, WeightsFile, copy_part
from text_generation_server.utils.errors import UserError

_DTYPE_PREFIXES = {"float": "F", "bfloat": "BF", "int": "I", "uint": "U"}
_REFUSED_GLOBAL = re.compile(r"GLOBAL (\S+)")


class PickledFile(WeightsFile):
    """The file is mapped, so a tensor is not read until it is asked for."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._state: dict[str, Tensor] | None = None

    def headers(self) -> list[Header]:
        return [
            Header(self.path, name, _dtype_name(tensor.dtype), tuple(tensor.shape))
            for name, tensor in self._tensors().items()
        ]

    def load(self, name: str, part: Sequence[Index] = ()) -> Tensor:
        return copy_part(self._tensors()[name].detach(), part)

    def release(self) -> None:
        self._state = None

    def _tensors(self) -> dict[str, Tensor]:
        if self._state is None:
            state = self._unpickle()
            if not isinstance(state, dict) or not all(map(_is_named_tensor, state.items())):
                raise UserError(
                    f"{self.path} holds something other than plain tensors by name; "
                    "save the model with `save_pretrained`"
                )
            self._state = state
        return self._state

    def _unpickle(self) -> object:
        try:
            self._refuse_legacy_format()
            is_mappable = self._is_mappable()
            state = torch.load(self.path, map_location="cpu", weights_only=True, mmap=is_mappable)
        except UserError:
            raise
        except PermissionError as error:
            raise UserError(f"Cannot read {self.path}: {error.strerror}") from error
        except Exception as error:  # Damage shows as any error of the unpickler or of torch.
            refused = _REFUSED_GLOBAL.search(str(error))
            if refused and isinstance(error, pickle.UnpicklingError):
                raise UserError(
                    f"{self.path} would run {refused[1]} to load, and a repository's code is "
                    "never run; use a copy of the model in safetensors"
                ) from error
            # torch's message is not quoted, because it advises turning `weights_only` off.
            raise self.damaged(f"{type(error).__name__} while unpickling") from error
        if not is_mappable:
            logger.warning(f"{self.path} is compressed, so it is read into memory whole")
        return state

    def _refuse_legacy_format(self) -> None:
        with self.path.open("rb") as file:
            if file.read(1) == pickle.PROTO:
                raise UserError(
                    f"{self.path} is in the format from before torch 1.6, which cannot be read "
                    "safely; use a copy of the model in safetensors"
                )

    def _is_mappable(self) -> bool:
        """torch would map a compressed archive too, and take its bytes for the values."""
        with zipfile.ZipFile(self.path) as archive:
            return all(entry.compress_type == zipfile.ZIP_STORED for entry in archive.infolist())


def _is_named_tensor(item: tuple[object, object]) -> bool:
    name, tensor = item
    return (
        isinstance(name, str)
        and isinstance(tensor, Tensor)
        and tensor.layout == torch.strided
        and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested)
        # With strides of 0, a few bytes could claim any size.
        and tensor.nbytes <= tensor.untyped_storage().nbytes()
    )


def _dtype_name(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    return re.sub("^[a-z]+", lambda kind: _DTYPE_PREFIXES.get(kind[0], kind[0]), name).upper()
