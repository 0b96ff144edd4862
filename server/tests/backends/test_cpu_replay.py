"""The recorded step, and the promise that a token's logits depend on its own sequence alone."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from checkpoint_files import FIXTURES
from eager_cpu import EagerCpuBackend
from passes import all_logits, eager_forward, load
from text_generation_server import _kernels
from text_generation_server.backends.cpu import CpuBackend
from text_generation_server.backends.cpu.instruction_set import choose_instruction_set
from text_generation_server.backends.specs import Batch, Span
from text_generation_server.utils.errors import UserError
from text_generation_server.weights import DenseWeight

CHECKPOINTS = ["exl2/qwen2-exl2", "exl2/gemma2-exl2", "gptq/gpt-neox-gptq", "awq/llama-awq"]
TABLE = DenseWeight(torch.arange(12.0).view(3, 4))


def random_ids(count, seed=0):
    return torch.randint(500, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def batch_of(token_ids, block_table=(0,), logits_indices=()):
    return Batch(token_ids, [Span(0, len(token_ids), list(block_table))], list(logits_indices))


def on_host(backend, x, update):
    """This is how an all-reduce through Gloo is recorded."""
    backend._recorder.submit_to_host(update, x)
    return x


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_replay_equals_eager_execution(name, dtype):
    model, ids = load(FIXTURES / name, EagerCpuBackend(dtype)), random_ids(45)
    assert all_logits(model, ids, chunk=20).equal(all_logits(model, ids, chunk=20, compiled=False))


@pytest.mark.parametrize("isa", _kernels.instruction_sets())
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_logits_do_not_depend_on_chunks_or_threads(name, isa):
    ids = random_ids(530)  # Past two attention segments.
    results = [
        all_logits(load(FIXTURES / name, CpuBackend("float16", threads, isa)), ids, chunk)
        for threads, chunk in [(1, 530), (2, 1), (3, 7), (2, 129)]
    ]
    assert all(results[0].equal(other) for other in results[1:])


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_logits_do_not_depend_on_the_rest_of_the_batch(name):
    model = load(FIXTURES / name, CpuBackend())
    prompts = [random_ids(length, seed=length) for length in (1, 31, 64, 5)]
    spans = [Span(0, len(ids), [2 * i, 2 * i + 1]) for i, ids in enumerate(prompts)]
    last_rows = (torch.tensor([len(ids) for ids in prompts]).cumsum(0) - 1).tolist()
    forward = model.backend.compile(eager_forward(model, 8), 128, 4)
    together = forward(Batch([token for ids in prompts for token in ids], spans, last_rows))
    assert together.equal(torch.stack([all_logits(model, ids)[-1] for ids in prompts]))


def test_a_host_operation_runs_between_native_segments_on_the_live_rows():
    backend, seen = CpuBackend(), []
    embed = backend.embedding(TABLE, 1.0)

    def negate(x):
        seen.append(len(x))
        x.neg_()

    def forward(batch):
        x = on_host(backend, embed(batch), negate)
        return backend.add(x, x)

    replay = backend.compile(forward, 8, 1)
    assert replay(batch_of([2, 0])).equal(-2 * TABLE.weight[[2, 0]])
    assert replay(batch_of([1])).equal(-2 * TABLE.weight[[1]])
    assert seen == [2, 1]


def test_threads_that_share_a_recording_take_turns():
    backend, seen = CpuBackend(), []
    embed = backend.embedding(TABLE, 1.0)

    def forward(batch):
        x = on_host(backend, embed(batch), lambda x: seen.append(x.tolist()))
        return on_host(backend, backend.add(x, x), lambda x: seen.append((x / 2).tolist()))

    replay, ids = backend.compile(forward, 8, 1), [0, 1, 2] * 100
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(replay, [batch_of([token]) for token in ids]))
    assert seen[::2] == seen[1::2]
    assert sorted(seen[::2]) == TABLE.weight[sorted(ids), None].tolist()


def test_a_torch_call_is_an_error_while_recording():
    backend, outside = CpuBackend(), torch.ones(8, 4)
    embed = backend.embedding(TABLE, 1.0)
    with pytest.raises(RuntimeError, match="mul was called while recording"):
        backend.compile(lambda batch: embed(batch) * 2, 8, 1)
    with pytest.raises(RuntimeError, match="did not compute"):
        backend.compile(lambda batch: backend.add(embed(batch), outside), 8, 1)


@pytest.mark.parametrize(
    ("batch", "fault"),
    [
        (batch_of([1] * 9), "larger than the one recorded"),
        (batch_of([1, 1], logits_indices=[0, 1]), "larger than the one recorded"),
        (batch_of([1], logits_indices=[1]), "rows of the batch"),
        (batch_of([503]), "outside the embedding table"),
        (batch_of([1], block_table=[2]), "outside the KV cache"),
        (batch_of([1], block_table=[]), "too short"),
        (Batch([1, 1], [Span(0, 1, [0])] * 2, []), "one writer"),
        (Batch([1, 1], [Span(0, 1, [0])], []), "cover the tokens"),
    ],
)
def test_a_batch_that_would_index_out_of_bounds_is_refused(batch, fault):
    model = load(FIXTURES / CHECKPOINTS[0], CpuBackend())
    with pytest.raises(ValueError, match=fault):
        model.backend.compile(eager_forward(model, 2), 8, 1)(batch)


def test_an_instruction_set_that_fails_its_self_check_is_passed_over(monkeypatch):
    monkeypatch.delenv("CPU_KERNELS", raising=False)
    assert choose_instruction_set() == _kernels.instruction_sets()[0]
    monkeypatch.setattr(_kernels, "instruction_sets", lambda: ["wide", "narrow", "portable"])
    monkeypatch.setattr(_kernels, "find_mismatch", {"wide": "attention", "narrow": None}.get)
    assert choose_instruction_set() == "narrow"


def test_the_instruction_set_can_be_forced(monkeypatch):
    monkeypatch.setenv("CPU_KERNELS", "portable")
    assert CpuBackend(threads=1).description == "portable kernels on 1 thread"
    monkeypatch.setenv("CPU_KERNELS", "mmx")
    with pytest.raises(UserError, match=r"'mmx'.*portable"):
        CpuBackend()
