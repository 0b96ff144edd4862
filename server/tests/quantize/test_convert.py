"""The writer's output, read back by the loaders and compared with its source and the fixtures."""

import re

import pytest
import torch
from typer.testing import CliRunner

from checkpoint_files import edit_json, edit_tensors, fixture_path, read_json, read_tensors
from dense_twins import decoder_bits_per_weight, layout, make_dense_twin
from text_generation_server import cli
from text_generation_server.checkpoint import Checkpoint
from text_generation_server.quantize import output
from text_generation_server.quantize.convert import convert
from text_generation_server.quantize.options import FormatName, Options
from text_generation_server.utils import logs
from text_generation_server.utils.errors import UserError

EXL2, GPTQ, AWQ = FormatName.EXL2, FormatName.GPTQ, FormatName.AWQ
COMPRESSED = FormatName.COMPRESSED_TENSORS
Q_PROJ = "model.layers.0.self_attn.q_proj"


@pytest.fixture
def source(tmp_path):
    return make_dense_twin("qwen2-gptq", tmp_path / "dense")


def write(source, options, name="out"):
    convert(str(source), None, source.parent / name, options)
    return source.parent / name


def read_matrix(directory, module, like):
    return Checkpoint.open(str(directory)).matrix(module, like.shape[1], like.shape[0])


def relative_error(directory, module, weight):
    decoded = read_matrix(directory, module, weight).dequantize().T
    return (decoded - weight.float()).norm() / weight.float().norm()


@pytest.mark.parametrize(
    ("name", "options", "their_surplus"),
    [
        ("qwen2-exl2", Options(EXL2, 4.25), None),
        ("gemma2-exl2", Options(EXL2, 4.5), None),
        ("qwen2-gptq", Options(GPTQ, 4, 32, act_order=True), None),
        ("gemma2-gptq", Options(GPTQ, 4, 64), None),
        ("gpt-neox-gptq", Options(GPTQ, 4, act_order=True), "inv_freq|masked_bias"),
        ("llama-awq", Options(AWQ, 4), None),
        ("gemma2-awq", Options(AWQ, 4, 64), "lm_head"),
        ("gpt-neox-awq", Options(AWQ, 4, 64), None),
    ],
)
def test_output_has_the_fixtures_layout_and_the_sources_weights(
    name, options, their_surplus, tmp_path
):
    source = make_dense_twin(name, tmp_path / "dense")
    written, theirs = write(source, options), layout(fixture_path(name))
    kept = [key for key in theirs if not (their_surplus and re.search(their_surplus, key))]
    assert layout(written) == {key: theirs[key] for key in kept}

    stored = read_tensors(written)
    for key, tensor in read_tensors(source).items():
        if key in stored:
            assert torch.equal(stored[key], tensor.to(stored[key].dtype))
        else:
            # Four bits across six standard deviations leave an error of 0.4 / sqrt(12) = 0.115.
            assert relative_error(written, key.removesuffix(".weight"), tensor) < 0.12


@pytest.mark.parametrize(
    ("options", "name", "left_out"),
    [
        (Options(EXL2, 4), "qwen2-exl2", set()),
        (Options(GPTQ, 4), "gemma2-gptq", {"is_marlin_format", "model_name_or_path"}),
        (Options(AWQ, 4), "qwen2-awq", set()),
    ],
)
def test_settings_and_text_files_are_written(options, name, left_out, source):
    texts = ("tokenizer.json", "chat_template.jinja", "additional_chat_templates/tool_use.jinja")
    (source / "additional_chat_templates").mkdir()
    for file_name in (*texts, "pytorch_model.bin.index.json"):
        (source / file_name).write_text(file_name)
    written = write(source, options)
    config, theirs = (read_json(each / "config.json") for each in (written, fixture_path(name)))
    assert (
        config.pop("quantization_config").keys() == theirs["quantization_config"].keys() - left_out
    )
    assert config.pop("rope_theta") == config["rope_parameters"]["rope_theta"]
    assert config == read_json(source / "config.json")
    for file_name in (*texts, "generation_config.json"):
        assert (written / file_name).read_text() == (source / file_name).read_text()
    assert not list(written.glob("*.index.json"))


@pytest.mark.parametrize(
    "options",
    [
        Options(AWQ, 4, 64),
        *(Options(GPTQ, bits, 64) for bits in (2, 3, 4, 8)),
        Options(COMPRESSED, 4, 64, sym=False),
    ],
)
def test_every_weight_is_within_half_a_step(options, source):
    weight = read_tensors(source)[f"{Q_PROJ}.weight"]
    weight[0], weight[1], weight[2] = (
        weight[0].abs(),
        -weight[1].abs(),
        0,
    )  # Zero points at the ends.
    weight[3] /= 1000  # Subnormal scales.
    edit_tensors(source, {f"{Q_PROJ}.weight": weight})
    matrix = read_matrix(write(source, options), Q_PROJ, weight)
    error = (matrix.dequantize() - weight.T).abs()
    assert (error <= matrix.scales.float().repeat_interleave(64, 0) * 0.5001).all()
    groups = weight.T.float().view(-1, 64, 192)
    span = groups.amax(1).clamp(min=0) - groups.amin(1).clamp(max=0)
    assert (matrix.scales <= span / (2**options.bits - 2) * 1.001 + 2**-24).all()


