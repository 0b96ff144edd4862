"""Dense models for the quantizer to start from, and text for them to read."""

import random
import shutil

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from checkpoint_files import fixture_path, read_json, read_tensors

_WORDS = "the a of and to in it was for on with as by at from that river town Mill 1784 , .".split()  # noqa: SIM905


def make_dense_twin(name, directory, **changes):
    """A dense model with random weights and the config and tokenizer of a fixture."""
    values = read_json(fixture_path(name) / "config.json") | changes
    values.pop("quantization_config", None)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**values))
    for key, parameter in model.named_parameters():
        parameter.data.normal_(std=0.5 if "norm" in key else 0.02)
    model.save_pretrained(directory)
    for path in fixture_path(name).glob("tokenizer*"):
        shutil.copyfile(path, directory / path.name)
    return directory


def write_text(path, seed=0, words=1500):
    path.write_text(" ".join(random.Random(seed).choices(_WORDS, k=words)))
    return path


def layout(directory):
    """Names, types and shapes, apart from lengths that follow from EXL2's choice of groups."""
    by_groups = (".q_weight", ".q_scale", ".q_scale_max", ".q_groups")
    return {
        name: (tensor.dtype, tensor.shape[name.endswith(by_groups) :])
        for name, tensor in read_tensors(directory).items()
    }


def decoder_bits_per_weight(written, source):
    stored, dense = read_tensors(written), read_tensors(source)
    size = sum(8 * tensor.nbytes for name, tensor in stored.items() if "_proj.q_" in name)
    return size / sum(t.numel() for name, t in dense.items() if name.endswith("_proj.weight"))
