"""`python -m benchmarks.gpu_kit.supervisor SECONDS COMMAND...` runs a command under a time limit.

Unlike `timeout`, it leaves no descendant behind, not even one in a session of its own, as the
tests' servers are. Such a process would hold the GPU while a later stage is timed.
"""

import ctypes
import os
import signal
import sys
import time
from contextlib import suppress

import psutil

TIMED_OUT = 124
"""The exit status at the limit, as `timeout` has it."""

_GRACE_SECONDS = 8
_KILL_SECONDS = 4
_SIGNALS = {signal.SIGCHLD, signal.SIGTERM}
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def supervise(command: list[str], seconds: float) -> int:
    """Returns the command's exit status. SIGTERM and the parent's death act as the limit does."""
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # Orphans become our children, and so can still be found.
    defaults = (signal.SIGINT, signal.SIGPIPE)
    pid = os.posix_spawnp(
        command[0], command, os.environ, setpgroup=0, setsigmask=(), setsigdef=defaults
    )
    try:
        if (status := _wait(pid, seconds)) is not None:
            return status
        print(f"\nStopping, since its {seconds:.0f} s or the whole run are over", flush=True)
        os.killpg(pid, signal.SIGINT)  # pytest answers this with the failures so far.
        _wait(pid, _GRACE_SECONDS)
        return TIMED_OUT
    finally:
        _kill_descendants()


def _wait(pid: int, seconds: float) -> int | None:
    """Reaps children until `pid` ends. Returns None if the time is up or SIGTERM comes first."""
    deadline = time.monotonic() + seconds
    while True:
        ended, status = os.waitpid(-1, os.WNOHANG)
        if ended == pid:
            code = os.waitstatus_to_exitcode(status)
            return code if code >= 0 else 128 - code
        if not ended:
            received = signal.sigtimedwait(_SIGNALS, max(deadline - time.monotonic(), 0))
            if received is None or received.si_signo == signal.SIGTERM:
                return None


def _kill_descendants() -> None:
    deadline = time.monotonic() + _KILL_SECONDS
    while descendants := psutil.Process().children(recursive=True):
        if time.monotonic() > deadline:
            sys.exit(f"These survived SIGKILL, and may disturb later stages: {descendants}")
        for process in descendants:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(descendants, timeout=0.1)


def _prctl(option: int, value: int) -> None:
    if ctypes.CDLL(None, use_errno=True).prctl(option, ctypes.c_ulong(value), 0, 0, 0):
        raise OSError(ctypes.get_errno(), f"prctl({option}) failed")


if __name__ == "__main__":
    sys.exit(supervise(sys.argv[2:], float(sys.argv[1])))
