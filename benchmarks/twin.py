"""The float32 twin of a GGUF file, which shares no code with Shardline.

The `gguf` package dequantizes the weights and transformers runs them, with the source model's
config.json. The twin of the 1.7B model takes 7 GB, so its results are kept between runs.
"""

import hashlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import gguf
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoConfig, LlamaForCausalLM

from benchmarks.cache import cached

_VERSION = 1
"""Raise this when the way that the twin is computed changes."""


def log_probabilities(file: Path, source: Path, windows: Sequence[list[int]]) -> Iterator[Tensor]:
    """A [tokens, vocabulary] tensor for each window. `source` is the model that was converted."""

    def compute(output: Path) -> None:
        model = _load(file, source)
        with torch.inference_mode():
            logits = (model(torch.tensor([ids]), use_cache=False).logits[0] for ids in windows)
            save_file({str(n): each.log_softmax(dim=-1) for n, each in enumerate(logits)}, output)

    inputs = json.dumps([_VERSION, file.stat().st_size, file.stat().st_mtime_ns, windows])
    digest = hashlib.sha256(inputs.encode()).hexdigest()[:12]
    with safe_open(cached(f"twins/{file.stem}-{digest}.safetensors", compute), "pt") as saved:
        for number in range(len(windows)):
            yield saved.get_tensor(str(number))


def _load(file: Path, source: Path) -> LlamaForCausalLM:
    config = AutoConfig.from_pretrained(source)
    gguf_names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    with torch.device("meta"):
        # This lists a tied head once, as the embedding table, which is how the file has it too.
        names = [name for name, _ in LlamaForCausalLM(config).named_parameters()]

    def dequantized(name: str) -> Tensor:
        tensor = stored[f"{gguf_names[name.removesuffix('.weight')]}.weight"]
        values = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # The converter interleaves the two halves of each head, to suit llama.cpp's RoPE.
            pairs = values.reshape(-1, config.head_dim // 2, 2, config.hidden_size)
            return pairs.transpose(1, 2).reshape(values.shape)
        return values

    weights = {name: dequantized(name) for name in names}
    return LlamaForCausalLM.from_pretrained(
        None, config=config, state_dict=weights, dtype=torch.float32
    )
