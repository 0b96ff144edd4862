"""The lines that end a run. `make check-readers` compares them with the readers' own loaders."""

import pytest
import torch

from checkpoint_files import edit_json
from dense_twins import make_dense_twin, write_text
from logged import logged_from
from random_models import save_random_model
from text_generation_server.quantize.convert import convert
from text_generation_server.quantize.options import Calibration, FormatName, Options

EXL2, GPTQ, AWQ = FormatName.EXL2, FormatName.GPTQ, FormatName.AWQ
COMPRESSED = FormatName.COMPRESSED_TENSORS

pytestmark = pytest.mark.usefixtures("one_thread")


def verdicts(source, options):
    """What a run says of each reader, after its name and release."""
    with logged_from("INFO") as lines:
        convert(str(source), None, source.parent / "out", options, overwrite=True)
    others = lines[lines.index("Shardline takes this checkpoint") + 1 :][:4]
    return {name: verdict for name, _, verdict in (line.split(" ", 2) for line in others)}


def test_the_flags_that_the_default_run_names_suit_every_reader(tmp_path):
    source = make_dense_twin("llama-awq", tmp_path / "dense", num_hidden_layers=1)
    calibration = Calibration(write_text(tmp_path / "text"), samples=2, length=16)
    said = verdicts(source, Options(GPTQ, 4, calibration=calibration))
    assert said["vLLM"].endswith("; use --sym --static-groups")
    assert said["GPTQModel"].endswith("; use --sym")
    assert said["transformers"] == said["exllamav2"] == "takes it"
    remedied = Options(GPTQ, 4, calibration=calibration, sym=True, static_groups=True)
    assert set(verdicts(source, remedied).values()) == {"takes it"}


@pytest.mark.parametrize(
    ("case", "options", "reader", "outcome", "flags"),
    [
        ("llama", Options(GPTQ, 3, sym=True), "vLLM", "does not", "--bits 4"),
        ("llama", Options(GPTQ, 4, 64, sym=True), "vLLM", "does not", "--group-size 32"),
        ("llama", Options(GPTQ, 4, -1, act_order=True, sym=True), "vLLM", "takes it", ""),
        ("llama", Options(GPTQ, 4, act_order=True), "vLLM", "does not", "--sym --no-act-order"),
        ("llama", Options(GPTQ, 8, 96), "exllamav2", "does not", "--bits 4 --group-size 32"),
        ("llama", Options(GPTQ, 4, 96), "transformers", "does not", "--group-size 32"),
        ("llama", Options(COMPRESSED, 8, sym=False), "vLLM", "may take it", "--sym"),
        ("llama", Options(EXL2, 4), "GPTQModel", "does not", "--format gptq --sym"),
        ("mixtral", Options(AWQ, 4), "transformers", "does not", "--format compressed-tensors"),
        ("gemma3", Options(AWQ, 4), "exllamav2", "does not", "--format exl2"),
        ("gemma3", Options(EXL2, 4), "exllamav2", "does not", ""),  # It has another sliding base.
        ("smollm3", Options(AWQ, 4), "exllamav2", "does not", ""),
        ("mistral-window", Options(EXL2, 4), "exllamav2", "takes it, but", ""),
    ],
)
def test_a_verdict_comes_with_the_flags_that_would_change_it(
    case, options, reader, outcome, flags, tmp_path
):
    sizes = {"hidden_size": 64, "intermediate_size": 96}
    save_random_model(tmp_path / "dense", case, torch.float16, **sizes)
    verdict, _, remedy = verdicts(tmp_path / "dense", options)[reader].partition("; use ")
    assert verdict.startswith(outcome)
    assert remedy == flags


def test_nothing_is_promised_for_a_family_that_was_not_tried(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "v_head_dim": 32}
    save_random_model(tmp_path / "dense", "deepseek-v3", torch.float16, **sizes)
    edit_json(tmp_path / "dense/config.json", model_type="kimi_k2")
    assert verdicts(tmp_path / "dense", Options(COMPRESSED, 4))["vLLM"].startswith("may take it")
