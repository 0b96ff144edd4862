"""The dense models that every quantized one is made from."""

import shutil
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig

_CONFIG_FILES = ["config.json", "generation_config.json"]
_TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"]


def write_smollm2(size: str, directory: Path) -> None:
    copy_from_smollm2(size, directory, [*_CONFIG_FILES, "model.safetensors"])


def write_untrained_smollm2(directory: Path) -> None:
    copy_from_smollm2("135M", directory, _CONFIG_FILES)
    _write_random_weights(AutoConfig.from_pretrained(directory), directory)


def write_tiny_llama(directory: Path) -> None:
    """One narrow layer with SmolLM2's vocabulary."""
    copy_from_smollm2("135M", directory, _CONFIG_FILES)
    smollm2 = AutoConfig.from_pretrained(directory)
    config = AutoConfig.for_model(
        "llama",
        architectures=["LlamaForCausalLM"],
        num_hidden_layers=1,
        hidden_size=32,
        intermediate_size=32,
        num_attention_heads=1,
        num_key_value_heads=1,
        max_position_embeddings=32768,
        tie_word_embeddings=False,
        vocab_size=smollm2.vocab_size,
        bos_token_id=smollm2.bos_token_id,
        eos_token_id=smollm2.eos_token_id,
        dtype="bfloat16",
    )
    config.save_pretrained(directory)
    _write_random_weights(config, directory)


def _write_random_weights(config: PreTrainedConfig, directory: Path) -> None:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]

    shapes = dict(model.named_parameters())  # This lists a tied head once.
    generator = torch.Generator().manual_seed(0)

    def values(name: str, shape: torch.Size) -> torch.Tensor:
        if name.endswith("norm.weight"):
            return torch.ones(shape)
        return torch.empty(shape).normal_(std=config.initializer_range, generator=generator)

    tensors = {name: values(name, tensor.shape).bfloat16() for name, tensor in shapes.items()}
    save_file(tensors, directory / "model.safetensors", metadata={"format": "pt"})


def copy_from_smollm2(size: str, directory: Path, names: list[str]) -> None:
    names = names + _TOKENIZER_FILES
    repository = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
    snapshot = Path(snapshot_download(repository, allow_patterns=names))
    directory.mkdir()
    for name in names:
        shutil.copyfile(snapshot / name, directory / name)
