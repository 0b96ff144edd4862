"""The check that an altered copy of a fixture still is the same model."""

from functools import cache

from safetensors.torch import load_file

from checkpoint_files import fixture_path
from passes import all_logits, load
from text_generation_server.backends import BackendOptions, create_backend


def logprobs(model_id, token_ids=range(3, 23)):
    model = load(model_id, create_backend(BackendOptions("cpu", "float32", threads=1)))
    return all_logits(model, list(token_ids)).log_softmax(-1)


@cache
def _clean(name):
    return logprobs(fixture_path(name))


def assert_same_as_fixture(model_id, name):
    """To the bit. Other tests hold the fixture itself to transformers' logits."""
    assert logprobs(model_id).equal(_clean(name))


def assert_matches_transformers(model_id, name):
    """For a copy whose weights are equal, but are summed in another order."""
    expected = load_file(f"{fixture_path(name)}.expected.safetensors")
    found = logprobs(model_id, expected["input_ids"].tolist())
    assert (found - expected["logits"].log_softmax(-1)).abs().max() < 0.002
