"""How many bytes of weights a decode step reads."""

from collections.abc import Mapping
from pathlib import Path

from gguf import GGUFReader
from huggingface_hub import parse_local_safetensors_file_metadata

from benchmarks.cache import cached

# The shard rounds a 16-bit head to 8 bits, with a 16-bit scale for each 32 weights.
_ROUNDED_HEAD_SHARE = 8.5 / 16


def file_bytes(checkpoint: Path) -> int:
    paths = checkpoint.glob("*.safetensors") if checkpoint.is_dir() else [checkpoint]
    return sum(path.stat().st_size for path in paths)


def checkpoint_bytes_per_token(checkpoint: Path) -> int:
    sizes = {}
    for path in checkpoint.glob("*.safetensors"):
        for name, tensor in parse_local_safetensors_file_metadata(path).tensors.items():
            start, stop = tensor.data_offsets
            sizes[name] = stop - start
    embedding = "model.embed_tokens.weight"
    for dense_head in sizes.keys() & {embedding, "lm_head.weight"}:
        sizes[dense_head] = round(sizes[dense_head] * _ROUNDED_HEAD_SHARE)
    return _read_in_a_step(sizes, embedding, head="lm_head.")


def gguf_bytes_per_token(path: Path) -> int:
    """The result is cached, because GGUFReader takes seconds to parse the vocabulary."""

    def count(output: Path) -> None:
        sizes = {tensor.name: int(tensor.n_bytes) for tensor in GGUFReader(path).tensors}
        output.write_text(str(_read_in_a_step(sizes, "token_embd.weight", head="output.")))

    return int(cached(f"sizes/{path.name}-{path.stat().st_size}", count).read_text())


def _read_in_a_step(sizes: Mapping[str, int], embedding: str, head: str) -> int:
    """Everything but the embedding table, which counts only where it is also the head."""
    has_head = any(name.startswith(head) for name in sizes)
    return sum(sizes.values()) - (sizes[embedding] if has_head else 0)
