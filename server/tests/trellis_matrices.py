"""Trellis matrices and EXL3 checkpoints: the fixtures' own, and random ones."""

import torch

from text_generation_server.weights import TrellisWeight


def random_trellis(inputs, outputs, bits=4, codebook="mul1", seed=0):
    """Any bits are a valid trellis. The sizes are padded, and the weights have a variance near 1."""
    generator = torch.Generator().manual_seed(seed)
    rows, columns = inputs + -inputs % 128, outputs + -outputs % 128
    shape = (rows // 16, columns // 16, int(16 * bits))
    trellis = torch.randint(-(2**15), 2**15, shape, generator=generator, dtype=torch.int16)
    scales = [torch.randn(size, generator=generator).half() for size in (rows, columns)]
    whole = TrellisWeight(trellis, codebook, *scales, None, rows, None)
    return whole.select_inputs(0, inputs).select_columns(slice(outputs))
