"""The real GPT-2, whose tensors are named as in 2019, against transformers."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from passes import all_logits, load
from text_generation_server.backends.cpu import CpuBackend
from text_generation_server.quantize.convert import convert
from text_generation_server.quantize.options import FormatName, Options

GPT2 = "openai-community/gpt2"
TEXT = (
    "The lighthouse keeper climbed the stairs each evening, trimmed the wick, and wrote the "
    "weather in a book that nobody else would read. In winter the supply boat came once a month."
)


@pytest.fixture(scope="module")
def expected():
    token_ids = AutoTokenizer.from_pretrained(GPT2).encode(TEXT)
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(GPT2)(torch.tensor([token_ids])).logits[0]
    return token_ids, logits.log_softmax(dim=1)


def test_log_probabilities_match_transformers(expected):
    token_ids, theirs = expected
    ours = all_logits(load(GPT2, CpuBackend("float32", 1)), token_ids, chunk=16)
    torch.testing.assert_close(ours.log_softmax(dim=1), theirs, atol=1e-3, rtol=0)


def test_it_is_close_to_the_original_once_quantized(expected, tmp_path):
    token_ids, theirs = expected
    convert(GPT2, None, tmp_path / "gptq", Options(FormatName.GPTQ, 8))
    ours = all_logits(load(tmp_path / "gptq", CpuBackend("float32", 1)), token_ids)
    divergence = (theirs.exp() * (theirs - ours.log_softmax(dim=1))).sum(dim=1).mean()
    assert 0 < divergence < 0.005  # 4 bits give about 0.1, and each bit divides that by 4.
