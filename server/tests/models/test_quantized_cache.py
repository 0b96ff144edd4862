"""Whole models with `--kv-cache-dtype int8` and `int4`."""

import pytest

from generic_models import load_generic
from passes import all_logits, load
from random_models import SIZES, save_random_model
from shard_threads import run_shards
from text_generation_server.backends import BackendOptions, create_backend
from text_generation_server.distributed.group import ALONE
from text_generation_server.utils.errors import UserError

TOKEN_IDS = [7 * index % SIZES["vocab_size"] for index in range(40)]


def backend(kv_cache_dtype, name="cpu", group=ALONE):
    return create_backend(BackendOptions(name, "float32", 1, kv_cache_dtype), group)


def distance(logits, expected):
    return float((logits - expected).norm() / expected.norm())


def assert_quantized_like_the_reference(logits, directory):
    """The kernels' 8-bit queries and weights must cost less than half of what int4 does."""
    exact, expected = (
        all_logits(load(directory, backend(dtype, "reference")), TOKEN_IDS)
        for dtype in (None, "int4")
    )
    print(distance(logits, expected), distance(exact, expected))
    assert distance(logits, expected) < distance(exact, expected) / 2


# They have soft-capping, shared caches and heads of two sizes, sinks, and recurrent layers.
@pytest.mark.parametrize("case", ["llama", "gemma2", "gemma4", "gpt-oss", "qwen35"])
def test_families(tmp_path, case):
    save_random_model(tmp_path, case)
    model = load(tmp_path, backend("int4"))
    logits = all_logits(model, TOKEN_IDS)
    assert_quantized_like_the_reference(logits, tmp_path)
    assert all_logits(model, TOKEN_IDS, chunk=3).equal(logits)


def test_shards(tmp_path):
    save_random_model(tmp_path, "llama")
    first, second = run_shards(
        2, lambda group: all_logits(load(tmp_path, backend("int4", group=group)), TOKEN_IDS)
    )
    assert first.equal(second)
    assert_quantized_like_the_reference(first, tmp_path)


def test_the_generic_path(tmp_path):
    save_random_model(tmp_path, "llama")
    logits = all_logits(load_generic(tmp_path, backend("int4")), TOKEN_IDS)
    assert_quantized_like_the_reference(logits, tmp_path)


@pytest.mark.parametrize("name", ["cpu", "reference"])
def test_latent_attention_is_refused(tmp_path, name):
    save_random_model(tmp_path, "deepseek-v3")
    with pytest.raises(UserError, match=r"int8 does not support this model's latent attention"):
        load(tmp_path, backend("int8", name))
