"""Gemma 4's releases against transformers: their keys, heads and tensor names, at a small width."""

from copy import deepcopy

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from bidirectional_spans import cut_into_spans
from checkpoint_files import edit_json, edit_tensors, read_tensors
from gguf_files import changed_copy, floats, gguf_path
from logged import logged_from
from passes import all_logits, load
from random_adapters import save_random_adapter
from random_models import CASES, SIZES, save_random_model
from shard_threads import run_shards
from text_generation_server.backends import BackendOptions, create_backend
from text_generation_server.backends.reference import ReferenceBackend
from text_generation_server.backends.specs import Batch
from text_generation_server.checkpoint import Checkpoint, Config
from text_generation_server.checkpoint.lora.adapter import Adapter
from text_generation_server.checkpoint.tokenizer.settings import sampling_defaults
from text_generation_server.distributed import DistributedInfo
from text_generation_server.inspection.inspect import inspect_checkpoint
from text_generation_server.layers import rope_scaling
from text_generation_server.models import describe
from text_generation_server.runner.model import Model
from text_generation_server.utils.errors import UserError

FULL, SLIDING = "full_attention", "sliding_attention"
TOLERANCE = 2e-4
TOKEN_IDS = torch.randint(3, 101, (75,), generator=torch.Generator().manual_seed(0))
ROPE = {
    FULL: {"partial_rotary_factor": 0.25, "rope_theta": 1e6, "rope_type": "proportional"},
    SLIDING: {"rope_theta": 1e4, "rope_type": "default"},
}
# The heads are as released. The depth, the window, the other widths and the experts are smaller.
TEXT = {
    "attention_bias": False,
    "attention_k_eq_v": False,
    "final_logit_softcapping": 30.0,
    "global_head_dim": 512,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "hidden_size": 64,
    "intermediate_size": 96,
    "layer_types": [SLIDING, FULL],
    "max_position_embeddings": 131072,
    "num_global_key_value_heads": None,
    "num_hidden_layers": 2,
    "num_kv_shared_layers": 0,
    "rms_norm_eps": 1e-6,
    "rope_parameters": ROPE,
    "sliding_window": 40,
    "tie_word_embeddings": True,
    "use_bidirectional_attention": None,
    "use_double_wide_mlp": False,
    "vocab_size": 101,
}
DENSE = TEXT | {
    "model_type": "gemma4_text",
    "enable_moe_block": False,
    "expert_intermediate_size": None,
    "hidden_size_per_layer_input": 0,
    "num_experts": None,
    "top_k_experts": None,
    "vocab_size_per_layer_input": 101,
}
SMALL = DENSE | {
    "hidden_size_per_layer_input": 256,
    "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL],
    "num_attention_heads": 8,
    "num_hidden_layers": 5,
    "num_kv_shared_layers": 2,
}
LARGE = {"attention_k_eq_v": True, "use_bidirectional_attention": "vision"}
EXPERTS = {
    "enable_moe_block": True,
    "moe_intermediate_size": 32,
    "num_experts": 16,
    "top_k_experts": 8,
}


def heads(query, sliding_kv, full_kv):
    keys = ("num_attention_heads", "num_key_value_heads", "num_global_key_value_heads")
    return dict(zip(keys, (query, sliding_kv, full_kv), strict=True))


RELEASES = {
    "E2B": SMALL | {"num_key_value_heads": 1, "use_double_wide_mlp": True},
    "E4B": SMALL | {"num_key_value_heads": 2},
    "12B": TEXT | LARGE | heads(16, 8, 1) | {"model_type": "gemma4_unified_text"},
    "26B-A4B": DENSE | LARGE | heads(16, 8, 2) | EXPERTS,
    "31B": DENSE | LARGE | heads(32, 16, 4),
}
TOWER = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
TOWERS = {
    "gemma4": {
        "vision_config": TOWER | {"intermediate_size": 32, "position_embedding_size": 8},
        "audio_config": TOWER | {"output_proj_dims": 32},
    },
    "gemma4_unified": {
        "vision_config": {"patch_size": 2, "mm_embed_dim": 32, "output_proj_dims": 32},
        "audio_config": {"audio_embed_dim": 32},
    },
}


@torch.no_grad()
def save_release(directory, size):
    """Returns transformers' model, which has vision and audio."""
    text, model_type = RELEASES[size], RELEASES[size]["model_type"].removesuffix("_text")
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, text_config=deepcopy(text), **TOWERS[model_type])
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for name, tensor in model.model.language_model.state_dict().items():
        tensor += torch.randn_like(tensor) * (tensor.shape[-1] ** -0.5 if tensor.dim() > 1 else 0.2)
        if "k_norm" in name:  # The scores have no scale of their own, so trained gains are small.
            tensor /= 8
    model.save_pretrained(directory)
    edit_json(directory / "config.json", text_config=text)
    return model


