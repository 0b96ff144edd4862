"""Whole models over several shards, against transformers."""

import pytest
import torch
from safetensors.torch import load_file

from checkpoint_files import FIXTURES, fixture_path, shards_up_to
from passes import all_logits, load
from random_models import SIZES, save_random_model
from shard_threads import run_shards
from text_generation_server.backends import BackendOptions, create_backend
from text_generation_server.utils.errors import UserError

CHECKPOINTS = sorted(path.parent for path in FIXTURES.glob("*/*/config.json"))

# EXL2's expected values come from weights rounded to float16; ours are not rounded.
TOLERANCES = {"exl2": 0.03, "gptq": 0.002, "awq": 0.002, "compressed-tensors": 0.002, "exl3": 0.001}


def sharded_logits(directory, count, token_ids, backend="cpu", dtype="float32", chunk=None):
    def work(group):
        model = load(directory, create_backend(BackendOptions(backend, dtype, 1), group))
        return all_logits(model, token_ids, chunk)

    first, *others = run_shards(count, work)
    assert all(map(first.equal, others)), "each shard samples, so all need the same logits"
    return first


@pytest.mark.parametrize(("backend", "count"), [("reference", 2), ("cpu", 3)])
@pytest.mark.parametrize("directory", CHECKPOINTS, ids=lambda path: path.name)
def test_fixture_checkpoints(directory, backend, count):
    expected = load_file(f"{directory}.expected.safetensors")
    count = shards_up_to(count, directory)
    logits = sharded_logits(directory, count, expected["input_ids"].tolist(), backend)
    assert (logits - expected["logits"]).abs().max() < TOLERANCES[directory.parent.name]


@pytest.mark.parametrize("count", [2, 3, 4])
@pytest.mark.parametrize(
    "case", ["llama-tied-biased", "qwen2-window-on", "gemma2", "neox-parallel", "neox-sequential"]
)
def test_dense_models_of_awkward_sizes(tmp_path, case, count):
    model, token_ids = save_random_model(tmp_path, case), torch.randint(SIZES["vocab_size"], (40,))
    with torch.no_grad():
        expected = model(token_ids[None]).logits[0]
    logits = sharded_logits(tmp_path, count, token_ids.tolist())
    torch.testing.assert_close(logits, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    "case", ["qwen3", "gemma", "gemma3", "phi3", "mixtral", "qwen3-moe", "gpt2", "smollm3"]
)
def test_newer_families(tmp_path, case):
    test_dense_models_of_awkward_sizes(tmp_path, case, 3)


def test_logits_are_bit_identical_however_the_prompt_is_chunked():
    directory, token_ids = fixture_path("llama-exl2"), list(range(3, 50))
    whole, chunked = (
        sharded_logits(directory, 3, token_ids, dtype="float16", chunk=chunk) for chunk in (None, 5)
    )
    assert whole.equal(chunked)


@pytest.mark.parametrize(("name", "per_layer"), [("gpt-neox-awq", 1), ("llama-awq", 2)])
def test_a_parallel_residual_needs_one_reduction_in_a_layer(name, per_layer):
    def count_reductions(group):
        calls, all_reduce = [], group.all_reduce
        group.all_reduce = lambda x: calls.append(all_reduce(x))
        model = load(fixture_path(name), create_backend(BackendOptions("reference"), group))
        all_logits(model, [1, 2])
        return (len(calls) - 1) / len(model.decoder.blocks)  # One is the embedding's.

    assert run_shards(2, count_reductions) == [per_layer] * 2


def test_shards_with_different_backends_refuse_to_start():
    def create(group):
        return create_backend(BackendOptions(["cpu", "reference"][group.rank]), group)

    with pytest.raises(UserError, match="cpu in shard 0, but reference in shard 1"):
        run_shards(2, create)
