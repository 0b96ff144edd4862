import json
import shutil

import pytest
import torch
from typer.testing import CliRunner

from checkpoint_files import (
    copy_fixture,
    edit_json,
    edit_tensors,
    fixture_path,
    read_json,
    read_tensors,
)
from random_models import save_random_model
from stand_in_hub import MODEL, serving_hub
from text_generation_server import cli
from text_generation_server.backends.reference import ReferenceBackend
from text_generation_server.checkpoint import Checkpoint
from text_generation_server.inspection.inspect import inspect_checkpoint
from text_generation_server.inspection.printing import as_text
from text_generation_server.inspection.sizes import weight_sizes
from text_generation_server.runner.model import Model
from text_generation_server.utils import logs

FIXTURES = ["llama-exl2", "gemma2-exl2", "gpt-neox-gptq", "qwen2-gptq", "gpt-neox-awq", "llama-awq"]


def inspect(directory):
    return inspect_checkpoint(str(directory))


def random_model(directory, case, **changes):
    model = save_random_model(directory, case, torch.bfloat16, **changes)
    for path in fixture_path("llama-exl2").glob("tokenizer*"):
        shutil.copy(path, directory)
    return model


@pytest.mark.parametrize(
    "case",
    [
        "llama-tied-biased",
        "qwen3",
        "gemma3",
        "phi3",
        "mixtral",
        "qwen3-moe",
        "neox-parallel",
        "gpt2",
    ],
)
def test_memory_is_what_transformers_holds(tmp_path, case):
    model = random_model(tmp_path, case)
    report = inspect(tmp_path)
    assert (report.problems, report.complete) == ([], True)
    assert (report.family, report.format) == (model.config.model_type, "dense")
    assert report.weight_bytes == 2 * model.num_parameters()
    assert weight_sizes(Checkpoint.open(str(tmp_path))) == (16, report.weight_bytes)
    assert [layer.bits_per_weight for layer in report.layers] == [16] * 3
    assert (report.head == report.embedding) == model.config.tie_word_embeddings

    cache = model(torch.tensor([[1]]), use_cache=True).past_key_values
    values = sum(layer.keys.numel() + layer.values.numel() for layer in cache.layers)
    assert report.cache_bytes_per_token == 2 * values


MIXERS = {
    "qwen35-moe": ["gated_delta_net", "attention", "gated_delta_net"],
    "qwen3-next": ["gated_delta_net", "attention", "gated_delta_net"],
    "lfm2": ["short_convolution", "attention", "short_convolution"],
    "lfm2-moe": ["short_convolution", "attention", "short_convolution"],
    "gemma4": 2 * ["attention"] + 2 * ["shared_kv_attention"],
    "gemma4-moe": 3 * ["attention"],
    "ministral3": 3 * ["attention"],
    "gpt-oss": 3 * ["attention"],
    "glm4-moe": 3 * ["attention"],
    "deepseek-v3": 3 * ["latent_attention"],
}


@pytest.mark.parametrize("case", MIXERS)
def test_each_mixer_is_named_and_every_stored_tensor_is_counted(tmp_path, case):
    random_model(tmp_path, case)
    report, stored = inspect(tmp_path), read_tensors(tmp_path)
    assert (report.problems, report.complete) == ([], True)
    assert report.weight_bytes == sum(tensor.nbytes for tensor in stored.values())
    assert [layer.mixer for layer in report.layers] == MIXERS[case]
    assert ("Mixer" in as_text(report)) == (set(MIXERS[case]) != {"attention"})


def test_faults_in_per_layer_embeddings_are_found(tmp_path):
    random_model(tmp_path, "gemma4")
    table = read_tensors(tmp_path)["model.embed_tokens_per_layer.weight"]
    assert inspect(tmp_path).per_layer_embedding.stored_bytes == table.nbytes
    faults = {
        "model.embed_tokens_per_layer.weight": table[:-1].clone(),
        "model.per_layer_model_projection.weight": None,
        "model.per_layer_projection_norm.weight": torch.ones(3),
        "model.layers.2.per_layer_input_gate.weight": None,
    }
    edit_tensors(tmp_path, faults)
    problems = inspect(tmp_path).problems
    assert [sum(name in each for each in problems) for name in faults] == [1] * len(problems)


