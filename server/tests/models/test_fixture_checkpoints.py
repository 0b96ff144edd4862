"""The checkpoints that the formats' own tools wrote, against transformers' logits for them."""

import pytest
from safetensors.torch import load_file

from checkpoint_files import FIXTURES
from passes import all_logits, load
from text_generation_server.backends import BackendOptions, create_backend

CHECKPOINTS = sorted(path.parent for path in FIXTURES.glob("*/*/config.json"))

# EXL2's expected values come from weights rounded to float16; ours are not rounded.
TOLERANCES = {"exl2": 0.03, "gptq": 0.002, "awq": 0.002, "compressed-tensors": 0.002, "exl3": 0.001}


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("directory", CHECKPOINTS, ids=lambda path: path.name)
def test_float32_logits(directory, backend):
    expected = load_file(f"{directory}.expected.safetensors")
    model = load(directory, create_backend(BackendOptions(backend, "float32")))
    logits = all_logits(model, expected["input_ids"].tolist())
    assert (logits - expected["logits"]).abs().max() < TOLERANCES[directory.parent.name]


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_qkv_is_fused_exactly_where_its_groups_line_up(backend):
    model = load(FIXTURES / "exl2" / "qwen2-exl2", create_backend(BackendOptions(backend)))
    assert model.fused_qkv == [False, True]


def test_a_backend_may_decline_to_fuse_and_gives_the_same_logits():
    directory, token_ids = FIXTURES / "exl2" / "qwen2-exl2", list(range(3, 40))
    declining = create_backend(BackendOptions("cpu"))
    declining.fuses_matrices = False
    fused = load(directory, create_backend(BackendOptions("cpu")))
    separate = load(directory, declining)
    assert separate.fused_qkv == [False, False]
    assert all_logits(fused, token_ids).equal(all_logits(separate, token_ids))
