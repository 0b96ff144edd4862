"""FP8, W8A8, NVFP4, MXFP4 and NF4 matrices, against what their own libraries decode."""

import json
import math

import pytest
import torch
from safetensors.torch import load_file

from checkpoint_files import write_checkpoint
from float_fixtures import FLOATS, SETTINGS, layer, open_layer, part_of, regions
from text_generation_server.checkpoint import Checkpoint
from text_generation_server.checkpoint.slicing import WeightSlice
from text_generation_server.utils.errors import UserError
from text_generation_server.weights.scales import storage_of

E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
STATE = "weight.quant_state.bitsandbytes__nf4"


def read(directory, parts, settings, expected):
    return open_layer(directory, parts, settings).matrix("layer", *expected.shape)


@pytest.mark.parametrize("name", SETTINGS)
def test_a_matrix_and_its_slices_decode_as_in_their_library(name, tmp_path):
    parts, expected = layer(name)
    checkpoint = open_layer(tmp_path, parts, SETTINGS[name])
    # This one dialect divides by its global scale, and we multiply by the reciprocal.
    rtol = 2**-22 if name == "ct-nvfp4" else 0
    for rows, columns in regions(*expected.shape):
        decoded = checkpoint.matrix(
            "layer", *expected.shape, WeightSlice(rows, columns)
        ).dequantize()
        torch.testing.assert_close(decoded, part_of(expected, rows, columns), rtol=rtol, atol=0)
    checkpoint.check_all_read()
    assert not [warning for warning in checkpoint.warnings if "unknown" in warning]


@pytest.mark.parametrize("name", SETTINGS)
def test_a_header_describes_the_matrix(name, tmp_path):
    parts, expected = layer(name)
    checkpoint = open_layer(tmp_path, parts, SETTINGS[name])
    meta, stored_bytes, widths = checkpoint.matrix_header("layer", *expected.shape)
    checkpoint.check_all_read()
    matrix = checkpoint.matrix("layer", *expected.shape)
    assert matrix.concat_refusal(meta) is None
    assert storage_of(meta.scales) == storage_of(matrix.scales)
    assert widths == [4 if "f4" in name or "fp4" in name else 8]
    assert stored_bytes == sum(it.nbytes for key, it in parts.items() if key.startswith("weight"))


@pytest.mark.parametrize(
    ("name", "settings", "renamed"),
    [
        ("ct-fp8-tensor", {"quant_method": "fp8", "activation_scheme": "static"}, {}),
        ("ct-fp8-channel", {"quant_method": "fp8"}, {}),
        ("ct-fp8-channel", {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}, {}),
        (
            "ct-fp8-block",
            {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [16, 64]},
            {"weight_scale": "weight_scale_inv"},
        ),
        ("modelopt-nvfp4", {"quant_algo": "W4A16_NVFP4"}, {}),
        ("modelopt-nvfp4", {"quant_method": "modelopt_fp4", "quant_algo": "NVFP4"}, {}),
        ("fp4-across-rows", {"load_in_4bit": True}, {}),
    ],
)
def test_the_same_tensors_in_another_dialect(name, settings, renamed, tmp_path):
    parts, expected = layer(name)
    parts = {renamed.get(suffix, suffix): tensor for suffix, tensor in parts.items()}
    assert read(tmp_path, parts, settings, expected).dequantize().equal(expected)


@pytest.mark.parametrize("name", ["modelopt-fp8", "modelopt-fp8-block", "modelopt-nvfp4"])
def test_in_a_mix_each_module_gets_the_layout_that_it_fits(name, tmp_path):
    layers = {algo: {"quant_algo": algo} for algo in ("FP8", "NVFP4", "FP8_PB_WO")}
    parts, expected = layer(name)
    settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    assert read(tmp_path, parts, settings, expected).dequantize().equal(expected)


def test_block_sizes_that_the_tensors_cannot_tell_apart_are_refused(tmp_path):
    parts, expected = layer("ct-fp8-block")
    group = SETTINGS["ct-fp8-block"]["config_groups"]["group_0"]
    other = group | {"weights": group["weights"] | {"block_structure": [12, 64]}}
    settings = SETTINGS["ct-fp8-block"] | {"config_groups": {"a": group, "b": other}}
    with pytest.raises(UserError, match="fit blocks of 16 by 64 or 12 by 64"):
        read(tmp_path, parts, settings, expected)


@pytest.mark.parametrize(
    ("name", "scale"), [("modelopt-fp8", "weight_scale"), ("modelopt-nvfp4", "weight_scale_2")]
)
def test_matrices_with_different_scales_fuse_without_rounding(name, scale, tmp_path):
    parts, expected = layer(name)
    first = read(tmp_path, parts, SETTINGS[name], expected)
    second = read(tmp_path, parts | {scale: parts[scale] / 4}, SETTINGS[name], expected)
    assert first.concat([second]).dequantize().equal(torch.cat([expected, expected / 4], dim=1))


