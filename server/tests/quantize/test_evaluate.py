"""The figures of `evaluate`, against transformers and the fixtures' expected logits."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

from checkpoint_files import edit_tensors, fixture_path, read_tensors
from dense_twins import make_dense_twin, write_text
from gguf_files import expected_values, gguf_path
from text_generation_server import cli
from text_generation_server.checkpoint import Checkpoint
from text_generation_server.quantize.evaluate import evaluate
from text_generation_server.quantize.layerwise import LayerwiseModel
from text_generation_server.utils import logs
from text_generation_server.utils.errors import UserError


def test_the_command_prints_what_transformers_gives(tmp_path, monkeypatch):
    original, model = (make_dense_twin("qwen2-gptq", tmp_path / name) for name in "ab")
    head = read_tensors(model)["lm_head.weight"]
    edit_tensors(original, {"lm_head.weight": 5 * head})
    edit_tensors(model, {"lm_head.weight": 5 * head + 0.03 * torch.randn_like(head)})
    path = write_text(tmp_path / "text.txt")
    token_ids = AutoTokenizer.from_pretrained(model).encode(
        path.read_text(), add_special_tokens=False
    )
    windows = torch.tensor(token_ids[:150]).view(3, 50)
    with torch.no_grad():
        ours, theirs = (
            AutoModelForCausalLM.from_pretrained(each, dtype=torch.float32)(windows, labels=windows)
            for each in (model, original)
        )
    p, q = theirs.logits.log_softmax(-1), ours.logits.log_softmax(-1)
    divergence = torch.nn.functional.kl_div(q, p, log_target=True, reduction="sum") / 150
    agreement = 100 * (p.argmax(-1) == q.argmax(-1)).float().mean()

    monkeypatch.setattr(logs, "configure", lambda *_, **__: None)
    arguments = [model, "--text", path, "--against", original, "--samples", 3, "--length", 50]
    result = CliRunner().invoke(cli.app, ["evaluate", *map(str, arguments)])
    printed = [
        float(line.split(":")[1].split()[0].rstrip("%")) for line in result.stdout.splitlines()
    ]
    expected = [ours.loss.exp(), theirs.loss.exp(), divergence, agreement]
    assert printed == pytest.approx(list(map(float, expected)), rel=2e-3)

    comparison = evaluate(
        *(Checkpoint.open(str(each)) for each in (model, original)), path, 3, 50
    ).comparison
    by_window = (p.exp() * (p - q)).sum(-1).mean(-1)
    expected = [theirs.loss.exp(), divergence, by_window.std() / 3**0.5, agreement / 100]
    assert list(comparison) == pytest.approx(list(map(float, expected)), rel=2e-3)


def logits_by_layer(path, token_ids):
    model = LayerwiseModel(Checkpoint.open(str(path)), len(token_ids), "cpu")
    windows = model.embed(token_ids[None])
    for layer in range(model.layer_count):
        windows = model.run_block(layer, windows)
    return model.head()(windows[0].total[0])


@pytest.mark.parametrize("name", ["qwen35-moe", "gemma4", "gpt-oss", "deepseek-v3"])
def test_gguf_files_give_their_expected_logits(name):
    expected = expected_values(name)
    logits = logits_by_layer(gguf_path(name), expected["input_ids"])
    torch.testing.assert_close(
        logits[-len(expected["logits"]) :], expected["logits"], atol=0.002, rtol=0
    )


@pytest.mark.parametrize("name", ["gemma2-exl2", "qwen2-gptq", "gpt-neox-awq"])
def test_quantized_checkpoints_give_their_expected_logits(name):
    expected = load_file(f"{fixture_path(name)}.expected.safetensors")
    logits = logits_by_layer(fixture_path(name), expected["input_ids"])
    # EXL2's expected values come from weights rounded to float16.
    tolerance = 0.03 if name.endswith("exl2") else 0.002
    torch.testing.assert_close(logits, expected["logits"], atol=tolerance, rtol=0)


def test_short_text_and_unrelated_models_are_refused(tmp_path):
    model, other = (Checkpoint.open(str(fixture_path(n))) for n in ("qwen2-exl2", "llama-exl2"))
    path = write_text(tmp_path / "text.txt", words=100)
    with pytest.raises(UserError, match="but 8 windows need 4,096"):
        evaluate(model, None, path, 8)
    with pytest.raises(UserError, match="different vocabularies"):
        evaluate(model, other, path, 1, 16)
