"""A version for caches whose contents depend on the code that computed them."""

from functools import cache
from importlib.metadata import version
from pathlib import Path

from xxhash import xxh3_128

_PACKAGE = Path(__file__).parent.parent
_LIBRARIES = ("numpy", "torch", "transformers")


@cache
def code_version() -> str:
    """A digest of this package's Python code and kernels, and of its libraries' versions.

    Call it while starting: an upgrade may later replace the files of the code that is running.
    """
    digest = xxh3_128(repr([version(library) for library in _LIBRARIES]).encode())
    for path in sorted(path for path in _PACKAGE.rglob("*") if path.suffix in (".py", ".so")):
        digest.update(path.relative_to(_PACKAGE).as_posix().encode())
        digest.update(xxh3_128(path.read_bytes()).digest())
    return digest.hexdigest()