def test_stacked_mxfp4_experts_have_the_gate_in_the_even_outputs(tmp_path):
    stored = load_file(FLOATS / "mxfp4-experts.safetensors")
    gate_up, down = (
        stored.pop(f"{name}.expected").float() for name in ("gate_up_proj", "down_proj")
    )
    tensors = {f"mlp.experts.{name}": tensor for name, tensor in stored.items()}
    path = write_checkpoint(tmp_path, tensors, quantization_config={"quant_method": "mxfp4"})
    checkpoint = Checkpoint.open(path)
    projections = {"gate": gate_up[..., ::2], "up": gate_up[..., 1::2], "down": down}
    for name, stack in projections.items():
        for expert, expected in enumerate(stack):
            for rows, columns in regions(*expected.shape):
                if rows is None or rows:
                    module, region = f"mlp.experts.{expert}.{name}_proj", WeightSlice(rows, columns)
                    decoded = checkpoint.matrix(module, *expected.shape, region).dequantize()
                    assert decoded.equal(part_of(expected, rows, columns))
    checkpoint.check_all_read()


def test_stacked_experts_whose_blocks_straddle_gate_and_up_are_refused(tmp_path):
    tensors = {
        "mlp.experts.gate_up_proj": torch.zeros(1, 192, 128, dtype=E4M3),
        "mlp.experts.gate_up_proj_scale_inv": torch.ones(1, 2, 1),
    }
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    checkpoint = Checkpoint.open(write_checkpoint(tmp_path, tensors, quantization_config=settings))
    with pytest.raises(UserError, match="straddle its gate and up"):
        checkpoint.matrix("mlp.experts.0.up_proj", 128, 96)


@pytest.mark.parametrize(
    ("name", "suffix", "value", "problem"),
    [
        ("fp8-block", "weight", 0x7F, "not finite"),
        ("fp8-block", "weight", 0xFF, "not finite"),
        ("fp8-block", "weight_scale_inv", math.inf, "not finite"),
        ("fp8-ue8m0", "weight_scale_inv", 0xFF, "not finite"),
        ("ct-mxfp4", "weight_scale", 0xFF, "not finite"),
        ("ct-nvfp4", "weight_scale", 0x7F, "not finite"),
        ("ct-nvfp4", "weight_global_scale", 0.0, "cannot be divided by"),
        ("modelopt-nvfp4", "weight_scale_2", math.nan, "not finite"),
        ("nf4-nested", "weight.nested_absmax", math.nan, "not finite"),
        ("nf4-nested", "weight.quant_map", math.inf, "not finite"),
        ("nf4-nested", STATE, 0xFF, "is not JSON"),
    ],
)
def test_impossible_values_are_refused_by_name(name, suffix, value, problem, tmp_path):
    parts, expected = layer(name)
    flat = parts[suffix].view(-1)
    (flat.view(torch.uint8) if isinstance(value, int) else flat)[-1] = value
    with pytest.raises(UserError, match=rf"layer\.{suffix} in .*model\.safetensors .*{problem}"):
        read(tmp_path, parts, SETTINGS[name], expected)


@pytest.mark.parametrize(
    ("name", "suffix", "change", "problem"),
    [
        ("fp8-block", "weight", lambda it: it.view(torch.float8_e5m2), "F8_E5M2, not F8_E4M3"),
        ("fp8-block", "weight", lambda it: it.bfloat16(), "BF16, not F8_E4M3"),
        ("fp8-block", "weight_scale_inv", lambda it: it.T, r"\[2, 3\], not \[3, 2\]"),
        ("fp8-block", "weight_scale_inv", lambda it: it.byte(), "has type U8"),
        ("fp8-tensor", "weight_scale_inv", lambda it: it.repeat(3, 1), r"has shape \[3, 1\]"),
        ("ct-int8-asymmetric", "weight_zero_point", lambda _: None, "is missing"),
        ("ct-nvfp4", "weight_global_scale", lambda _: None, "is missing"),
        ("nf4-nested", "weight", lambda it: it[1:], "has shape"),
        ("nf4-nested", "weight.absmax", lambda it: it.float(), "F32, not U8"),
        ("nf4-nested", "weight.quant_map", lambda it: it + 0.01, "has no zero"),
        ("nf4-nested", "weight.quant_map", torch.zeros_like, "has only zeros"),
        ("nf4-nested", STATE, lambda _: None, "is missing"),
    ],
)
def test_misshapen_tensors_are_refused_by_name(name, suffix, change, problem, tmp_path):
    parts, expected = layer(name)
    checkpoint = open_layer(tmp_path, parts | {suffix: change(parts[suffix])}, SETTINGS[name])
    for method in (checkpoint.matrix, checkpoint.matrix_header):
        with pytest.raises(UserError, match=rf"layer\.{suffix} .*{problem}"):
            method("layer", *expected.shape)


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"shape": [128, 70]}, r"`shape` in .* must be \[70, 128\]"),
        ({"blocksize": 0}, "`blocksize` in .* must be positive"),
        ({"blocksize": 24}, "both must be multiples of 16"),
        ({"nested_offset": None}, "`nested_offset` is missing"),
    ],
)
def test_a_bitsandbytes_state_is_checked(changes, problem, tmp_path):
    parts, expected = layer("nf4-nested")
    state = json.dumps(json.loads(bytes(parts[STATE].tolist())) | changes)
    parts[STATE] = torch.tensor(list(state.encode()), dtype=torch.uint8)
    with pytest.raises(UserError, match=problem):
        read(tmp_path, parts, SETTINGS["nf4-nested"], expected)


