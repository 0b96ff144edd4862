"""`--draft-model` takes a model that can draft for the target, and refuses others by name."""

import json

import pytest
import torch

from checkpoint_files import copy_fixture, fixture_path
from passes import all_logits, load
from random_models import CASES, save_random_model
from text_generation_server.backends.cpu import CpuBackend
from text_generation_server.cli.commits import Commits
from text_generation_server.cli.download import download_weights
from text_generation_server.cli.draft_model import draft_checkpoint
from text_generation_server.distributed import DistributedInfo
from text_generation_server.runner.model import Model
from text_generation_server.utils.errors import UserError

MODEL = fixture_path("qwen2-exl2")


@pytest.fixture
def draft(tmp_path):
    return copy_fixture("qwen2-exl2", tmp_path)


def edit(path, change):
    values = json.loads(path.read_text())
    change(values)
    path.write_text(json.dumps(values))


def check(draft):
    download_weights(str(MODEL), draft_model=str(draft))


def test_added_tokens_may_differ_but_no_others(draft):
    def add_token(tokenizer):
        last = tokenizer["added_tokens"][-1]
        tokenizer["added_tokens"].append(last | {"id": 500, "content": "<new>"})

    def swap_tokens(tokenizer):
        vocab = tokenizer["model"]["vocab"]
        vocab["a"], vocab["b"] = vocab["b"], vocab["a"]

    edit(draft / "tokenizer.json", add_token)
    check(draft)
    edit(draft / "tokenizer.json", swap_tokens)
    with pytest.raises(UserError, match=r"another tokenizer .* 2 tokens .* 'b' there and 'a' in"):
        check(draft)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "qwen3_5_text"}, "has recurrent layers"),
        ({"model_type": "opt"}, "must be of a native family"),
    ],
)
def test_an_architecture_that_cannot_draft_is_refused_before_its_weights(tmp_path, config, cause):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=f"--draft-model {tmp_path}: .*{cause}"):
        check(tmp_path)


def test_one_folder_of_weights_cannot_serve_both_models(draft, monkeypatch):
    monkeypatch.setenv("WEIGHTS_CACHE_OVERRIDE", str(MODEL))
    with pytest.raises(UserError, match="WEIGHTS_CACHE_OVERRIDE holds the weights of one model"):
        check(draft)


def rounded(directory):
    return draft_checkpoint(str(directory), Commits(), None, DistributedInfo(rank=1, world_size=2))


def test_dense_weights_are_rounded_to_the_nearest_of_32_levels(tmp_path):
    weights = save_random_model(tmp_path, "llama", hidden_size=64).state_dict()
    checkpoint, down = rounded(tmp_path), "model.layers.0.mlp.down_proj"
    for module, read in [
        (down, checkpoint.matrix),  # Its 75 inputs end within a block.
        ("model.embed_tokens", checkpoint.table),
        ("lm_head", checkpoint.head),
    ]:
        dense = weights[f"{module}.weight"].T
        matrix = read(module, *dense.shape)
        assert {group.bits for group in matrix.groups} == {5}
        for block, exact in zip(matrix.dequantize().split(32), dense.split(32), strict=True):
            step = exact.abs().amax(dim=0) / 16
            # The last half step on the side opposite the extreme has no level of its own.
            allowed = torch.where(exact.abs() > 15.4 * step, 1.02, 0.51) * step
            assert ((block - exact).abs() <= allowed).all()


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", CASES)
def test_every_family_is_refused_or_predicts_much_the_same_when_rounded(tmp_path, case):
    # Tables are rounded only if they are whole blocks wide. One case's factors fix its width.
    save_random_model(tmp_path, case, hidden_size=48 if case == "phi3-longrope" else 64)
    dense, tokens = load(tmp_path, CpuBackend(threads=1)), list(range(3, 40))
    if dense.caches.states:
        with pytest.raises(UserError, match="has recurrent layers"):
            rounded(tmp_path)
        return
    draft = Model(rounded(tmp_path), CpuBackend(threads=1))
    logits = [all_logits(model, tokens).flatten() for model in (dense, draft)]
    assert torch.cosine_similarity(*logits, dim=0) > 0.8
