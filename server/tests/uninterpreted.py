"""Calls a function in a new process, where Triton compiles its kernels and does not interpret them.

Triton decides that as each kernel is defined, so one process cannot do both.
"""

import os
import pickle
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path


class ByName:
    """A top-level function that can be pickled although pytest imported its module by path."""

    def __init__(self, function):
        self._path, self._name = function.__code__.co_filename, function.__name__

    def __call__(self, *arguments):
        return runpy.run_path(self._path)[self._name](*arguments)


def call_uninterpreted(function, *arguments):
    """Returns `function(*arguments)`. All three are pickled, and so is the result."""
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    with tempfile.TemporaryDirectory() as directory:
        exchange = Path(directory, "exchange")
        exchange.write_bytes(pickle.dumps((function, arguments)))
        subprocess.run([sys.executable, __file__, exchange], env=environment, check=True)
        return pickle.loads(exchange.read_bytes())


if __name__ == "__main__":
    exchange = Path(sys.argv[1])
    function, arguments = pickle.loads(exchange.read_bytes())
    exchange.write_bytes(pickle.dumps(function(*arguments)))
