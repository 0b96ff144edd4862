"""Models that embed or rerank, on the CUDA backend."""

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from text_generation_server.backends import BackendOptions, create_backend

pytest.importorskip("sentence_transformers")  # A GPU machine may lack it.

from pooling_models import encode, load_runner, random_inputs, save_embedder, save_model, vectors_of

INPUTS = random_inputs([1, 19, 6])
NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs bfloat16")


def cuda(dtype):
    return create_backend(BackendOptions("cuda", dtype=dtype, threads=1, attention_kernel="triton"))


@pytest.mark.parametrize(
    ("dtype", "least_cosine"), [("float32", 0.99999), pytest.param(None, 0.999, marks=NEEDS_GPU)]
)
@pytest.mark.parametrize(("model_type", "mode"), [("bert", "mean"), ("qwen3", "lasttoken")])
def test_vectors_match_sentence_transformers(tmp_path, model_type, mode, dtype, least_cosine):
    expected = vectors_of(save_embedder(tmp_path, model_type, mode), INPUTS)
    actual = encode(load_runner(tmp_path, cuda(dtype)), INPUTS)
    assert torch.cosine_similarity(actual, expected).min() > least_cosine


def test_a_cross_encoder_gives_the_logits_of_transformers(tmp_path):
    model = save_model(tmp_path, "bert", AutoModelForSequenceClassification, num_labels=1)
    with torch.no_grad():
        expected = torch.cat([model(ids[None]).logits for ids in INPUTS])
    actual = encode(load_runner(tmp_path, cuda("float32")), INPUTS)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
