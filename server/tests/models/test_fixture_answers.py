"""Every fixture checkpoint tokenizes its prompt and continues it as transformers did."""

import numpy as np
import pytest

from checkpoint_files import FIXTURES, shards_up_to
from expected import CHECKPOINTS, MAX_FLOAT32_ERROR, MAX_MEAN_DEFAULT_ERROR, Expected
from passes import all_logits, load
from shard_threads import run_shards
from text_generation_server.backends import BackendOptions, create_backend
from text_generation_server.checkpoint import tokenizer

pytestmark = pytest.mark.parametrize("checkpoint", CHECKPOINTS)


def compare(checkpoint, expected, dtype, shards=1):
    """Feeds the model the prompt and the expected tokens.

    Returns the greedy choice at each step, and the log-probability errors of the prompt's tokens
    and of the generated ones, with the five likeliest first tokens among the latter.
    """
    directory, prompt, greedy = FIXTURES / checkpoint, expected.input_ids, expected.greedy_ids

    def run(group):
        model = load(directory, create_backend(BackendOptions("cpu", dtype, 1), group))
        return all_logits(model, prompt + greedy[:-1], chunk=len(prompt))

    logits = run_shards(shards_up_to(shards, directory), run)[0]
    logprobs = logits[:, : tokenizer.load(directory).get_vocab_size()].log_softmax(dim=1).numpy()
    generated = logprobs[len(prompt) - 1 :]
    errors = np.abs(logprobs[: len(prompt)] - expected.logprobs[:, : logprobs.shape[1]])
    first_errors = errors[-1, generated[0].argsort()[-5:]]
    steps = zip(generated, greedy, expected.greedy_logprobs, strict=False)
    later_errors = [abs(row[token] - logprob) for row, token, logprob in steps]
    prompt_errors = errors[range(len(prompt) - 1), prompt[1:]]
    return generated.argmax(axis=1).tolist(), prompt_errors, [*first_errors, *later_errors]


def test_the_prompt_gets_the_expected_ids(checkpoint):
    expected = Expected(checkpoint)
    assert tokenizer.load(FIXTURES / checkpoint).encode(expected.prompt).ids == expected.input_ids


@pytest.mark.parametrize("shards", [1, 2, 4])
def test_float32_gives_the_expected_tokens_and_logprobs(checkpoint, shards):
    expected = Expected(checkpoint)
    choices, prompt_errors, generated_errors = compare(checkpoint, expected, "float32", shards)
    assert choices == expected.greedy_ids
    tolerance = MAX_FLOAT32_ERROR[checkpoint.split("/")[0]]
    assert np.max([*prompt_errors, *generated_errors]) <= tolerance


def test_the_default_dtype_stays_close(checkpoint):
    _, prompt_errors, generated_errors = compare(checkpoint, Expected(checkpoint), None)
    assert np.mean(prompt_errors) < MAX_MEAN_DEFAULT_ERROR
    assert np.mean(generated_errors) < MAX_MEAN_DEFAULT_ERROR