def compressed(name, group=None, **weights):
    own = SETTINGS[name]["config_groups"]["group_0"]
    changed = own | (group or {}) | {"weights": own["weights"] | weights}
    return SETTINGS[name] | {"config_groups": {"group_0": changed}}


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "expert_dtype"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "weight_block_size"),
        ({"quant_method": "fp8", "weight_block_size": [128, 24]}, "weight_block_size"),
        ({"quant_algo": "NVFP4_AWQ"}, "quant_algo"),
        ({"quant_algo": "NVFP4", "group_size": 32}, "group_size"),
        ({"quant_algo": "NVFP4", "pre_quant_scale": True}, "pre_quant_scale"),
        ({"quant_algo": "MIXED_PRECISION"}, "quantized_layers"),
        (
            {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "MXFP8"}}},
            "quant_algo",
        ),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "load_in_8bit"),
        ({"load_in_4bit": True, "bnb_4bit_quant_type": "af4"}, "bnb_4bit_quant_type"),
        (SETTINGS["ct-nvfp4"] | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (SETTINGS["ct-mxfp4"] | {"format": "mxfp6-pack-quantized"}, "format"),
        (compressed("ct-mxfp4", {"format": "lut-b"}), "format"),
        (compressed("ct-nvfp4", group_size=32), "group_size"),
        (compressed("ct-nvfp4", type="int"), "type"),
        (compressed("ct-fp8-channel", symmetric=False), "symmetric"),
        (compressed("ct-fp8-channel", num_bits=6), "num_bits"),
        (compressed("ct-fp8-channel", strategy="attn_head"), "strategy"),
        (compressed("ct-int8-group", group_size=16), "group_size"),
        (compressed("ct-int8-group", actorder="group"), "actorder"),
    ],
)
def test_other_dialects_are_refused_before_the_weights_are_looked_for(settings, key, tmp_path):
    config = {"model_type": "llama", "quantization_config": settings}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=f"^`{key}` in .*config.json is "):
        Checkpoint.open(str(tmp_path))


@pytest.mark.parametrize(
    ("name", "accepted", "refused"),
    [
        ("fp8-block", ["fp8"], ["eetq", "modelopt"]),
        ("ct-fp8-channel", ["fp8", "compressed-tensors"], ["bitsandbytes"]),
        ("ct-int8-channel", ["compressed-tensors"], ["fp8", "eetq"]),
        ("modelopt-nvfp4", ["modelopt"], ["fp8", "bitsandbytes-fp4"]),
        ("nf4-nested", ["bitsandbytes", "bitsandbytes-nf4"], ["bitsandbytes-fp4", "fp8"]),
    ],
)
def test_the_flag_asserts_a_stored_format(name, accepted, refused, tmp_path):
    parts, expected = layer(name)
    for flag in accepted:
        matrix = open_layer(tmp_path, parts, SETTINGS[name], flag).matrix("layer", *expected.shape)
        assert matrix.dequantize().equal(expected)
    for flag in refused:
        with pytest.raises(UserError, match=f"--quantize {flag} contradicts the checkpoint"):
            open_layer(tmp_path, parts, SETTINGS[name], flag)


@pytest.mark.parametrize(
    ("name", "extra", "count"),
    [
        ("ct-fp8-tensor", ["k_scale", "v_scale", "input_zero_point"], 1),
        ("ct-int8-channel", [], 1),
        ("fp8-block", [], 1),
        ("modelopt-nvfp4", [], 1),
        ("modelopt-fp8-block", ["kv_scale"], 1),
        ("modelopt-fp8-block", [], 0),
        ("ct-mxfp4", [], 0),
        ("nf4-nested", [], 0),
    ],
)
def test_one_line_says_that_activations_are_not_quantized(name, extra, count, tmp_path):
    parts, expected = layer(name)
    checkpoint = open_layer(tmp_path, parts | dict.fromkeys(extra, torch.ones(1)), SETTINGS[name])
    assert ["are not quantized" in each for each in checkpoint.warnings] == [True] * count
    checkpoint.matrix("layer", *expected.shape)
    checkpoint.check_all_read()


@pytest.mark.parametrize("suffix", ["pre_quant_scale", "svdquant_lora_a"])
def test_a_tensor_that_changes_the_product_is_refused(suffix, tmp_path):
    parts, _ = layer("modelopt-nvfp4")
    with pytest.raises(UserError, match=rf"layer\.{suffix} in .* changes its layer's product"):
        open_layer(tmp_path, parts | {suffix: torch.ones(96)}, SETTINGS["modelopt-nvfp4"])
