"""The tensors of a set of safetensors files, read one at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from hashlib import blake2b
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from safetensors import SafetensorError, safe_open

from text_generation_server.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

    from text_generation_server.checkpoint.cut import Index

FLOATS = ("F16", "BF16", "F32")
INT32 = ("I32",)

Shape = Sequence[int | None]
"""None stands for any length."""

_LFS_POINTER = b"version https://git-lfs"
_FINGERPRINT_SAMPLES = 256


class Header(NamedTuple):
    path: Path
    dtype: str
    shape: tuple[int, ...]
    stored_name: str


class TensorFiles:
    """Finds tensors by name, checks them as they are read, and remembers which were not.

    Tensors are copied out with `pread`, so their memory is returned when they are dropped. Pages
    of a mapped file would stay resident beside the back end's repacked copy. A part of a tensor is
    copied from a mapping that lasts no longer, so only the pages with that part are read.
    """

    def __init__(self, paths: Sequence[Path], rename: Callable[[str], str | None] = str) -> None:
        """`rename` gives the name that a stored tensor goes by, or None to leave it out."""
        self._place = paths[0] if len(paths) == 1 else paths[0].with_name("*.safetensors")
        self._open_files: dict[tuple[Path, str], Any] = {}
        self._headers: dict[str, Header] = {}
        for path in paths:
            self._read_headers(path, rename)
        self._unread = set(self._headers)

    def __contains__(self, name: str) -> bool:
        return name in self._headers

    def __iter__(self) -> Iterator[str]:
        return iter(self._headers)

    @property
    def unread(self) -> list[str]:
        return sorted(self._unread)

    def header(self, name: str) -> Header:
        if name not in self._headers:
            raise UserError(
                f"Tensor {name} is missing from {self._place}; "
                "check that the weights are complete and belong to this config.json"
            )
        return self._headers[name]

    def check(self, name: str, shape: Shape, dtypes: Sequence[str]) -> None:
        header = self.header(name)
        if header.dtype not in dtypes:
            raise self.invalid(name, f"has type {header.dtype}, not {' or '.join(dtypes)}")
        if len(shape) != len(header.shape) or any(
            wanted not in (None, found) for wanted, found in zip(shape, header.shape, strict=True)
        ):
            expected = ", ".join("any" if length is None else str(length) for length in shape)
            raise self.invalid(name, f"has shape {list(header.shape)}, not [{expected}]")

    def read(
        self, name: str, shape: Shape, dtypes: Sequence[str], part: Sequence[Index] = ()
    ) -> Tensor:
        """`part` indexes the first axes."""
        self.check(name, shape, dtypes)
        is_whole = all(
            isinstance(index, slice) and index.indices(length) == (0, length, 1)
            for index, length in zip(part, self._headers[name].shape, strict=False)
        )
        tensor: Tensor = self._load(name, "pt", () if is_whole else part)
        return tensor

    def read_scales(
        self, name: str, shape: Shape, dtypes: Sequence[str] = FLOATS, part: Sequence[Index] = ()
    ) -> Tensor:
        scales = self.read(name, shape, dtypes, part)
        if not scales.isfinite().all():
            raise self.invalid(name, "holds scales that are not finite")
        return scales

    def read_integer(self, name: str) -> int:
        """A tensor of one element, read without torch."""
        header = self.header(name)
        self.check(name, [1] * len(header.shape), ("I64", "I32"))
        return int(self._load(name, "np").item())

    def fingerprint(self) -> str:
        """A digest of samples from all over the files: enough to tell two models apart."""
        digest = blake2b(digest_size=8)
        for path in sorted({header.path for header in self._headers.values()}):
            size = path.stat().st_size
            with path.open("rb") as file:
                for sample in range(_FINGERPRINT_SAMPLES):
                    file.seek(size * sample // _FINGERPRINT_SAMPLES)
                    digest.update(file.read(256))
        return digest.hexdigest()

    def skip(self, names: Iterable[str]) -> None:
        self._unread.difference_update(names)

    def invalid(self, name: str, problem: str) -> UserError:
        """The error to raise for a tensor that cannot be used."""
        return UserError(
            f"Tensor {name} in {self._headers[name].path} {problem}; "
            "the file is damaged or does not match the model's settings, so fetch both again"
        )

    def _read_headers(self, path: Path, rename: Callable[[str], str | None]) -> None:
        file = self._open(path, "np")
        for stored in file.offset_keys():
            if (name := rename(stored)) is None:
                continue
            if name in self._headers:
                raise UserError(
                    f"Tensor {name} is in both {self._headers[name].path} and {path}; "
                    "keep one set of weights in the directory"
                )
            view = file.get_slice(stored)
            self._headers[name] = Header(path, view.get_dtype(), tuple(view.get_shape()), stored)

    def _load(self, name: str, framework: str, part: Sequence[Index] = ()) -> Any:
        self._unread.discard(name)
        path, _, _, stored = self._headers[name]
        try:
            if not part:
                return self._open(path, framework).get_tensor(stored)
            # With `pread`, safetensors reads a whole tensor for any slice of it.
            mapped: Any = safe_open(path, framework, backend="mmap")
            selected = mapped.get_tensor(stored)[tuple(part)]
            is_view = all(isinstance(index, slice) for index in part)
            return selected.clone() if is_view else selected
        except (SafetensorError, OSError) as error:
            raise self.invalid(name, f"cannot be read ({error})") from error

    def _open(self, path: Path, framework: str) -> Any:
        if (path, framework) not in self._open_files:
            try:
                self._open_files[path, framework] = safe_open(path, framework, backend="pread")
            except OSError as error:
                raise UserError(f"Cannot read {path}: {error}") from error
            except SafetensorError as error:
                raise _unreadable(path, error) from error
        return self._open_files[path, framework]


def _unreadable(path: Path, error: Exception) -> UserError:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            return UserError(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull`")
    # In the Hub's cache the file is a link, and a new download would reuse its target.
    return UserError(
        f"{path} is truncated or damaged ({error}); "
        f"delete {path.resolve() if path.is_symlink() else 'it'} and fetch it again"
    )
