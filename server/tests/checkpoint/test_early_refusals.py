"""What cannot be served is named before its weights are downloaded, and by `inspect`."""

import json

import pytest
import torch
from typer.testing import CliRunner

from checkpoint_files import FIXTURES, fixture_path, read_json, write_checkpoint
from stand_in_hub import MODEL, files_of, serving_hub
from text_generation_server import cli
from text_generation_server.checkpoint import Checkpoint
from text_generation_server.inspection.inspect import inspect_checkpoint
from text_generation_server.utils import logs
from text_generation_server.utils.errors import UserError

SOURCE = fixture_path("qwen2-awq")
ROTATED = read_json(FIXTURES / "writers/gptqmodel/rotation/quantize_config.json")
UNDECLARED = {"quantization_config": None}
GEMMA3 = {"model_type": "gemma3", "text_config": {}}
MLX = {"group_size": 64, "bits": 4}
MODELOPT = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "W4A16_AWQ"}}


@pytest.mark.parametrize(
    ("changes", "extra_files", "cause"),
    [
        (UNDECLARED, {"hf_quant_config.json": MODELOPT}, 'is "W4A16_AWQ"'),
        ({"quantization_config": {"quant_algo": "NVFP4_SVD"}}, {}, 'is "NVFP4_SVD"'),
        (UNDECLARED | {"quantization": MLX}, {}, "quantized with MLX"),
        ({"quantization": MLX, "quantization_config": MLX}, {}, "quantized with MLX"),
        (UNDECLARED | GEMMA3 | {"quantization": MLX}, {}, "quantized with MLX"),
        ({"quantization_config": {"load_in_8bit": True}}, {}, "quantized with 8-bit bitsandbytes"),
        (UNDECLARED, {"quanto_qmap.json": {}}, "quantized with Quanto"),
        (UNDECLARED, {"quantization_config.json": {"quant_method": "hqq"}}, "quantized with hqq"),
        ({"quantization_config": ROTATED}, {}, "`rotation` in"),
        (UNDECLARED, {"quantize_config.json": ROTATED}, "`rotation` in"),
        ({"quantization_config": {"quant_method": "exl3", "codebook": "e8"}}, {}, "`codebook` in"),
        ({"is_causal": False}, {}, "`is_causal` in"),
        ({"use_bidirectional_attention": True}, {}, "`use_bidirectional_attention` in"),
        ({"per_layer_config": {"0": {"skip": ["mlp"]}}}, {}, "`per_layer_config` in"),
    ],
)
def test_no_weights_are_fetched(changes, extra_files, cause, tmp_path, monkeypatch):
    written = extra_files | {"config.json": read_json(SOURCE / "config.json") | changes}
    monkeypatch.setattr(logs, "configure", lambda *_: None)
    with serving_hub(tmp_path, monkeypatch) as hub:
        hub.branches["main"] = files_of(SOURCE)
        hub.branches["main"] |= {name: json.dumps(it).encode() for name, it in written.items()}
        assert cause in str(CliRunner().invoke(cli.app, ["download-weights", MODEL]).exception)
        with pytest.raises(UserError, match=cause):
            Checkpoint.open(MODEL)
        assert not [name for name in hub.sent if name.endswith(".safetensors")]
        problems = inspect_checkpoint(MODEL).problems
    assert [cause in problem for problem in problems] == [True]


@pytest.mark.parametrize(
    ("parts", "name"),
    [
        ({"weight": torch.uint32, "scales": torch.half, "biases": torch.half}, "MLX"),
        ({"weight": torch.int8, "SCB": torch.float}, "8-bit bitsandbytes"),
        ({"weight": torch.float8_e4m3fn}, "F8_E4M3 weights that have no known scales"),
        ({"weight": torch.int8}, "I8 weights that have no known scales"),
    ],
)
def test_a_format_whose_settings_are_lost_is_named_from_its_tensors(parts, name, tmp_path):
    module = "model.layers.0.mlp.up_proj"
    tensors = {f"{module}.{part}": torch.zeros(8, 8, dtype=kind) for part, kind in parts.items()}
    with pytest.raises(UserError, match=rf"quantized with {name} \({module}.*not supported"):
        Checkpoint.open(write_checkpoint(tmp_path, tensors))
