import errno
import subprocess
import sys
import tempfile

import pytest
from huggingface_hub import constants
from transformers import AutoTokenizer

from text_generation_server.checkpoint import tokenizer, tokenizer_cache, tokenizer_conversion
from text_generation_server.utils.errors import UserError
from tokenizer_files import TEXTS, byte_level, write_files

SETTINGS = {"eos_token": "<|end|>", "split_special_tokens": True}


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setattr(tempfile, "tempdir", str(write_files(tmp_path / "temporary", {})))
    contents = {
        "config.json": {"model_type": "llama"},
        "tokenizer.json": byte_level(),
        "tokenizer_config.json": SETTINGS,
    }
    return write_files(tmp_path / "model", contents)


@pytest.fixture
def conversions(monkeypatch):
    """Has an item for each one. They run in this process, which has transformers already."""
    made = []

    def convert(sources, directory):
        made.append(directory)
        return tokenizer_conversion.convert(sources, directory)

    monkeypatch.setattr(tokenizer, "_convert_in_subprocess", convert)
    return made


def test_a_cold_start_keeps_transformers_out_of_the_process(model, tmp_path, monkeypatch):
    before = set(model.iterdir())
    monkeypatch.setenv("HF_ASSETS_CACHE", constants.HF_ASSETS_CACHE)
    script = (
        "import pathlib, sys; from text_generation_server.checkpoint import tokenizer;"
        "tokenizer.prepare(pathlib.Path(sys.argv[1])); assert 'transformers' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, model], check=True)

    monkeypatch.delattr(tokenizer, "_convert_in_subprocess")
    loaded, expected = tokenizer.load(model), AutoTokenizer.from_pretrained(model)
    assert [loaded.encode(text).ids for text in TEXTS] == expected(TEXTS).input_ids
    assert tokenizer.special_tokens(model) == {"eos_token": "<|end|>"}
    assert set(model.iterdir()) == before


def test_only_what_decides_the_ids_asks_for_a_new_conversion(model, conversions, monkeypatch):
    first = tokenizer.prepare(model)
    unrelated = {
        "config.json": {"model_type": "llama", "hidden_size": 8},
        "tokenizer_config.json": SETTINGS | {"chat_template": "a", "tokenizer_file": "/absent"},
    }
    assert tokenizer.prepare(write_files(model, unrelated)) == first
    assert len(conversions) == 1

    for change in ({"added_tokens.json": {"<a>": 480}}, {"config.json": {"model_type": "qwen2"}}):
        tokenizer.prepare(write_files(model, change))
    monkeypatch.setattr(tokenizer, "version", lambda name: "99")
    tokenizer.prepare(model)
    assert len(conversions) == 4


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json", "conversion.json"])
def test_a_damaged_entry_is_made_again(model, conversions, name):
    path = tokenizer.prepare(model) / name
    whole = path.read_bytes()
    path.write_bytes(whole[:10])
    assert (tokenizer.prepare(model) / name).read_bytes() == whole


def test_without_a_cache_the_temporary_folder_serves_if_private(model, conversions, tmp_path):
    (tmp_path / "assets").touch()  # Permissions would not stop root.
    folder = tokenizer.prepare(model)
    assert folder.is_relative_to(tmp_path / "temporary")
    assert tokenizer.prepare(model) == folder
    assert len(conversions) == 1

    folder.parent.chmod(0o777)
    with pytest.raises(UserError, match=r"others can write to .* set HF_ASSETS_CACHE"):
        tokenizer.prepare(model)


def test_a_full_disk_leaves_no_file(model, conversions, tmp_path, monkeypatch):
    def write_half(path, text, encoding):
        path.write_bytes(text[: len(text) // 2].encode())
        raise OSError(errno.ENOSPC, "No space left on device")

    before = {path for path in tmp_path.rglob("*") if path.is_file()}
    monkeypatch.setattr(tokenizer_cache.Path, "write_text", write_half)
    with pytest.raises(UserError, match="No space left"):
        tokenizer.prepare(model)
    assert {path for path in tmp_path.rglob("*") if path.is_file()} == before