@pytest.mark.parametrize(
    "options",
    [
        Options(GPTQ, 3, 64, sym=True),
        Options(GPTQ, 4, 64, sym=True, static_groups=True),
        Options(COMPRESSED, 8, 64),
    ],
)
def test_a_symmetric_grid_is_the_finest_that_clips_nothing(options, source):
    weight = read_tensors(source)[f"{Q_PROJ}.weight"]
    weight[0], weight[1], weight[2] = weight[0].abs(), -weight[1].abs(), 0
    edit_tensors(source, {f"{Q_PROJ}.weight": weight})
    matrix = read_matrix(write(source, options), Q_PROJ, weight)
    scales, middle = matrix.scales.float().repeat_interleave(64, 0), 2 ** (options.bits - 1)
    steps = (matrix.dequantize() / scales).round()
    assert steps.min() == -middle and steps.max() == middle - 1
    assert ((matrix.dequantize() - weight.T).abs() <= scales * 0.5001).all()
    extremes = weight.T.float().view(-1, 64, 192).abs().amax(1)
    assert (matrix.scales <= extremes / (middle - 0.5) * 1.001 + 2**-24).all()


def test_gptq_never_stores_a_zero_point_of_0(source):
    weight = read_tensors(source)[f"{Q_PROJ}.weight"].abs()
    edit_tensors(source, {f"{Q_PROJ}.weight": weight})
    assert not read_tensors(write(source, Options(GPTQ, 4)))[f"{Q_PROJ}.qzeros"].any()


@pytest.mark.parametrize(("requested", "rows"), [(None, [64] * 3), (128, [128, 64]), (-1, [192])])
def test_gptq_group_sizes(requested, rows, source):
    written = write(source, Options(GPTQ, 4, requested, act_order=True))
    weight = read_tensors(source)[f"{Q_PROJ}.weight"]
    assert [group.rows for group in read_matrix(written, Q_PROJ, weight).groups] == rows
    assert relative_error(written, Q_PROJ, weight) < 0.12


@pytest.mark.parametrize("bits", [2.7, 3.3, 4.25, 5.0, 6.1, 8.0])
def test_exl2_meets_its_size_on_disk(bits, source):
    written = write(source, Options(EXL2, bits))
    dense = read_tensors(source)
    weights = {name: tensor for name, tensor in dense.items() if name.endswith("_proj.weight")}
    assert decoder_bits_per_weight(written, source) == pytest.approx(bits, abs=0.02)
    for name, weight in weights.items():
        groups = read_matrix(written, name.removesuffix(".weight"), weight).groups
        assert [g.bits for g in groups] == sorted((g.bits for g in groups), reverse=True)
        assert {g.rows for g in groups[:-1]} <= {32, 64, 128}
        step = 6 / 2 ** groups[-1].bits
        assert relative_error(written, name.removesuffix(".weight"), weight) < 1.1 * step / 12**0.5


def test_exl2_orders_rows_by_importance_and_groups_v_apart(tmp_path):
    source = make_dense_twin("llama-exl2", tmp_path / "dense", model_type="mistral")
    gain = torch.ones(192).half().index_fill(0, torch.tensor(77), -9)
    edit_tensors(source, {"model.layers.0.input_layernorm.weight": gain})
    stored = read_tensors(write(source, Options(EXL2, 4.25)))
    assert stored[f"{Q_PROJ}.q_invperm"][77] == 0

    def same(layer, first, second, part):
        return torch.equal(*(stored[f"model.layers.{layer}.{m}.{part}"] for m in (first, second)))

    for layer in range(3):
        assert same(layer, "self_attn.q_proj", "self_attn.v_proj", "q_invperm")
        assert same(layer, "mlp.gate_proj", "mlp.up_proj", "q_invperm")
        assert same(layer, "self_attn.q_proj", "self_attn.k_proj", "q_groups")
        assert not same(layer, "self_attn.q_proj", "self_attn.v_proj", "q_groups")


def test_exl2_quantizes_a_tied_head_as_the_converter_does(tmp_path):
    source = make_dense_twin("qwen2-exl2", tmp_path / "dense", tie_word_embeddings=True)
    written = write(source, Options(EXL2, 4))
    theirs = read_tensors(fixture_path("qwen2-exl2"))["lm_head.q_groups"]
    assert torch.equal(read_tensors(written)["lm_head.q_groups"], theirs)
    table = read_tensors(source)["model.embed_tokens.weight"]
    assert relative_error(written, "lm_head", table) < 0.03
    padded = Checkpoint.open(str(written)).matrix("lm_head", 256, 512)
    assert not padded.dequantize()[:, 503:].any()


