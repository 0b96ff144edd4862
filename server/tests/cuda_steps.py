"""A small model on the CUDA back end, and a router's side of the steps that it runs."""

from contextlib import contextmanager

import pytest
import torch
from loguru import logger
from safetensors.torch import load_file
from torch.overrides import TorchFunctionMode

from checkpoint_files import fixture_path
from passes import load
from text_generation_server.backends import BackendOptions, create_backend
from text_generation_server.backends.cuda import kernel_set
from text_generation_server.backends.cuda.rowwise import TorchRowKernels
from text_generation_server.pb.shard_pb2 import StepRequest, WarmupRequest

# Its head has 512 rows, and its tokenizer 500 tokens.
DIRECTORY = fixture_path("qwen2-gptq")
EXPECTED = load_file(f"{DIRECTORY}.expected.safetensors")
PROMPT = EXPECTED["input_ids"].tolist()
GREEDY = EXPECTED["greedy_ids"].tolist()
BLOCKS_PER_SLOT = 4


def cuda_model(directory=DIRECTORY, **options):
    """By default with plain torch's kernels, which the interpreter does not slow down."""
    plain = {"dtype": "float32", "matrix_kernel": "torch", "attention_kernel": "torch"}
    return load(directory, create_backend(BackendOptions("cuda", threads=1, **plain | options)))


def limits(**changes):
    sizes = {"max_step_tokens": 64, "num_slots": 4, "max_cache_tokens": 512, "num_token_ids": 500}
    return WarmupRequest(**sizes | changes)


def step(*rows, admit=(), release=()):
    """Rows are (slot, start, length). A slot gets all its blocks at position 0."""
    request = StepRequest(released_slots=release)
    for admission in admit:
        token_ids = admission.get("token_ids", PROMPT)
        defaults = {"token_ids": token_ids, "prompt_length": len(token_ids)}
        request.admissions.add(**defaults | admission)
    for slot, start, length in rows:
        first = slot * BLOCKS_PER_SLOT
        blocks = range(first, first + BLOCKS_PER_SLOT) if start == 0 else []
        request.slots.append(slot)
        request.starts.append(start)
        request.lengths.append(length)
        request.new_block_counts.append(len(blocks))
        request.new_blocks.extend(reversed(blocks))
    return request


@contextmanager
def logged():
    lines = []
    sink = logger.add(lambda message: lines.append(message.record["message"]), level="INFO")
    try:
        yield lines
    finally:
        logger.remove(sink)


class NoWaiting(TorchFunctionMode):
    """Fails on the calls that would make the host wait for a GPU."""

    READS = frozenset(
        ("item", "tolist", "cpu", "nonzero", "unique", "masked_select", "equal", "__bool__")
    ) | {"__int__", "__float__", "__index__"}

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = function.__name__
        assert name not in self.READS, f"{name} reads a tensor on the host"
        if name in ("__getitem__", "__setitem__"):
            for index in args[1] if isinstance(args[1], tuple) else args[1:2]:
                assert not isinstance(index, list), "a list of indices is a blocking copy"
                assert getattr(index, "dtype", None) != torch.bool, "a mask's size is read"
        return function(*args, **kwargs or {})


@pytest.fixture
def plain_rows(monkeypatch):
    """No flag forces these kernels."""
    monkeypatch.setattr(kernel_set, "ROW_KERNELS", (TorchRowKernels,))
