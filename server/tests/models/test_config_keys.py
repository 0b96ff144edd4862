"""Keys that a family does not read are ignored as in transformers, but never silently."""

from copy import deepcopy

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from checkpoint_files import copy_fixture, edit_json
from logged import logged_warnings
from passes import all_logits, load
from random_models import CASES, LLAMA3, SIZES, SLIDING_FIRST, save_random_model
from text_generation_server.backends.reference import ReferenceBackend
from text_generation_server.checkpoint import Config
from text_generation_server.inspection.inspect import inspect_checkpoint
from text_generation_server.inspection.printing import as_text
from text_generation_server.models import describe

LEGACY = {"rope_parameters": None}


def warnings_about(values):
    warnings = []
    describe(Config(values), warnings.append)
    return warnings


@pytest.mark.parametrize(
    ("case", "changes", "key"),
    [
        ("llama", LEGACY | {"rotary_pct": 0.5}, "rotary_pct"),
        ("llama", LEGACY | {"rotary_emb_base": 50}, "rotary_emb_base"),
        ("phi3", LEGACY | {"rotary_pct": 0.5}, "rotary_pct"),
        ("qwen3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("neox-parallel", LEGACY | {"rope_theta": 50.0}, "rope_theta"),
        ("neox-parallel", LEGACY | {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_parameters": {"factor": 4.0}}, "factor"),
        ("llama", {"rope_parameters": LLAMA3 | {"attn_factor": 0.8}}, "attn_factor"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"sliding_window": 9}, "sliding_window"),
        ("llama", {"final_logit_softcapping": 1.0}, "final_logit_softcapping"),
        ("gemma3", {"attn_logit_softcapping": 0.5}, "attn_logit_softcapping"),
        ("mixtral", {"layer_types": SLIDING_FIRST}, "layer_types"),
        ("gpt2", {"rope_theta": 50.0}, "rope_theta"),
    ],
)
def test_a_key_that_transformers_ignores_is_ignored_by_name(case, changes, key, tmp_path):
    save_random_model(tmp_path, case)
    edit_json(tmp_path / "config.json", **changes)
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    token_ids = torch.arange(3, 40)
    expected = theirs(token_ids[None], use_cache=False).logits[0].detach()
    with logged_warnings() as warnings:
        logits = all_logits(load(tmp_path, ReferenceBackend("float32")), token_ids.tolist())
    torch.testing.assert_close(logits, expected, atol=2e-4, rtol=0)
    assert [line.startswith(f"`{key}` in") for line in warnings] == [True]


@pytest.mark.parametrize("case", CASES)
def test_what_transformers_writes_gets_no_warning(case):
    model_type, options = CASES[case]
    for changes in ({}, SIZES | options):
        values = AutoConfig.for_model(model_type, **deepcopy(changes)).to_dict()
        assert warnings_about(values) == []


@pytest.mark.parametrize(
    "values",
    [
        {"model_type": "llama", "is_causal": True, "rope_interleaved": False, "pretraining_tp": 2},
        {"model_type": "llama", "sliding_window": 4096, "max_position_embeddings": 4096},
        {"model_type": "llama", "rope_parameters": {"partial_rotary_factor": 1.0}},
        {"model_type": "qwen2", "sliding_window": 9, "use_sliding_window": False},
        {"model_type": "qwen3_moe", "sliding_window": 9, "num_experts": 8},
        {"model_type": "gpt_neox", "rotary_pct": 0.5, "partial_rotary_factor": 0.5},
        {"model_type": "gpt_neox", "rotary_emb_base": 500, "rope_theta": 500.0},
        {"model_type": "gemma3_text", "rope_theta": 1e6, "rope_local_base_freq": 1e4},
    ],
)
def test_a_key_that_changes_nothing_gets_no_warning(values):
    assert warnings_about(values) == []


@pytest.mark.parametrize(("chunk", "original"), [(96, 128), (128, 96)])
def test_dual_chunk_attention_limits_the_context_to_where_it_is_plain(chunk, original, tmp_path):
    directory = copy_fixture("qwen2-awq", tmp_path)
    chunks = {"chunk_size": chunk, "local_size": 8, "original_max_position_embeddings": original}
    edit_json(directory / "config.json", dual_chunk_attention_config=chunks)
    model = load(directory, ReferenceBackend())
    assert (model.default_positions, model.max_positions) == (96, 96)
    report = inspect_checkpoint(str(directory))
    assert (report.max_positions, report.problems) == (96, [])
    assert "Warning: `dual_chunk_attention_config` in" in as_text(report)
