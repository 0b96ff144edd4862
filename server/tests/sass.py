"""Reads a compiled Triton kernel's machine code (SASS), with the cuobjdump that Triton ships."""

import re
import subprocess
import tempfile
from typing import NamedTuple

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?\w+\s+)?(.*?)\s*;")
_BRANCH = re.compile(r"BRA\b.*0x([0-9a-f]+)$")


class Binary(NamedTuple):
    registers: int
    spilled_bytes: int
    """The size of a thread's stack frame, which is where spilled registers go."""
    loops: list[list[str]]
    """The instructions of each innermost loop, without their predicates."""


def resource_usage(cubin):
    """A thread's registers, and the bytes of its stack frame."""
    usage = re.search(r"REG:(\d+) STACK:(\d+)", _dump(cubin, "--dump-resource-usage"))
    return int(usage[1]), int(usage[2])


def read_binary(cubin):
    code = _dump(cubin, "--dump-sass")
    instructions = {int(address, 16): text for address, text in _INSTRUCTION.findall(code)}
    jumps = {at: _BRANCH.match(text) for at, text in instructions.items()}
    spans = [(int(jump[1], 16), at) for at, jump in jumps.items() if jump and int(jump[1], 16) < at]
    innermost = [
        (first, last)
        for first, last in spans
        if not any(first <= start and end < last for start, end in spans)
    ]
    loops = [
        [text for at, text in instructions.items() if first <= at <= last]
        for first, last in innermost
    ]
    return Binary(*resource_usage(cubin), loops)


def count(loop, *opcodes):
    """How many of the loop's instructions start with one of `opcodes`."""
    return sum(instruction.startswith(opcodes) for instruction in loop)


def _dump(cubin, flag):
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, flag, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
