"""A tiny model of each family, with the sizes and keys that other projects' readers insist on."""

import shutil

import torch

from checkpoint_files import edit_json, fixture_path
from random_models import CASES, save_random_model

FAMILY_CASES = (
    *("llama3-rope", "mistral-window", "ministral", "ministral3", "mixtral", "smollm3"),
    *("qwen2-window-off", "qwen3", "qwen3-moe-renormalized", "qwen35", "qwen35-moe", "qwen3-next"),
    *("gemma", "gemma2", "gemma3", "gemma4", "gemma4-moe", "phi3", "gpt2", "neox-parallel"),
    *("lfm2", "lfm2-moe", "gpt-oss", "glm4-moe", "glm4-moe-lite", "deepseek-v3"),
)
# Marlin's kernels for experts need 128. Qwen's tokenizer class adds a token to the fixture's.
_SIZES = {"vocab_size": 544, "hidden_size": 128, "intermediate_size": 128}
# The released models' configs have these, though transformers does not, and vLLM reads them.
_RELEASED_KEYS = {
    "lfm2": {"conv_dim": 128, "block_dim": 128, "block_ff_dim": 128},
    "glm4-moe-lite": {"first_k_dense_replace": 1, "topk_method": "noaux_tc"},
    "deepseek-v3": {"topk_method": "noaux_tc"},
}


def save_model(directory, case, dtype=torch.float16, **changes):
    options, sizes = CASES[case][1], dict(_SIZES)
    sizes |= {key: 128 for key in options if key.endswith("intermediate_size") or key == "n_inner"}
    if "kv_lora_rank" in options:  # GPTQ needs a multiple of 32 outputs.
        sizes["qk_rope_head_dim"] = 32
    if case == "gemma":  # Likewise, and it has one head of keys.
        sizes["head_dim"] = 32
    if case == "gemma3":  # exllamav2 has no other base for the sliding layers than the usual one.
        sliding = {"rope_type": "default", "rope_theta": 10_000.0}
        sizes["rope_parameters"] = options["rope_parameters"] | {"sliding_attention": sliding}
    save_random_model(directory, case, dtype, **sizes | changes)
    edit_json(directory / "config.json", **_RELEASED_KEYS.get(case, {}))
    for path in fixture_path("llama-awq").glob("tokenizer*"):
        shutil.copyfile(path, directory / path.name)
    return directory
