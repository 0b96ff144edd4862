"""The keys and names that exllamav2 needs. `make check-readers` tries them with its own loader."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from checkpoint_files import read_json, read_tensors
from logged import logged_warnings
from passes import all_logits, load
from random_models import save_random_model
from text_generation_server import models
from text_generation_server.backends.cpu import CpuBackend
from text_generation_server.checkpoint import Config
from text_generation_server.quantize.convert import convert
from text_generation_server.quantize.legacy_config import with_legacy_keys
from text_generation_server.quantize.options import FormatName, Options

TOKEN_IDS = torch.arange(3, 40)[None]

pytestmark = pytest.mark.usefixtures("one_thread")


def completed(values):
    config = Config(values, "config.json")
    return with_legacy_keys(config, models.describe(config))


@pytest.mark.parametrize("case", ["llama3-rope", "yarn", "phi3-longrope", "mixtral", "gemma3"])
def test_the_older_keys_alone_mean_what_the_newer_do(case, tmp_path):
    original = save_random_model(tmp_path, case)
    both = completed(read_json(tmp_path / "config.json"))
    older = {key: both[key] for key in both.keys() - {"rope_parameters", "layer_types"}}
    if case == "gemma3":  # exllamav2 has a constant for this.
        older["rope_local_base_freq"] = both["rope_parameters"]["sliding_attention"]["rope_theta"]
    for values in (both, older):
        config = AutoConfig.for_model(**values)
        model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
        model.load_state_dict(original.state_dict())
        assert model(TOKEN_IDS).logits.equal(original(TOKEN_IDS).logits)
    warnings = []
    models.describe(Config(both, "config.json"), warnings.append)
    assert not warnings


def test_what_a_config_leaves_to_transformers_defaults_is_written_out():
    values, defaults = completed({"model_type": "gemma3_text"}), AutoConfig.for_model("gemma3_text")
    for key in ("num_hidden_layers", "max_position_embeddings", "query_pre_attn_scalar"):
        assert values[key] == getattr(defaults, key)
    assert values["sliding_window"] == defaults.sliding_window


def test_a_scaling_that_transformers_4_saved_names_its_type_once():
    scaling = {"type": "linear", "rope_type": "linear", "factor": 2.0}
    values = completed({"model_type": "llama", "rope_scaling": scaling})
    assert values["rope_scaling"] == {"rope_type": "linear", "factor": 2.0}


@pytest.mark.parametrize(
    ("case", "architecture", "table"),
    [
        ("gemma3", "Gemma3ForConditionalGeneration", "language_model.model.embed_tokens.weight"),
        ("gpt2", "GPT2LMHeadModel", "wte.weight"),
    ],
)
def test_exl2_has_the_names_that_exllamav2_knows_and_is_served(case, architecture, table, tmp_path):
    sizes = {"hidden_size": 64, "n_inner" if case == "gpt2" else "intermediate_size": 96}
    original = save_random_model(tmp_path / "dense", case, torch.float16, **sizes)
    written = tmp_path / "out"
    convert(str(tmp_path / "dense"), None, written, Options(FormatName.EXL2, 8, head_bits=8))
    assert read_json(written / "config.json")["architectures"] == [architecture]
    assert table in read_tensors(written)
    with logged_warnings() as warnings:
        served = all_logits(load(written, CpuBackend("float32", 1)), TOKEN_IDS[0].tolist())
    exact = original(TOKEN_IDS).logits[0]
    assert (served - exact).norm() < 0.05 * exact.norm()
    assert not warnings