@pytest.mark.parametrize("format_name", FormatName)
def test_the_command_writes_the_same_bytes_again(format_name, source, monkeypatch):
    monkeypatch.setattr(logs, "configure", lambda *_: None)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    first, second = write(source, Options(format_name, 4)), source.parent / "again"
    arguments = ["quantize", str(source), str(second), "--format", format_name, "--rtn"]
    assert CliRunner().invoke(cli.app, arguments).exit_code == 0
    for path in first.iterdir():
        assert path.read_bytes() == (second / path.name).read_bytes()


def test_large_models_are_split_with_a_true_index(source, monkeypatch):
    whole = read_tensors(write(source, Options(GPTQ, 4), "whole"))
    monkeypatch.setattr(output, "MAX_FILE_BYTES", 250_000)
    written = write(source, Options(GPTQ, 4))
    index = read_json(written / "model.safetensors.index.json")["weight_map"]
    assert index.keys() == whole.keys()
    assert set(index.values()) == {path.name for path in written.glob("model-0*-of-0*")}
    torch.testing.assert_close(read_tensors(written), whole, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (Options(GPTQ, 4.5), "GPTQ has 2, 3, 4 or 8 bits"),
        (Options(GPTQ, 4, 0), "multiple of 32"),
        (Options(AWQ, 8), "AWQ has 4 bits"),
        (Options(AWQ, 4, act_order=True), "drop --act-order"),
        (Options(AWQ, 4, 128), "does not divide the 192 inputs .* use --group-size 64"),
        (Options(EXL2, 9), "between 2 and 8"),
        (Options(EXL2, 2), r"at least 2\.\d\d bits"),
        (Options(EXL2, 4, 64), "drop --group-size"),
        (Options(EXL2, 4, act_order=False), "drop --no-act-order"),
        (Options(EXL2, 4, head_bits=7), "--head-bits must be"),
        (Options(GPTQ, 4, head_bits=6), "drop --head-bits"),
        (Options(GPTQ, 4, act_order=True, static_groups=True), "--act-order would do nothing"),
        (Options(AWQ, 4, sym=True), "drop --sym"),
        (Options(EXL2, 4, sym=False), "drop --no-sym"),
        (Options(EXL2, 4, static_groups=True), "drop --static-groups"),
        (Options(COMPRESSED, 3), "4 or 8 bits, not 3"),
        (Options(COMPRESSED, 4, act_order=True), "drop --act-order"),
        (Options(COMPRESSED, 4, 128), "does not divide the 192 inputs .* use --group-size 64"),
    ],
)
def test_impossible_settings_are_refused(options, message, source):
    with pytest.raises(UserError, match=message):
        write(source, options)
    assert list(source.parent.iterdir()) == [source]


def test_unsuitable_models_are_refused(source):
    with pytest.raises(UserError, match="already quantized, as exl2"):
        convert(str(fixture_path("llama-exl2")), None, source.parent / "out", Options(GPTQ, 4))
    edit_json(source / "config.json", model_type="bloom")
    with pytest.raises(UserError, match="'bloom' is not supported"):
        write(source, Options(GPTQ, 4))


def test_an_existing_directory_is_never_overwritten(source):
    with pytest.raises(UserError, match="already exists"):
        write(source, Options(GPTQ, 4), source.name)


def test_overwrite_replaces_only_a_quantized_checkpoint(source):
    written = write(source, Options(GPTQ, 4))
    convert(str(source), None, written, Options(AWQ, 4), overwrite=True)
    assert Checkpoint.open(str(written)).format_name == "awq"
    assert not (written / "quantize_config.json").exists()
    for other in (source, source.parent, source / "config.json"):
        with pytest.raises(UserError, match="--overwrite leaves it alone"):
            convert(str(source), None, other, Options(AWQ, 4), overwrite=True)
    assert set(source.parent.iterdir()) == {source, written}


def test_two_runs_cannot_share_an_output(source):
    with output.staged(source.parent / "out", overwrite=False, job=None) as workspace:
        with pytest.raises(UserError, match="Another process is writing"):
            write(source, Options(GPTQ, 4))
        assert workspace.checkpoint.is_dir()


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 8])
def test_exl2_head_bits(bits, source):
    written = write(source, Options(EXL2, 4, head_bits=bits))
    assert read_tensors(written)["lm_head.q_groups"][-2] == bits
    assert read_json(written / "config.json")["quantization_config"]["head_bits"] == bits


def test_a_failure_part_way_leaves_nothing_behind(source):
    name = "model.layers.1.mlp.down_proj.weight"
    edit_tensors(source, {name: torch.full((192, 384), torch.nan)})
    with pytest.raises(UserError, match=f"{name} .* not finite"):
        write(source, Options(GPTQ, 4))
    assert list(source.parent.iterdir()) == [source]
