"""Under real limits, each set in a process of its own that does not import torch."""

import subprocess
import sys

import pytest

MB = 1 << 20
PRELUDE = """
import mmap, resource, threading
import psutil
from text_generation_server.backends import host_memory, process_limits
from text_generation_server.utils.errors import UserError

def allocate(size):
    return mmap.mmap(-1, size, mmap.MAP_PRIVATE)

used = psutil.Process().memory_info().{field}
resource.setrlimit(resource.{limit}, (used + {room},) * 2)
"""
LIMITS = {"ulimit -v": ("RLIMIT_AS", "vms"), "ulimit -d": ("RLIMIT_DATA", "data")}
both_limits = pytest.mark.parametrize("flag", LIMITS)


def run_limited(flag, room, script):
    """The last line that `script` prints, or that of its traceback, with `room` bytes to map."""
    limit, field = LIMITS[flag]
    command = [sys.executable, "-c", PRELUDE.format(limit=limit, field=field, room=room) + script]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    return (result.stdout + result.stderr).splitlines()[-1]


@both_limits
def test_what_is_called_free_can_be_mapped_and_leaves_room_for_threads(flag):
    script = """
process_limits.share_malloc_arenas()
cache, everyone = allocate(host_memory.free_bytes(processes=2)), threading.Barrier(9)
threading.stack_size(8 << 20)
for _ in range(8):
    threading.Thread(target=lambda: (bytearray(4096), everyone.wait()), daemon=True).start()
everyone.wait()
print(len(cache))
"""
    # A limit is each process's own, so it is not halved.
    assert int(run_limited(flag, 456 * MB, script)) == pytest.approx(200 * MB, abs=4 * MB)


@both_limits
@pytest.mark.parametrize(
    "work", ["bytearray(1 << 30)", "allocate(1 << 30)", "process_limits.require_room(1 << 30, '')"]
)
def test_a_refusal_names_the_limit(flag, work):
    last_line = run_limited(flag, 64 * MB, f"with process_limits.explained(): {work}")
    assert "UserError" in last_line
    assert flag in last_line


def test_other_errors_are_not_blamed_on_the_limit():
    script = "with process_limits.explained(): raise RuntimeError('a bug')"
    assert run_limited("ulimit -v", 64 * MB, script) == "RuntimeError: a bug"
