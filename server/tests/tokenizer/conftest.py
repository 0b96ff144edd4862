import json
import tempfile

import pytest
from huggingface_hub import constants

from text_generation_server.checkpoint import transformers_call
from tokenizer_files import byte_level, write_files


@pytest.fixture
def model(tmp_path, monkeypatch):
    """A model's text files, and an empty cache."""
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setattr(tempfile, "tempdir", str(write_files(tmp_path / "temporary", {})))
    contents = {"config.json": {"model_type": "llama"}, "tokenizer.json": byte_level()}
    return write_files(tmp_path / "model", contents)


@pytest.fixture
def conversions(monkeypatch):
    """Lists the conversions, and runs them in this process, which has transformers already."""
    made = []

    def run(subject, function, sources, directory):
        made.append(directory)
        return json.dumps(function(sources, directory)).encode()

    monkeypatch.setattr(transformers_call, "_run", run)
    return made
