"""Imports torch in two thirds of the usual time, which is most of a start from mapped weights."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType

# torch imports this module last. It registers shape functions for meta tensors and for the
# compiler, and loads all the decompositions to do so. Real tensors need none of them.
_DEFERRED = "torch._meta_registrations"


class _Placeholder(ModuleType):
    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):  # `inspect` asks every module for its file.
            raise AttributeError(name)
        finish()
        return getattr(sys.modules[_DEFERRED], name)


@contextmanager
def quickly() -> Iterator[None]:
    """For the block that first imports torch. `finish` must precede any work on meta tensors."""
    if "torch" not in sys.modules:
        sys.modules[_DEFERRED] = _Placeholder(_DEFERRED)
    gc.disable()  # It would take a sixth of the import's time, and free nothing.
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def finish() -> None:
    """Imports what `quickly` has left out, if anything."""
    if isinstance(sys.modules.get(_DEFERRED), _Placeholder):
        del sys.modules[_DEFERRED]
        import_module(_DEFERRED)
