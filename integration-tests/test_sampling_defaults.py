"""`generation_config.json`, from the checkpoint through the router to the sampler."""

import json
import shutil

import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper

from expected import Expected
from harness import FIXTURES, Launch

CHECKPOINT = "exl2/llama-exl2"
DEFAULTS = {"temperature": 4, "min_p": 0.3}


def test_the_defaults_give_the_distribution_of_transformers(tmp_path):
    model, expected = shutil.copytree(FIXTURES / CHECKPOINT, tmp_path / "m"), Expected(CHECKPOINT)
    (model / "generation_config.json").write_text(json.dumps(DEFAULTS | {"top_p": "high"}))
    body = {"prompt": expected.input_ids, "max_tokens": 1, "logprobs": 20}

    def likeliest(**fields):
        [choice] = launch.client().reply("/v1/completions", body | fields)["choices"]
        return sorted(choice["logprobs"]["top_logprobs"][0].values(), reverse=True)

    with Launch(model, "--api-dialect", "openai", "--dtype", "float32") as launch:
        by_default, unfiltered = likeliest(), likeliest(temperature=0)
    assert any("Sampling  temperature=4 min_p=0.3 by default" in line for line in launch.log)
    assert any("WARN" in line and "`top_p`" in line for line in launch.log)

    logits = torch.tensor(expected.logprobs[-1:])
    assert unfiltered == pytest.approx(logits[0].topk(20).values.tolist(), abs=0.06)
    logits = TemperatureLogitsWarper(float(DEFAULTS["temperature"]))(None, logits)
    logprobs = MinPLogitsWarper(DEFAULTS["min_p"])(None, logits).log_softmax(dim=1)
    kept = sorted(logprobs[logprobs.isfinite()].tolist(), reverse=True)
    assert 1 < len(kept) < 20
    assert by_default == pytest.approx(kept, abs=0.02)
