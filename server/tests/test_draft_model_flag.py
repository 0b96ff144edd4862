"""`--draft-model` takes a model that can draft for the target, and refuses others by name."""

import json

import pytest

from checkpoint_files import copy_fixture, fixture_path
from text_generation_server.cli.download import download_weights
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
