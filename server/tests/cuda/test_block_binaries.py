"""Weights with offsets, codebooks or nested scales on mocked GPUs, and their compiled binaries."""

from functools import cache

import pytest
import torch

from mocked_gpu import CARDS, on_mocked_gpu
from moe_and_lora import batch_with, moe
from packed_matrices import ALL_BLOCK_KINDS, block_matrix
from sass import count, read_binary
from text_generation_server.backends import BackendOptions, create_backend
from text_generation_server.backends.cuda.staging import stage
from text_generation_server.backends.specs import Activation, LinearWeights, MlpWeights

WIDTH = 256
KERNELS = {"look_up", "gemm", "dequantize", "grouped_gemm_packed"}
MOST_INSTRUCTIONS = 4.0
"""For each thread and weight on tensor cores, in the default dtype, with one token."""

# Triton's kernels get offsets and a codebook. Torch's compile nothing, and build the same tables.
USUAL = (
    *(("triton", kind) for kind in ("Q4_K", "IQ4_XS")),
    *(("torch", kind) for kind in ("Q2_K", "NVFP4", "FP8 by channel", "MXFP4 with exponents")),
)
EVERY_KIND = tuple(("triton", kind) for kind in ALL_BLOCK_KINDS)


def load_and_serve(gpu, kernel, kind):
    """The launches of a table, its tied head and two experts. The mock raises on any fault."""
    backend = create_backend(BackendOptions("cuda", matrix_kernel=kernel))
    table, _ = block_matrix(kind, WIDTH, WIDTH)
    embed, head = backend.embedding(table, 1.0), backend.linear(LinearWeights([table]))
    batch = stage(batch_with([0], [1]), backend.block_size, backend.device)
    inputs = [torch.zeros(tokens, WIDTH, device="cuda") for tokens in (1, 9, 40, 300)]
    operations = [head]
    if kernel == "triton":  # Torch's grouped GEMM waits for the routing.
        own = LinearWeights([block_matrix(kind, WIDTH, WIDTH)[0]])
        mix = moe(backend, [MlpWeights(own, Activation("silu", False), own)] * 2, 1, True)
        operations.append(lambda x: mix(x, x[:, :2]))
    with gpu.serving() as launches:
        embed(batch)
        for x in inputs:
            for operation in operations:
                operation(x)
    return launches


def binaries(gpu, cases):
    """For each case, the names and binaries of its `KERNELS`, in order of first launch."""
    seen = {}
    for case in cases:
        launches = load_and_serve(gpu, *case)
        distinct = {it.kernel.hash: it.kernel for it in launches if it.name in KERNELS}
        seen[case] = [(it.name, read_binary(it.kernel)) for it in distinct.values()]
    return seen


@cache
def compiled(card, cases):
    return on_mocked_gpu(binaries, cases, card=card)


@pytest.mark.parametrize(
    ("card", "cases", "kind"),
    [pytest.param("sm_89", USUAL, kind, id=kind) for kernel, kind in USUAL if kernel == "triton"]
    + [
        pytest.param(card, EVERY_KIND, kind, id=f"{card}-{kind}", marks=pytest.mark.exhaustive)
        for card in CARDS
        for kind in ALL_BLOCK_KINDS
    ],
)
def test_weights_are_decoded_in_registers(card, cases, kind):
    kernels = compiled(card, cases)["triton", kind]
    assert {name for name, _ in kernels} == KERNELS
    assert not [name for name, binary in kernels if binary.spilled_bytes]
    gemms = [binary for name, binary in kernels if name == "gemm"]
    if card == "sm_75":
        loops = [loop for it in gemms for loop in it.loops if count(loop, "FFMA") >= 64]
    else:
        loops = [loop for it in gemms for loop in it.loops if count(loop, "HMMA")]
        # Over 8 tokens, each `mma` takes 8 weights from a thread.
        instructions = len(loops[0]) / (8 * count(loops[0], "HMMA.16816"))
        print(f"Instructions for a weight of {kind} on {card}: {instructions:.2f}")
        assert instructions <= MOST_INSTRUCTIONS
    assert len(loops) == len(gemms) and not any(count(loop, "STS", "SHFL") for loop in loops)


def test_the_last_resort_serves_without_tritons_decoders():
    seen = compiled("sm_89", USUAL)
    assert [own for (kernel, _), own in seen.items() if kernel == "torch"] == [[]] * 4
