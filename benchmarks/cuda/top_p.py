"""Times top-p sampling with the backend's kernel, and with the sort that it falls back to."""

import time
from collections.abc import Iterator, Sequence
from statistics import median

import torch

from text_generation_server.backends.cuda.sampling import sampler
from text_generation_server.backends.device import DeviceBackend
from text_generation_server.backends.specs import SamplingParams

_PARAMS = SamplingParams(top_p=0.9, noise=0.5)
_LOGIT_DEVIATION = 4
"""With this spread, a few hundred of Qwen2's tokens make up the nucleus."""


def measure(
    backend: DeviceBackend, vocab_size: int, batch_sizes: Sequence[int]
) -> Iterator[tuple[str, int, float]]:
    """Yields each way and batch size, with its microseconds.

    Sampling runs outside the graphs, so these include the host's time to launch it.
    """
    repeats = 1 if backend.device.is_simulated else 25
    for size in batch_sizes:
        logits = _LOGIT_DEVIATION * torch.randn(
            size, vocab_size, device=backend.device.torch_device
        )
        for way, sample in (("bisection", backend.sample_on_device), ("sort", sampler.sample)):
            seconds = []
            for _ in range(repeats):
                copy = logits.clone()
                backend.synchronize()
                started = time.perf_counter()
                sample(copy, [_PARAMS] * size)
                backend.synchronize()
                seconds.append(time.perf_counter() - started)
            yield way, size, median(seconds) * 1e6
