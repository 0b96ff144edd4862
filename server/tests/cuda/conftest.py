"""These tests run on the GPU where there is one, and otherwise in Triton's interpreter."""

import os
from dataclasses import replace
from importlib.metadata import version

import pytest
import torch

from text_generation_server.backends.cuda.kernel import Target
from text_generation_server.generic import TRANSFORMERS_RELEASE

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Read as each kernel is defined, so before any import.

# The generic path runs with one release of transformers, which a GPU machine may not have.
_HAS_GENERIC_PATH = version("transformers").startswith(f"{TRANSFORMERS_RELEASE}.")
collect_ignore = [] if _HAS_GENERIC_PATH else ["test_generic_path.py"]


def pytest_report_header():
    return [
        f"{it} is left out: it needs transformers {TRANSFORMERS_RELEASE}" for it in collect_ignore
    ]


@pytest.fixture(scope="session", autouse=True)
def _quicker_interpreter():
    """It spends a third of its time on overflow checks whose verdicts it then ignores."""
    from triton.runtime.interpreter import interpreter_builder as builder

    builder.options = replace(builder.options, sanitize_overflow=False)


@pytest.fixture(scope="session")
def device():
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    return torch.device("cpu") if interpreted else torch.device("cuda", 0)


@pytest.fixture(scope="session")
def make_target(device):
    def make(dtype=torch.float16, cache_dtype=None):
        if device.type == "cpu":  # Enough multiprocessors that small problems are still split.
            return Target(device, dtype, cache_dtype or dtype, (8, 0), multiprocessors=8)
        gpu = torch.cuda.get_device_properties(device)
        capability = (gpu.major, gpu.minor)
        sizes = gpu.multi_processor_count, gpu.shared_memory_per_multiprocessor
        return Target(device, dtype, cache_dtype or dtype, capability, *sizes)

    return make
