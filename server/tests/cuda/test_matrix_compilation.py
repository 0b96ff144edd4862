"""The Triton product compiles for real GPUs, and only while it warms up."""

import torch

from packed_matrices import random_matrix
from text_generation_server.backends.cuda.kernel import Target
from text_generation_server.backends.cuda.matrix.tiles import tiles_for
from text_generation_server.backends.cuda.matrix.triton_kernel import TritonMatrixKernel
from triton_compilation import SHARED_MEMORY, compile_launches


def warm_up_and_serve(capability):
    # Between them: each plane and kind of scales. 8 bits take the most shared memory.
    cases = {
        torch.float16: random_matrix([(32, 8), (32, 8), (128, 3)], 72, scales=72, permuted=True),
        torch.bfloat16: random_matrix([(64, 6)] * 8, 72, zeros=True),
        torch.float32: random_matrix([(32, 8)] * 4, 72, scales=torch.float32, zeros=True),
    }
    for dtype, matrix in cases.items():
        kernel = TritonMatrixKernel(Target(torch.device("cpu"), dtype, dtype, capability, 108))
        product = kernel.bind(matrix, torch.zeros(72))
        warm_up, serving = kernel.warm_up_token_counts(), (1, 2, 16, 31, 32, 48, 256, 512)
        if dtype == torch.bfloat16:  # Its table is that of float16.
            warm_up, serving = warm_up[:1], serving[:3]
        yield "warm-up"
        for tokens in warm_up:
            product(torch.zeros(tokens, matrix.in_features, dtype=dtype), torch.zeros(tokens, 72))
        yield "serving"
        for tokens in serving:
            for margin in (0, 1, 8):
                x = torch.zeros(tokens, margin + matrix.in_features, dtype=dtype)
                product(x[:, margin:], torch.zeros(tokens, margin + 72)[:, margin:])


def test_every_tile_compiles_and_serving_compiles_nothing():
    launches = compile_launches(warm_up_and_serve)
    tiles = len(tiles_for(torch.float16)) + len(tiles_for(torch.float32)) + 1
    for capability in SHARED_MEMORY:
        own = [launch for launch in launches if launch.capability == capability]
        warmed, served = (
            {(launch.name, launch.binary) for launch in own if launch.phase == phase}
            for phase in ("warm-up", "serving")
        )
        assert served == warmed
        assert sum(name == "multiply" for name, _ in warmed) == tiles
        assert {name for name, _ in warmed} == {"multiply", "dequantize", "permute"}
