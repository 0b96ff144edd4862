"""The work that a token takes: the bytes of weights read, and the multiply-accumulates."""

import json
from pathlib import Path

from huggingface_hub import parse_local_safetensors_file_metadata

# The shard rounds a 16-bit head to 8 bits, with a 16-bit scale for each 32 weights.
_ROUNDED_HEAD_SHARE = 8.5 / 16


def file_bytes(checkpoint: Path) -> int:
    paths = checkpoint.glob("*.safetensors") if checkpoint.is_dir() else [checkpoint]
    return sum(path.stat().st_size for path in paths)


def bytes_per_token(checkpoint: Path) -> int:
    """Everything but the embedding table, which counts only where it is also the head."""
    sizes = {}
    for path in checkpoint.glob("*.safetensors"):
        for name, tensor in parse_local_safetensors_file_metadata(path).tensors.items():
            start, stop = tensor.data_offsets
            sizes[name] = stop - start
    embedding = "model.embed_tokens.weight"
    for dense_head in sizes.keys() & {embedding, "lm_head.weight"}:
        sizes[dense_head] = round(sizes[dense_head] * _ROUNDED_HEAD_SHARE)
    has_head = any(name.startswith("lm_head.") for name in sizes)
    return sum(sizes.values()) - (sizes[embedding] if has_head else 0)


def products_per_prompt_token(checkpoint: Path) -> int:
    """Those of a Llama's linear layers, without attention.

    Only a prompt's last token needs logits, so the last layer counts with its keys and values
    alone, and the head not at all.
    """
    config = json.loads((checkpoint / "config.json").read_text())
    hidden: int = config["hidden_size"]
    kv_width = hidden * config["num_key_value_heads"] // config["num_attention_heads"]
    keys_and_values = 2 * hidden * kv_width
    layer = keys_and_values + 2 * hidden * hidden + 3 * hidden * config["intermediate_size"]
    return int((config["num_hidden_layers"] - 1) * layer + keys_and_values)