def test_sliding_layers_count_only_for_their_window(tmp_path):
    model = random_model(tmp_path, "gemma3", max_position_embeddings=2057)
    report = inspect(tmp_path)
    layers = model(torch.tensor([[1]]), use_cache=True).past_key_values.layers
    values = sum(layer.keys.numel() + layer.values.numel() for layer in layers if layer.is_sliding)
    assert (report.window, report.window_bytes_per_token) == (9, 2 * values)
    # One layer has 128 bytes for each of 2,057 tokens, and two have them for 9.
    assert "259.4 KiB for all 2,057" in as_text(report)


def test_a_quantized_cache_is_counted_unless_it_would_be_refused(tmp_path):
    random_model(tmp_path, "llama", num_hidden_layers=2, num_key_value_heads=2, head_dim=64)
    report = inspect(tmp_path)
    # Each of four heads has 64 elements of a key, 64 of a value, and three bytes of scales.
    assert report.quantized_cache_bytes_per_token == {"int8": 4 * 131, "int4": 4 * 75}
    assert "524 bytes in int8, 300 bytes in int4" in as_text(report)
    random_model(tmp_path, "deepseek-v3")
    assert inspect(tmp_path).quantized_cache_bytes_per_token is None


def test_a_recurrent_state_is_counted(tmp_path):
    random_model(tmp_path, "qwen35")
    report = inspect(tmp_path)
    # Two layers have 4 matrices of 16 by 32, and the last 3 inputs of 192 channels, in float32.
    assert report.state_bytes == 2 * (4 * 16 * 32 + 3 * 192) * 4
    assert "20.5 KiB for each request" in as_text(report)


@pytest.mark.parametrize("name", FIXTURES)
def test_a_fixture_is_as_its_files_and_a_real_load_show(name):
    directory = fixture_path(name)
    report = inspect(directory)
    assert (report.problems, report.format) == ([], name.rpartition("-")[2])

    surplus = (".inv_freq", ".attention.bias", ".masked_bias", ".q_perm")
    sizes = [t.nbytes for key, t in read_tensors(directory).items() if not key.endswith(surplus)]
    assert report.weight_bytes == sum(sizes)
    checkpoint = Checkpoint.open(str(directory))
    assert weight_sizes(checkpoint) == (report.bits_per_weight, sum(sizes))
    fused = Model(checkpoint, ReferenceBackend()).fused_qkv
    assert [layer.qkv_fused for layer in report.layers] == fused


def test_bits_are_those_that_the_quantizers_were_given():
    assert inspect(fixture_path("llama-exl2")).bits_per_weight == pytest.approx(3.6, abs=0.05)

    directory = fixture_path("llama-awq")
    group = read_json(directory / "quant_config.json")["q_group_size"]
    for layer in inspect(directory).layers:
        assert layer.bits_per_weight == 4 + (16 + 4) / group  # A scale and a zero point for each.
        assert [matrix.widths for matrix in layer.matrices] == [[4]] * 7


def test_a_layer_that_does_not_fuse_says_why(tmp_path):
    first, second = inspect(fixture_path("qwen2-exl2")).layers
    assert (first.qkv_fused, first.qkv_reason) == (False, "their bit widths differ")
    assert (second.qkv_fused, second.qkv_reason) == (True, None)

    directory, name = copy_fixture("qwen2-exl2", tmp_path), "model.layers.1.self_attn.k_proj"
    order = read_tensors(directory)[f"{name}.q_invperm"]
    edit_tensors(directory, {f"{name}.q_invperm": order.flip(0)})
    assert "apart: their input orders differ" in as_text(inspect(directory))


def test_shard_counts_follow_the_heads(tmp_path):
    random_model(tmp_path, "llama", num_attention_heads=6, num_key_value_heads=2)
    report = inspect(tmp_path)
    # Four shards would divide each KV head's three queries between two.
    assert (report.shard_counts, report.even_shard_counts) == ([1, 2, 3, 4, 5, 6], [1, 2, 6])


