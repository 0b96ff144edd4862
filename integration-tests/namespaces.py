"""Two network namespaces joined by a veth pair, with no route to anywhere else."""

import ctypes
import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

_CLONE_NEWNET = 0x40000000
_CURRENT = Path("/proc/thread-self/ns/net")
_libc = ctypes.CDLL(None, use_errno=True)


class Machine:
    """A namespace without a name, so it ends with the last process or descriptor that holds it."""

    def __init__(self, address):
        self.address = address
        with _returning():
            if _libc.unshare(_CLONE_NEWNET):
                pytest.skip(f"needs to make network namespaces: {os.strerror(ctypes.get_errno())}")
            self.descriptor = os.open(_CURRENT, os.O_RDONLY)

    @contextmanager
    def entered(self):
        """Within the block, this thread's new sockets and processes belong to the namespace."""
        with _returning():
            _enter(self.descriptor)
            yield

    def ip(self, command):
        with self.entered():
            subprocess.run(["ip", *command.split()], check=True)


@contextmanager
def two_machines():
    if not (shutil.which("ip") and _CURRENT.exists()):
        pytest.skip("needs Linux's network namespaces, and `ip` from iproute2")
    first, second = machines = Machine("192.0.2.1"), Machine("192.0.2.2")
    try:
        other_end = f"name cable netns /proc/{os.getpid()}/fd/{second.descriptor}"
        first.ip(f"link add name cable type veth peer {other_end}")
        for machine in machines:
            machine.ip(f"address add {machine.address}/24 dev cable")
            machine.ip("link set cable up")
            machine.ip("link set lo up")
        yield machines
    finally:
        for machine in machines:
            os.close(machine.descriptor)


@contextmanager
def _returning():
    home = os.open(_CURRENT, os.O_RDONLY)
    try:
        yield
    finally:
        if os.fstat(home).st_ino != _CURRENT.stat().st_ino:
            _enter(home)
        os.close(home)


def _enter(descriptor):
    if _libc.setns(descriptor, _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "setns failed")
