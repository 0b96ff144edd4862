import tracemalloc

import numpy as np

from text_generation_server.runner.arrays import HostArrays


def test_the_cpu_expands_one_mask_at_a_time():
    rows, width, random = 64, 49_149, np.random.default_rng(0)
    bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1).astype(np.float32)
    masks = random.integers(256, size=(rows, -(-width // 8)), dtype=np.uint8)
    matrix = np.zeros((rows, width), np.float32)

    tracemalloc.start()
    HostArrays().add_lookups(matrix, bits, dict(enumerate(masks)))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert np.array_equal(matrix, np.unpackbits(masks, axis=1, count=width))
    assert peak < 4 * matrix[0].nbytes
