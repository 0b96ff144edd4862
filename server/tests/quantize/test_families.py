"""The newer families in every format: quantized, served, and read by transformers."""

import re
import shutil
from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from checkpoint_files import fixture_path, read_json, read_tensors
from dense_twins import write_text
from dequantized import load_into_transformers
from passes import all_logits, load
from random_models import CASES, save_random_model
from shard_threads import run_shards
from text_generation_server.backends.cpu import CpuBackend
from text_generation_server.checkpoint import Checkpoint
from text_generation_server.inspection.inspect import inspect_checkpoint
from text_generation_server.quantize.calibrated import Quantizer
from text_generation_server.quantize.convert import convert
from text_generation_server.quantize.evaluate import evaluate
from text_generation_server.quantize.options import Calibration, FormatName, Options

pytestmark = pytest.mark.usefixtures("one_thread")

FORMATS = [Options(FormatName.EXL2, 5), Options(FormatName.GPTQ, 4, 32), Options(FormatName.AWQ, 4)]


OLDER = ["qwen3", "gemma", "gemma3", "phi3", "mixtral", "qwen3-moe", "gpt2", "smollm3"]
# Each with the format that is not left to the exhaustive tests.
NEWER = {
    "qwen35": "exl2",
    "qwen35-moe": "exl2",
    "qwen3-next": "gptq",
    "lfm2": "awq",
    "lfm2-moe": None,
    "gemma4": "exl2",
    "gemma4-moe": "gptq",
    "ministral3": None,
    "gpt-oss": "awq",
    "glm4-moe": None,
    "glm4-moe-lite": None,
    "deepseek-v3": "gptq",
}
CONVERSIONS = [
    pytest.param(
        case,
        options,
        id=f"{case}-{options.format}",
        marks=() if case in OLDER or NEWER[case] == options.format else pytest.mark.exhaustive,
    )
    for case in (*OLDER, *NEWER)
    for options in FORMATS
]


def save_source(directory, case, dtype=torch.float16):
    fixture = fixture_path("llama-awq")
    vocab_size = read_json(fixture / "config.json")["vocab_size"]
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_key_value_heads": 2}
    sizes |= {"n_inner": 96} if case == "gpt2" else {}
    if "kv_lora_rank" in CASES[case][1]:  # GPTQ needs a multiple of 32 outputs.
        sizes |= {"num_key_value_heads": 4, "qk_rope_head_dim": 32}
    save_random_model(directory, case, dtype, vocab_size=vocab_size, **sizes)
    return with_tokenizer(directory)


def with_tokenizer(directory):
    for path in fixture_path("llama-awq").glob("tokenizer*"):
        shutil.copyfile(path, directory / path.name)
    return directory


def write(source, name, options):
    convert(str(source), None, source.parent / name, options)
    return source.parent / name