def test_every_problem_is_reported_once(tmp_path):
    directory = copy_fixture("qwen2-exl2", tmp_path)
    order = "model.layers.1.mlp.down_proj.q_invperm"
    faults = {
        "model.embed_tokens.weight": None,
        "model.layers.0.self_attn.q_proj.q_scale": None,
        "model.layers.0.post_attention_layernorm.weight": torch.ones(3),
        order: torch.zeros_like(read_tensors(directory)[order]),
        "model.norm.weight": torch.ones(128, dtype=torch.int32),
        "model.stranger.weight": torch.ones(3),
    }
    edit_tensors(directory, faults)
    edit_json(directory / "config.json", rope_scaling={"rope_type": "novel", "factor": 2})
    (directory / "tokenizer.json").unlink()
    (directory / "generation_config.json").write_text("{")

    report = inspect(directory)
    causes = [*faults, "novel", "no tokenizer.json", "generation_config.json"]
    assert [sum(cause in each for each in report.problems) for cause in causes] == [1] * 9
    assert (len(report.problems), report.complete, report.weight_bytes) == (9, True, None)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "novel"}, "'novel' is not supported"),
        ({"hidden_act": "novel"}, "`hidden_act`"),
        ({"num_hidden_layers": 10**9}, "`num_hidden_layers`"),
        ({"num_hidden_layers": 500}, "describes 500 layers"),
        ({"num_attention_heads": 10**9, "intermediate_size": 10**9}, "`num_attention_heads`"),
        ({"quantization_config": {"quant_method": "novel"}}, "novel"),
    ],
)
def test_a_problem_that_hides_others_says_so(tmp_path, change, cause):
    directory = copy_fixture("llama-exl2", tmp_path)
    edit_json(directory / "config.json", **change)
    (directory / "tokenizer.json").unlink()
    report = inspect(directory)
    assert {cause in problem for problem in report.problems if "tokenizer" not in problem} == {True}
    assert "no tokenizer.json" in as_text(report)
    assert as_text(report).endswith("until that is put right.")


def test_an_absurd_size_is_reported_for_each_matrix_that_it_reaches(tmp_path):
    directory = copy_fixture("llama-exl2", tmp_path)
    edit_json(directory / "config.json", intermediate_size=10**9)
    report = inspect(directory)
    for name in ("gate_proj", "up_proj", "down_proj"):
        assert sum(name in problem for problem in report.problems) == len(report.layers)
    assert (len(report.problems), report.complete) == (3 * len(report.layers), True)


def test_a_model_on_the_hub_is_not_downloaded(tmp_path, monkeypatch):
    directory = fixture_path("qwen2-exl2")
    local = inspect(directory)
    with serving_hub(tmp_path, monkeypatch) as hub:
        hub.branches["4bpw"] = {path.name: path.read_bytes() for path in directory.iterdir()}
        remote = inspect_checkpoint(MODEL, "4bpw")
    assert (remote.problems, remote.layers) == ([], local.layers)

    weights = directory / "output.safetensors"
    vectors = sum(tensor.nbytes for tensor in read_tensors(directory).values() if tensor.ndim == 1)
    header = 8 + int.from_bytes(weights.read_bytes()[:8], "little")
    assert hub.sent[weights.name] <= header + vectors


def test_the_command_prints_text_or_json_and_fails_on_a_problem(tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "configure", lambda *_: None)

    def run(*arguments):
        return CliRunner().invoke(cli.app, ["inspect", *map(str, arguments)])

    result = run(fixture_path("gemma2-gptq"))
    assert result.exit_code == 0
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert {"Family gemma2", "Format gptq", "Head the embedding"} < set(lines)
    assert lines[-1] == "Nothing was found that would stop it loading."

    layers = json.loads(run(fixture_path("gemma2-gptq"), "--json").stdout)["layers"]
    assert [layer["window"] for layer in layers] == [8, None]

    result = run(tmp_path, "--json")
    assert result.exit_code == 1
    assert "no config.json" in json.loads(result.stdout)["problems"][0]
