"""The C allocator's heap."""

import ctypes
import platform

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def release_free_memory() -> None:
    """Returns freed pages to the system, which glibc does unasked only at the top of its heap.

    Loading frees temporary tensors between weights that stay, and the holes would remain resident.
    """
    if _GLIBC is not None:
        _GLIBC.malloc_trim(0)