def add_unused_keys_and_values(directory):
    """The releases have them in the layers that share a cache, but transformers saves none."""
    stored = read_tensors(directory).items()
    added = {
        name.replace(f"layers.{source}.", f"layers.{shared}."): torch.randn_like(tensor)
        for source, shared in ((2, 3), (1, 4))
        for name, tensor in stored
        if f"language_model.layers.{source}.self_attn." in name and name.split(".")[5][0] in "kv"
    }
    assert len(added) == 6
    edit_tensors(directory, added)


@torch.no_grad()
def assert_matches(theirs, ours):
    logits = all_logits(ours, TOKEN_IDS.tolist(), chunk=29)
    torch.testing.assert_close(logits, theirs(TOKEN_IDS[None]).logits[0], atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize(
    "size",
    [
        "E2B",
        "12B",
        "26B-A4B",
        *(pytest.param(size, marks=pytest.mark.exhaustive) for size in ("E4B", "31B")),
    ],
)
def test_each_release(tmp_path, size):
    theirs = save_release(tmp_path, size)
    if RELEASES[size]["num_kv_shared_layers"]:
        add_unused_keys_and_values(tmp_path)
    with torch.no_grad():
        expected = theirs(TOKEN_IDS[None]).logits[0]
    for backend, shards in (("reference", 1), ("reference", 2), ("cpu", 1), ("cpu", 2)):

        def run(group, backend=backend):
            ours = load(tmp_path, create_backend(BackendOptions(backend, "float32", 1), group))
            return all_logits(ours, TOKEN_IDS.tolist(), chunk=29)

        with logged_from("WARNING") as warnings:
            for logits in run_shards(shards, run):
                torch.testing.assert_close(logits, expected, atol=TOLERANCE, rtol=0)
        assert warnings == []


@torch.no_grad()
@pytest.mark.parametrize("size", ["E2B", "12B", "26B-A4B"])
def test_only_the_larger_releases_let_an_image_see_ahead(tmp_path, size):
    """Text tokens that are marked as an image's get its mask, and need no vision tower."""
    theirs, token_types = save_release(tmp_path, size), torch.zeros_like(TOKEN_IDS)
    token_types[5:60] = 1
    # These are the masks of `generate`. Left to itself, 12B's `forward` opens the full layers too.
    embedded = theirs.get_input_embeddings()(TOKEN_IDS[None])
    masks = theirs.create_masks_for_generate(
        theirs.config, embedded, None, None, None, token_types[None]
    )
    expected = theirs(TOKEN_IDS[None], attention_mask=masks).logits[0]
    assert expected.allclose(theirs(TOKEN_IDS[None]).logits[0]) == (size == "E2B")
    spans = cut_into_spans([0, 5, 60, 75], [(5, 60)], list(range(5)))
    batch = Batch(TOKEN_IDS.tolist(), spans, list(range(75)))
    for backend in ("reference", "cpu"):
        ours = load(tmp_path, create_backend(BackendOptions(backend, "float32", 1)))
        ours.set_context_length(75)
        logits = ours.compile(ours.caches.allocate(5), 75, 75)(batch)
        torch.testing.assert_close(logits, expected, atol=TOLERANCE, rtol=0)


def test_inspect_accounts_for_the_language_model(tmp_path):
    save_release(tmp_path, "E2B")
    used = [tensor for name, tensor in read_tensors(tmp_path).items() if "language_model" in name]
    add_unused_keys_and_values(tmp_path)
    report = inspect_checkpoint(str(tmp_path))
    assert [problem for problem in report.problems if "tokenizer" not in problem] == []
    assert report.weight_bytes == sum(tensor.nbytes for tensor in used)


def test_only_the_layers_with_keys_have_a_cache():
    specs = describe(Config(RELEASES["E2B"])).cache_specs(DistributedInfo())
    assert [spec.values_per_token for spec in specs.values()] == [512, 1024, 512]


def test_the_shards_divide_the_per_layer_table_as_it_is_stored():
    class Watched(ReferenceBackend):
        def embedding(self, table, scale, first_id=None):
            self.tables[table.in_features] = table
            return super().embedding(table, scale, first_id)

    def per_layer_table(group):
        backend = Watched(group=group)
        backend.tables = {}
        load(gguf_path("gemma4"), backend)
        return backend.tables[4 * 32]

    first, second = run_shards(2, per_layer_table)
    assert first.encoding == second.encoding == "packed"
    assert first.out_features + second.out_features == 480


@torch.no_grad()
def test_an_adapter_may_have_the_unused_keys_and_values(tmp_path):
    """Versions of transformers that still built those modules let PEFT adapt them."""
    base = save_random_model(tmp_path / "base", "gemma4")
    save_random_adapter(base, tmp_path / "adapter", target_modules=["k_proj"])
    path = tmp_path / "adapter" / "adapter_model.safetensors"
    stored = read_tensors(path.parent)

    def open_with(layer):
        added = {k.replace(".1.", f".{layer}."): v for k, v in stored.items() if ".1." in k}
        edit_tensors(path.parent, added)
        (path.parent / "model.safetensors").rename(path)
        adapter = Adapter.open("poet", str(path.parent))
        return load(tmp_path / "base", ReferenceBackend(), [adapter])

    open_with(3)
    with pytest.raises(UserError, match=r"changes model\.layers\.4\.self_attn\.k_proj, which"):
        open_with(4)


@pytest.mark.parametrize(
    "full",
    [
        {"rope_type": "default", "rope_theta": 500.0},
        {"rope_type": "proportional", "rope_theta": 500.0, "factor": 3.0},
    ],
)
def test_rope_settings_take_nothing_from_the_default_ones(tmp_path, full):
    theirs = save_random_model(tmp_path, "gemma4", rope_parameters=ROPE | {FULL: full})
    assert_matches(theirs, load(tmp_path, ReferenceBackend()))


def test_the_rope_flags_keep_it_proportional(tmp_path):
    scaled = ROPE | {FULL: ROPE[FULL] | {"factor": 3.0}}
    theirs = save_random_model(tmp_path, "gemma4", rope_parameters=scaled)
    edit_json(tmp_path / "config.json", rope_parameters=ROPE)
    assert_matches(theirs, Model(Checkpoint.open(str(tmp_path), rope_factor=3), ReferenceBackend()))
    with pytest.raises(UserError, match="this model's RoPE takes only linear"):
        Checkpoint.open(str(tmp_path), rope_scaling="dynamic")


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"use_bidirectional_attention": "all"}, "`use_bidirectional_attention`"),
        ({"num_kv_shared_layers": 3}, "`num_kv_shared_layers`.*a layer of each type"),
        ({"num_kv_shared_layers": -1}, "`num_kv_shared_layers`"),
        ({"per_layer_config": {"1": {"skip": ["mlp"]}}}, "`1` in `per_layer_config`"),
        ({"per_layer_config": {"4": {"head_dim": 8}}}, "`4` in `per_layer_config`"),
        ({"per_layer_config": {"1": {"head_dim": 8}}}, "the same for every layer of type full"),
        ({"vocab_size_per_layer_input": 100}, "at least `vocab_size`, 101"),
        ({"rope_parameters": ROPE[FULL]}, "the settings of full_attention and sliding_attention"),
        ({"rope_parameters": {FULL: ROPE[FULL] | {"partial_rotary_factor": 2}}}, "at most 1"),
        ({"enable_moe_block": True}, "`moe_intermediate_size` is missing"),
    ],
)
def test_a_config_that_cannot_be_served_names_its_fault(changes, problem):
    model_type, options = CASES["gemma4"]
    config = Config({"model_type": model_type} | SIZES | options | changes)
    with pytest.raises(UserError, match=problem):
        rope_scaling.check(describe(config).positions)