def assert_served_as_its_twin(written, shard_counts):
    token_ids = torch.arange(3, 40)
    model = load_into_transformers(Checkpoint.open(str(written)), exactly=True)
    expected = model(token_ids[None]).logits[0].detach()

    def work(group):
        return all_logits(load(written, CpuBackend("float32", 1, group=group)), token_ids.tolist())

    for shards in shard_counts:
        torch.testing.assert_close(run_shards(shards, work)[0], expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(("case", "options"), CONVERSIONS)
def test_calibration_beats_rounding_and_the_result_is_served_exactly(tmp_path, case, options):
    source = save_source(tmp_path / "dense", case)
    calibration = Calibration(write_text(tmp_path / "text"), samples=8, length=96, own_samples=1)
    written = write(source, "calibrated", replace(options, calibration=calibration))
    original, unseen = Checkpoint.open(str(source)), write_text(tmp_path / "unseen", seed=1)
    calibrated, rounded = (
        evaluate(Checkpoint.open(str(each)), original, unseen, 4, 96).comparison.divergence
        for each in (written, write(source, "rounded", options))
    )
    assert calibrated < 0.8 * rounded
    assert_served_as_its_twin(written, (1, 2))
    if case in NEWER:
        assert_served_as_its_twin(tmp_path / "rounded", (1,))
        report = inspect_checkpoint(str(written))
        assert (report.problems, report.warnings) == ([], [])


@pytest.mark.parametrize(
    ("case", "options", "dense"),
    [
        ("qwen35-moe", FORMATS[1], {"in_proj_a", "in_proj_b", "gate", "shared_expert_gate"}),
        ("deepseek-v3", FORMATS[2], {"kv_b_proj", "gate"}),
        (
            "gemma4",
            FORMATS[0],
            {"per_layer_model_projection", "per_layer_input_gate", "per_layer_projection"},
        ),
    ],
)
def test_the_config_names_the_matrices_that_stay_dense(tmp_path, case, options, dense):
    written = write(save_source(tmp_path / "dense", case), "out", options)
    tensors = read_tensors(written)
    modules = {name.rpartition(".")[0] for name in tensors}
    stored = {
        name.removesuffix(".weight")
        for name, tensor in tensors.items()
        if name.endswith(".weight") and tensor.ndim == 2 and not re.search("embed_|lm_head", name)
    }
    assert {module.rpartition(".")[2] for module in stored} == dense

    settings = read_json(written / "config.json")["quantization_config"]
    if options.format is FormatName.GPTQ:
        patterns = [key.removeprefix("-:") for key in settings["dynamic"]]
        assert {m for m in modules if any(re.match(each, m) for each in patterns)} == stored
    else:
        assert set(settings["modules_to_not_convert"]) == stored


@pytest.mark.parametrize(
    ("case", "suffix"), [("qwen35", ".A_log"), ("glm4-moe", ".e_score_correction_bias")]
)
def test_decay_rates_and_selection_biases_keep_float32(tmp_path, case, suffix):
    source = save_source(tmp_path / "dense", case, torch.float32)
    before, after = (
        {name: tensor for name, tensor in read_tensors(each).items() if name.endswith(suffix)}
        for each in (source, write(source, "out", FORMATS[0]))
    )
    assert before
    torch.testing.assert_close(after, before, atol=0, rtol=0)


def test_shared_keys_and_values_survive_an_interruption(tmp_path, monkeypatch):
    source = save_source(tmp_path / "dense", "gemma4")
    options = replace(FORMATS[2], calibration=Calibration(write_text(tmp_path / "text"), 3, 24))
    expected = read_tensors(write(source, "whole", options))
    quantize, calls = Quantizer.block, []

    def interrupt_the_first_reader(*arguments):
        calls.append(None)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return quantize(*arguments)

    monkeypatch.setattr(Quantizer, "block", interrupt_the_first_reader)
    with pytest.raises(KeyboardInterrupt):
        write(source, "out", options)
    resumed = read_tensors(write(source, "out", options))
    assert len(calls) == 5
    torch.testing.assert_close(resumed, expected, atol=0, rtol=0)


def test_a_multimodal_model_gives_what_its_language_model_does(tmp_path):
    alone = save_source(tmp_path / "text-only", "qwen35")
    text = AutoModelForCausalLM.from_pretrained(alone)
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    config = AutoConfig.for_model(
        "qwen3_5", text_config=text.config.to_dict(), vision_config=vision | {"out_hidden_size": 64}
    )
    whole = AutoModelForImageTextToText.from_config(config, dtype=torch.float16)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.save_pretrained(tmp_path / "whole")

    options = replace(FORMATS[1], calibration=Calibration(samples=2, length=12))
    written = write(with_tokenizer(tmp_path / "whole"), "out", options)
    expected = read_tensors(write(alone, "expected", options))
    torch.testing.assert_close(read_tensors(written), expected, atol=0, rtol=0)
    assert read_json(written / "config.json")["architectures"] == ["Qwen3_5ForCausalLM"]
    assert_served_as_its_twin(written, (1,))


@pytest.mark.parametrize("options", FORMATS, ids=lambda options: options.format)
def test_phi3_has_the_module_names_that_each_formats_readers_expect(tmp_path, options):
    names = read_tensors(write(save_source(tmp_path / "dense", "phi3"), "out", options))
    apart = {"q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"}
    expected = apart if options.format is FormatName.EXL2 else {"qkv_proj", "gate_up_proj"}
    modules = {name.split(".")[-2] for name in names if "_proj" in name}
    assert modules == expected | {"o_proj", "down_proj"}


@pytest.mark.parametrize("scaling", [True, False])
def test_only_scaling_changes_the_activations_that_adapters_read(tmp_path, scaling):
    source = save_source(tmp_path / "dense", "qwen3")
    calibration = Calibration(write_text(tmp_path / "text"), 2, 64, scaling=scaling)
    written = write(source, "out", replace(FORMATS[1], calibration=calibration))
    assert Checkpoint.open(str(written)).has_rescaled_activations == scaling
    stored = read_tensors(written)
    norms = {name: tensor for name, tensor in read_tensors(source).items() if "layernorm" in name}
    assert [stored[name].equal(norms[name]) for name in norms] == [not scaling] * 6
