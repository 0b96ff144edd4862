"""Whether a file's pages are as fast to read as private memory.

Decoding sweeps all the weights for each token, so on small pages it waits for the TLB. Private
memory gets transparent huge pages, but a file does only if its file system has large folios.
"""

import mmap
import os
import resource
from contextlib import suppress
from errno import EINVAL
from pathlib import Path

from text_generation_server.utils.environment import is_set_to

SHARING_VARIABLE = "WEIGHT_CACHE_SHARING"

_SETTINGS = Path("/sys/kernel/mm/transparent_hugepage")
_HUGE_PAGE = 2 << 20
_SAMPLES = 8
_MADV_POPULATE_READ = 22  # From Linux's mman-common.h.


def is_sharing_forced() -> bool:
    return is_set_to(SHARING_VARIABLE, "always")


def is_slower_mapped(descriptor: int) -> bool:
    """Whether a copy of the file would be on huge pages, and a mapping of it mostly not."""
    pages = os.fstat(descriptor).st_size // _HUGE_PAGE
    if not pages or not _has_private_huge_pages():
        return False
    samples = {pages * index // _SAMPLES * _HUGE_PAGE for index in range(_SAMPLES)}
    return sum(not _is_huge(descriptor, start) for start in samples) > len(samples) // 4


def _has_private_huge_pages() -> bool:
    with suppress(OSError):
        is_enabled = "[never]" not in (_SETTINGS / "enabled").read_text()
        return is_enabled and int((_SETTINGS / "hpage_pmd_size").read_text()) == _HUGE_PAGE
    return False


def _is_huge(descriptor: int, start: int) -> bool:
    """After a fault at the start of a huge page, its end needs none."""
    with mmap.mmap(descriptor, _HUGE_PAGE, prot=mmap.PROT_READ, offset=start) as mapping:
        mapping.madvise(mmap.MADV_HUGEPAGE)
        _touch(mapping, 0)
        faults = _faults()
        _touch(mapping, _HUGE_PAGE - mmap.PAGESIZE)
        return _faults() == faults


def _touch(mapping: mmap.mmap, start: int) -> None:
    """With the advice, a disk's failure is an error and not SIGBUS. It came with Linux 5.14."""
    try:
        mapping.madvise(_MADV_POPULATE_READ, start, mmap.PAGESIZE)
    except OSError as error:
        if error.errno != EINVAL:
            raise
        mapping[start]


def _faults() -> int:
    usage = resource.getrusage(resource.RUSAGE_THREAD)
    return usage.ru_minflt + usage.ru_majflt