@pytest.mark.parametrize(
    ("metadata", "tensors", "problem"),
    [
        ({}, {"rope_freqs.weight": None}, "no rope_freqs.weight that describes proportional"),
        ({}, {"rope_freqs.weight": floats(*range(1, 17))}, "no rope_freqs.weight that"),
        ({"gemma4.feed_forward_length": [64, 128, 128, 128]}, {}, "twice that in the layers"),
        ({"gemma4.attention.head_count_kv": [2, 1]}, {}, "a list of 4 sizes"),
        ({"gemma4.attention.sliding_window_pattern": 4 * [True]}, {}, "false for the last"),
        ({"gemma4.rope.dimension_count_swa": 4}, {}, "whole heads are rotated"),
        ({}, {"blk.0.layer_output_scale.weight": floats(1, 1)}, r"has shape \[2\], not \[1\]"),
    ],
)
def test_a_gguf_file_that_cannot_be_followed_is_refused(tmp_path, metadata, tensors, problem):
    with pytest.raises(UserError, match=problem):
        load(changed_copy("gemma4", tmp_path / "a.gguf", metadata, tensors), ReferenceBackend())


def test_suppressed_tokens_are_ignored_by_name(tmp_path):
    """The 12B model's `generation_config.json` may list some."""
    (tmp_path / "generation_config.json").write_text('{"suppress_tokens": [7], "top_k": 64}')
    with logged_from("WARNING") as warnings:
        assert sampling_defaults(tmp_path) == {"top_k": 64}
    assert [line.startswith("`suppress_tokens` in") for line in warnings] == [True]
