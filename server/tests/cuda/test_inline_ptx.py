"""The decoders as a GPU runs them, with their inline PTX in place of its twins for the interpreter.

The instructions are evaluated here from their text, as NVIDIA's PTX manual defines them.
"""

import re

import numpy as np
import pytest
import torch

from packed_matrices import block_matrix
from text_generation_server.backends.cuda.compilation import INTERPRETED
from text_generation_server.backends.cuda.embedding.kernels import TritonEmbedding
from text_generation_server.backends.cuda.gemm import decode_jit, trellis_decode_jit
from trellis_matrices import assert_expands_exactly

pytestmark = pytest.mark.skipif(not INTERPRETED, reason="a GPU runs the instructions themselves")


def lop3(a, b, c, table):
    """Each bit of the result is the entry of the truth table that the inputs' bits select."""
    rows = [(a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c) for i in range(8)]
    return sum(row for i, row in enumerate(rows) if table >> i & 1)


def prmt(a, b, c):
    """A nibble of `c` picks a byte of `a` or `b`. Its top bit asks for only that byte's sign."""
    result = np.zeros_like(c)
    for i in range(4):
        nibble = c >> 4 * i & 15
        byte = np.where(nibble & 4, b, a) >> 8 * (nibble & 3) & 0xFF
        result |= np.where(nibble & 8, (byte >> 7) * 0xFF, byte) << 8 * i
    return result


def dp4a(a, b, c):
    return c + sum((a >> 8 * i & 0xFF) * (b >> 8 * i & 0xFF) for i in range(4))


INSTRUCTIONS = {"mov": lambda it: it, "lop3": lop3, "prmt": prmt, "dp4a": dp4a}


def evaluate(text, outputs, inputs):
    registers = {f"${outputs + index}": value for index, value in enumerate(inputs)}
    # These are the masks of lane 5.
    registers |= {"%lanemask_lt": np.uint32(0x1F), "%lanemask_gt": np.uint32(0xFFFFFFC0)}
    for opcode, operands in re.findall(r"(?<![.\w])(\w+)\.(?:b32|u32\.u32) ([^;]+);", text):
        *targets, source = names = re.findall(r"[$%\w]+", operands)
        if opcode == "mov" and len(targets) == 2:
            halves = (registers[source] & 0xFFFF, registers[source] >> 16)
            registers |= dict(zip(targets, (it.astype(np.uint16) for it in halves), strict=True))
        else:
            values = [int(it, 16) if it.startswith("0x") else registers[it] for it in names[1:]]
            registers[names[0]] = INSTRUCTIONS[opcode](*values)
    return [registers[f"${index}"] for index in range(outputs)]


@pytest.fixture
def opcodes(monkeypatch):
    """Switches to the PTX, and gives the set of the opcodes that have been evaluated."""
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle

    seen = set()

    def inline_asm(text, constraints, args, dtype, is_pure, pack):
        text, types = getattr(text, "value", text), dtype if isinstance(dtype, tuple) else (dtype,)
        seen.update(re.findall(r"(\w+)\.[bu]32", text))
        shape = max((it.shape for it in args), key=len)
        inputs = np.broadcast_arrays(*(it.handle.data.view(np.uint32) for it in args))
        results = [
            tl.tensor(
                TensorHandle(bits.view(np.float16 if own.is_fp16() else np.int32), own),
                tl.block_type(own, list(bits.shape)) if len(shape) else own,
            )
            for bits, own in zip(evaluate(text, len(types), inputs), types, strict=True)
        ]
        return results if isinstance(dtype, tuple) else results[0]

    for module in (decode_jit, trellis_decode_jit):
        monkeypatch.setattr(module, "INTERPRETED", tl.constexpr(False))
    monkeypatch.setattr(tl, "inline_asm_elementwise", inline_asm)
    return seen


@pytest.mark.parametrize(
    "kind", ["Q3_K", "Q5_K", "Q8_0", "IQ1_S", "IQ2_XS", "IQ4_XS", "NF4", "NVFP4", "FP8"]
)
def test_every_code_decodes_to_its_value(make_target, opcodes, kind):
    torch.manual_seed(0)
    table, weights = block_matrix(kind, 128, 1)
    if table.is_fp8:  # Every byte but the two NaNs occurs, in each of the word's four places.
        codes = torch.arange(256, dtype=torch.uint8).repeat_interleave(4)
        codes[codes & 0x7F == 0x7F] = 0
        table, _ = block_matrix(kind, 1024, 1)
        table.words[:, 0], table.scales[:] = codes.view(torch.int32), 1
        weights = codes.view(torch.float8_e4m3fn).float()[:, None]
    actual = TritonEmbedding(make_target()).bind(table)(torch.zeros(1, dtype=torch.int32))
    torch.testing.assert_close(actual, weights.T, rtol=2**-21, atol=0)
    assert {"lop3", "mov"} <= opcodes
    assert ("prmt" in opcodes) == kind.startswith(("IQ", "NF"))


@pytest.mark.parametrize(("codebook", "opcode"), [("mul1", "dp4a"), ("mcg", "lop3")])
def test_a_trellis_decodes_to_its_values(device, opcodes, codebook, opcode):
    assert_expands_exactly(4, codebook, device)
    assert opcode in opcodes
