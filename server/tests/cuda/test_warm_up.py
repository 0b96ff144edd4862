"""Sizing the KV cache, on a device whose memory the test accounts for."""

import math
import re

import pytest
import torch

from checkpoint_files import read_tensors
from cuda_steps import cuda_model
from cuda_steps import torch_elementwise as torch_elementwise
from random_models import save_random_model
from steps import DIRECTORY, limits
from text_generation_server.backends import BackendOptions, create_backend
from text_generation_server.backends.cuda import devices, kernel_set
from text_generation_server.backends.cuda.gemm.torch_kernel import TorchGemm
from text_generation_server.backends.cuda.recurrent.torch_kernel import TorchRecurrent
from text_generation_server.checkpoint import Checkpoint
from text_generation_server.runner import create_runner
from text_generation_server.service import server
from text_generation_server.utils.errors import UserError

pytestmark = pytest.mark.usefixtures("torch_elementwise")

BLOCK_BYTES = 2 * 2 * 16 * 2 * 32 * 4  # Layers, K and V, tokens, heads, head size, float32.
TOKEN_BYTES = 1000


class Memory:
    """Counts the KV cache, and activations for the largest pass since memory was released."""

    def __init__(self, monkeypatch, capacity, **options):
        self.model = model = cuda_model(**options)
        self.cache = self.activations = 0
        self.batches = []
        backend, allocate, forward = model.backend, model.backend.allocate_cache, model.forward

        def free_bytes():
            return capacity - self.cache - self.activations

        def release_unused():
            self.cache = self.activations = 0

        def counted_allocate(spec, num_blocks):
            self.cache += num_blocks * backend.cache_block_bytes(spec)
            return allocate(spec, num_blocks)

        def counted_states(spec, count, ring_size):
            self.cache += count * backend.state_bytes(spec, ring_size)
            return type(backend).allocate_states(backend, spec, count, ring_size)

        def counted_forward(caches, batch):
            self.batches.append(batch)
            self.activations = max(self.activations, len(batch.token_ids) * TOKEN_BYTES)
            if free_bytes() < 0:
                raise torch.OutOfMemoryError
            return forward(caches, batch)

        monkeypatch.setattr(backend.device, "is_simulated", False)
        monkeypatch.setattr(backend.device, "free_bytes", free_bytes)
        monkeypatch.setattr(backend.device, "release_unused", release_unused)
        monkeypatch.setattr(backend, "allocate_cache", counted_allocate)
        monkeypatch.setattr(backend, "allocate_states", counted_states)
        monkeypatch.setattr(model, "forward", counted_forward)

    def warm_up(self, **changes):
        return create_runner(self.model, limits(**changes))


def test_the_cache_gets_what_the_largest_step_leaves(monkeypatch):
    memory = Memory(monkeypatch, 64 * TOKEN_BYTES + 20 * BLOCK_BYTES + 100)
    assert memory.warm_up().sizes.num_blocks == 20
    largest = memory.batches[1]
    assert len(largest.positions) == 64 and largest.attention.context_lengths.tolist() == [
        512,
        1,
        1,
        1,
    ]
    assert memory.warm_up(max_cache_tokens=100).sizes.num_blocks == 7


def test_the_dummy_run_adds_draft_tokens_to_the_largest_step(monkeypatch):
    memory = Memory(monkeypatch, (64 + 10) * TOKEN_BYTES + 20 * BLOCK_BYTES)
    assert memory.warm_up(max_step_draft_tokens=10).sizes.num_blocks == 20
    assert max(len(batch.positions) for batch in memory.batches) == 64 + 10


@pytest.mark.parametrize("case", ["qwen35", "gemma3"])
def test_states_and_window_blocks_share_what_is_left(monkeypatch, tmp_path, case):
    monkeypatch.setattr(kernel_set, "RECURRENT_KERNELS", (TorchRecurrent,))
    save_random_model(tmp_path, case)
    left = 200_000
    memory = Memory(monkeypatch, (16 + 3) * TOKEN_BYTES + left, directory=tmp_path)
    drafts = {"max_step_draft_tokens": 3, "max_row_draft_tokens": 2}
    options = {"prefix_caching": True, "allows_window_pool": True, "num_token_ids": 101}
    sizes = memory.warm_up(max_step_tokens=16, **drafts, **options).sizes
    one_layers_block = 2 * 16 * 2 * 16 * 4
    assert left - one_layers_block < memory.cache <= left
    assert sizes.num_states > 1 if case == "qwen35" else sizes.num_window_blocks > 1


def test_an_8_bit_cache_holds_more(monkeypatch):
    memory = Memory(monkeypatch, 64 * TOKEN_BYTES + 5 * BLOCK_BYTES, kv_cache_dtype="fp8_e5m2")
    assert memory.warm_up().sizes.num_blocks == 20


def test_a_shortage_names_a_setting_that_fits(monkeypatch):
    capacity = 20 * TOKEN_BYTES + BLOCK_BYTES
    memory = Memory(monkeypatch, capacity)
    needed = 64 * TOKEN_BYTES + 4 * BLOCK_BYTES
    with pytest.raises(UserError, match=f"{needed} bytes.*but {capacity} are free") as raised:
        memory.warm_up()
    tokens = int(re.search(r"--max-batch-prefill-tokens (\d+)", str(raised.value))[1])
    assert tokens == 16 and memory.warm_up(max_step_tokens=tokens).sizes.num_blocks == 1


def test_a_shortage_that_no_step_size_cures(monkeypatch):
    with pytest.raises(UserError, match=f"the 100 bytes that are free.*{BLOCK_BYTES}"):
        Memory(monkeypatch, 100).warm_up(max_step_tokens=4)


def test_a_model_that_cannot_generate_fails_its_warm_up(monkeypatch):
    model = cuda_model()
    logits = model.logits
    monkeypatch.setattr(model, "logits", lambda x, step: logits(x, step) * math.nan)
    with pytest.raises(UserError, match="NaN"):
        create_runner(model, limits())


def test_weights_that_do_not_fit_are_no_kernels_fault(monkeypatch):
    def bind(self, matrix, bias):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(TorchGemm, "bind", bind)
    size = sum(tensor.nbytes for tensor in read_tensors(DIRECTORY).values())
    checkpoint = Checkpoint.open(str(DIRECTORY))
    backend = create_backend(BackendOptions("cuda", matrix_kernel="torch"))
    with (
        pytest.raises(UserError, match=rf"need about {size} bytes.*but \d+ are free"),
        server._explaining_shortage(checkpoint, backend),
    ):
        server.load_model(checkpoint, backend)


def test_free_memory_is_the_lesser_of_the_cards_and_the_fractions(monkeypatch):
    gib = 2**30
    gpu = devices.Gpu.__new__(devices.Gpu)
    gpu.torch_device, gpu._allowed_bytes = None, 50 * gib
    spare = gib + gib // 4
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 10 * gib)
    for on_card, free in ((90 * gib, 40 * gib - spare), (5 * gib, 5 * gib - spare), (gib, 0)):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _, left=on_card: (left, 100 * gib))
        assert gpu.free_bytes() == free
