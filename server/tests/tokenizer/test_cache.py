import errno
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import constants
from transformers import AutoTokenizer

from text_generation_server.checkpoint import tokenizer, transformers_call
from text_generation_server.checkpoint.tokenizer import tekken
from text_generation_server.utils.errors import UserError
from tokenizer_files import TEXTS, write_files

SETTINGS = {"eos_token": "<|end|>", "split_special_tokens": True}


def test_a_cold_start_keeps_transformers_out_of_the_process(model, tmp_path, monkeypatch):
    before = set(write_files(model, {"tokenizer_config.json": SETTINGS}).iterdir())
    monkeypatch.setenv("HF_ASSETS_CACHE", constants.HF_ASSETS_CACHE)
    script = (
        "import pathlib, sys; from text_generation_server.checkpoint import tokenizer;"
        "tokenizer.prepare(pathlib.Path(sys.argv[1])); assert 'transformers' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, model], check=True)

    monkeypatch.delattr(transformers_call, "_run")
    loaded, expected = tokenizer.load(model), AutoTokenizer.from_pretrained(model)
    assert [loaded.encode(text).ids for text in TEXTS] == expected(TEXTS).input_ids
    assert tokenizer.special_tokens(model) == {"eos_token": "<|end|>"}
    assert set(model.iterdir()) == before


def test_only_what_decides_the_ids_asks_for_a_new_conversion(model, conversions, monkeypatch):
    first = tokenizer.prepare(write_files(model, {"tokenizer_config.json": SETTINGS}))
    unrelated = {
        "config.json": {"model_type": "llama", "hidden_size": 8},
        "tokenizer_config.json": SETTINGS | {"tokenizer_file": "/absent"},
    }
    assert tokenizer.prepare(write_files(model, unrelated)) == first
    only_for_the_router = {
        "generation_config.json": {"eos_token_id": 7},
        "tokenizer_config.json": SETTINGS | {"chat_template": "a"},
    }
    assert tokenizer.prepare(write_files(model, only_for_the_router)) != first
    assert len(conversions) == 1

    for change in ({"added_tokens.json": {"<a>": 480}}, {"config.json": {"model_type": "qwen2"}}):
        tokenizer.prepare(write_files(model, change))
    monkeypatch.setattr(transformers_call, "version", lambda name: "99")
    tokenizer.prepare(model)
    assert len(conversions) == 4
    monkeypatch.setattr(tekken, "__file__", __file__)  # As if a release had changed its code.
    tokenizer.prepare(model)
    assert len(conversions) == 5


@pytest.mark.parametrize("damage", [lambda old: old[:10], lambda old: old.replace(b"7", b"8")])
def test_a_damaged_entry_is_made_again(model, conversions, damage):
    entries = {path: path.read_bytes() for path in tokenizer.prepare(model).parent.iterdir()}
    assert len(entries) == 2  # The conversion, and the router's file.
    for path, whole in entries.items():
        path.write_bytes(damage(whole))
        assert path.read_bytes() != whole
        tokenizer.prepare(model)
        assert path.read_bytes() == whole


def test_without_a_cache_the_temporary_folder_serves_if_private(model, conversions, tmp_path):
    (tmp_path / "assets").touch()  # Permissions would not stop root.
    path = tokenizer.prepare(model)
    assert path.is_relative_to(tmp_path / "temporary")
    assert tokenizer.prepare(model) == path
    assert len(conversions) == 1

    path.parent.chmod(0o777)
    with pytest.raises(UserError, match=r"others can write to .* set HF_ASSETS_CACHE"):
        tokenizer.prepare(model)


def test_a_full_disk_leaves_no_file(model, conversions, tmp_path, monkeypatch):
    def write_half(path, content):
        if not path.name.startswith("."):  # The copy that transformers reads.
            return write_bytes(path, content)
        write_bytes(path, content[: len(content) // 2])
        raise OSError(errno.ENOSPC, "No space left on device")

    write_bytes = Path.write_bytes
    before = {path for path in tmp_path.rglob("*") if path.is_file()}
    monkeypatch.setattr(Path, "write_bytes", write_half)
    with pytest.raises(UserError, match=r"Cannot keep the tokenizer .*No space left"):
        tokenizer.prepare(model)
    assert {path for path in tmp_path.rglob("*") if path.is_file()} == before
