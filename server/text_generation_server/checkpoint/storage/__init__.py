"""The kinds of file that hold tensors. Only reading a pickle or a tensor needs torch."""

from pathlib import Path

from text_generation_server.checkpoint.files import PICKLED
from text_generation_server.checkpoint.storage.base import Header, WeightsFile
from text_generation_server.checkpoint.storage.recorded import RecordedFile
from text_generation_server.checkpoint.storage.safe import SafetensorsFile

__all__ = ["Header", "RecordedFile", "WeightsFile", "open_file"]


def open_file(path: Path) -> RecordedFile[WeightsFile]:
    return RecordedFile(path, _open_by_suffix)


def _open_by_suffix(path: Path) -> WeightsFile:
    if path.suffix == PICKLED:
        from text_generation_server.checkpoint.storage.pickled import PickledFile

        return PickledFile(path)
    return SafetensorsFile(path)
