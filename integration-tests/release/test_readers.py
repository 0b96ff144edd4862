"""What `quantize` says of each reader is what that reader's own loader does. No GPU is needed.

With READERS_DIR set, the readers' environments are kept there.
"""

import os
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import transformers
from transformers.pytorch_utils import Conv1D

from dense_twins import write_text
from dequantized import load_into_transformers
from logged import logged_from
from reader_environments import probe
from reader_models import FAMILY_CASES, save_model
from reader_probe import TOKEN_IDS
from text_generation_server.checkpoint import Checkpoint
from text_generation_server.quantize.convert import convert
from text_generation_server.quantize.options import Calibration, FormatName, Options
from text_generation_server.quantize.readers import READERS, TRIED_FAMILIES, Written
from text_generation_server.quantize.source import SourceModel

EXL2, GPTQ, AWQ = FormatName.EXL2, FormatName.GPTQ, FormatName.AWQ
COMPRESSED = FormatName.COMPRESSED_TENSORS
CALIBRATED = Calibration(samples=4, length=32)

FORMATS = {
    "exl2": Options(EXL2, 5),
    "gptq-sym": Options(GPTQ, 4, sym=True),
    "awq": Options(AWQ, 4),
    "compressed": Options(COMPRESSED, 4),
}
SETTINGS = {
    "gptq-default": Options(GPTQ, 4, calibration=CALIBRATED),
    "gptq-sym-act-order": Options(GPTQ, 4, calibration=CALIBRATED, sym=True),
    "gptq-sym-static": Options(GPTQ, 4, calibration=CALIBRATED, sym=True, static_groups=True),
    "gptq-sym-act-order-one-group": Options(GPTQ, 4, -1, act_order=True, sym=True),
    "gptq-asym": Options(GPTQ, 4),
    **{f"gptq-sym-{bits}-bits": Options(GPTQ, bits, sym=True) for bits in (2, 3, 8)},
    **{f"gptq-sym-by-{size}": Options(GPTQ, 4, size, sym=True) for size in (32, 96, 128, 256)},
    "awq-calibrated": Options(AWQ, 4, calibration=CALIBRATED),
    **{f"awq-by-{size}": Options(AWQ, 4, size) for size in (-1, 32, 96)},
    "compressed-calibrated": Options(COMPRESSED, 4, calibration=CALIBRATED),
    "compressed-asym": Options(COMPRESSED, 4, sym=False),
    "compressed-8-bits": Options(COMPRESSED, 8),
    "compressed-8-bits-asym": Options(COMPRESSED, 8, sym=False),
    **{f"compressed-by-{size}": Options(COMPRESSED, 4, size) for size in (-1, 32, 96)},
    "exl2-calibrated": Options(EXL2, 5, calibration=CALIBRATED),
}
ONLY_EXL2 = {"exl2": FORMATS["exl2"]}
# Each source has a case of `random_models`, changes to it, and its conversions.
SOURCES = {
    **{case: (case, {}, FORMATS) for case in FAMILY_CASES},
    "llama-192": (
        "llama",
        {"hidden_size": 192, "intermediate_size": 384, "num_attention_heads": 6},
        SETTINGS,
    ),
    "llama-bfloat16": ("llama", {"dtype": torch.bfloat16}, {"compressed": FORMATS["compressed"]}),
    "phi3-asym": ("phi3", {}, {"compressed": SETTINGS["compressed-asym"]}),
    "gemma3-irregular": (
        "gemma3",
        {"layer_types": ["full_attention", "sliding_attention", "full_attention"]},
        ONLY_EXL2,
    ),
    **{case: (case, {}, ONLY_EXL2) for case in ("linear-rope", "yarn", "mistral-no-window")},
    "gemma2-irregular": ("gemma2-listed-layers-no-caps", {}, ONLY_EXL2),
}
CONVERSIONS = [(source, name) for source, (*_, own) in SOURCES.items() for name in own]


class Converted(NamedTuple):
    directory: Path
    log: list[str]


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    root, converted = tmp_path_factory.mktemp("checkpoints"), {}
    text = write_text(root / "text")
    for source, (case, changes, conversions) in SOURCES.items():
        dense = save_model(root / source / "dense", case, **changes)
        for name, options in conversions.items():
            calibration = options.calibration and replace(options.calibration, file=text)
            with logged_from("INFO") as log:
                convert(
                    str(dense), None, dense.parent / name, replace(options, calibration=calibration)
                )
            converted[source, name] = Converted(dense.parent / name, log)
    return converted


@pytest.fixture(scope="module")
def results_of(checkpoints, tmp_path_factory):
    parent = Path(os.environ.get("READERS_DIR") or tmp_path_factory.mktemp("readers"))
    directories = [each.directory for each in checkpoints.values()]
    return cache(lambda it: dict(zip(checkpoints, probe(parent, it, directories), strict=True)))


def twin_of(directory):
    """transformers' dense model, with the weights as Shardline decodes them."""
    return load_into_transformers(Checkpoint.open(str(directory)), exactly=True)


def logits_fault(result, directory):
    """A correct load differs by the rounding of 16 bits, and a wrong one by over a half."""
    with torch.no_grad():
        expected = twin_of(directory)(TOKEN_IDS).logits[0]
    error = ((result["logits"] - expected).norm(dim=1) / expected.norm(dim=1)).median()
    return None if error < 0.05 else f"The logits differ by {error}"


def weights_fault(result, directory):
    """vLLM merges and renames modules, so each of its columns is sought among all of ours."""
    ours = [
        module.weight.detach().T if isinstance(module, Conv1D) else module.weight.detach()
        for module in twin_of(directory).modules()
        if isinstance(module, torch.nn.Linear | Conv1D)
    ]
    if not result["weights"] and "awq" not in directory.name:  # It decodes AWQ only on a GPU.
        return "No layer is quantized"
    # It runs Gemma 2 and 3 in bfloat16 even if they are float16, and rounds the scales to that.
    tolerance = 1e-5 + 2**-8 * result["changes_dtype"]
    for name, weight in result["weights"].items():
        rows = torch.cat([each for each in ours if each.shape[1] == len(weight)])
        distances = torch.cdist(weight.T.double(), rows.double()).amin(1) / weight.norm(dim=0)
        if not distances.max() < tolerance:
            return f"{name} differs by {distances.max()}"
    return None


def attention_fault(result, directory):
    """exllamav2's windows and RoPE frequencies, against transformers' for the source."""
    model = transformers.AutoModelForCausalLM.from_pretrained(directory.parent / "dense")
    config, rotary = model.config, getattr(model.base_model, "rotary_emb", None)
    window = getattr(config, "sliding_window", None)
    types = getattr(config, "layer_types", None) or ["sliding_attention"] * len(result["windows"])
    if result["windows"] != [window if each == "sliding_attention" else None for each in types]:
        return f"The windows are {result['windows']}"
    if result["query_pre_attn_scalar"] != getattr(config, "query_pre_attn_scalar", None):
        return f"The queries' scalar is {result['query_pre_attn_scalar']}"
    for layer_type, theirs in zip(types, result["inv_freq"], strict=True) if rotary else ():
        by_type = getattr(rotary, f"{layer_type}_inv_freq", None)
        expected = rotary.inv_freq if by_type is None else by_type
        if not torch.allclose(theirs.float(), expected, rtol=2e-3):
            return f"The frequencies of {layer_type} differ"
    return None


FAULTS = {
    "vLLM": weights_fault,
    "transformers": logits_fault,
    "GPTQModel": logits_fault,
    "exllamav2": attention_fault,
}


@pytest.mark.parametrize(("source", "name"), CONVERSIONS)
@pytest.mark.parametrize("reader", FAULTS)
def test_a_reader_does_what_the_run_says(reader, source, name, checkpoints, results_of):
    directory, log = checkpoints[source, name]
    (said,) = (line for line in log if line.startswith(f"{reader} "))
    if "may take it" in said:
        pytest.skip(said)
    if reader == "GPTQModel" and name.startswith("compressed"):
        pytest.skip("It passes a format that it does not know to transformers")
    if reader == "exllamav2" and name == "gptq-sym-by-96":
        pytest.skip("Its CUDA code infers the group size")
    result = results_of(reader.lower())[source, name]
    fault = result.get("traceback") or FAULTS[reader](result, directory)
    assert (fault is None) == said.endswith(" takes it"), f"{said}\n{fault}"
    if " takes it, but " in said:
        assert "traceback" not in result


def test_the_families_and_releases_that_are_called_tried_are_these(checkpoints):
    sources = (
        SourceModel.open(str(checkpoints[case, "awq"].directory.parent / "dense"), None)
        for case in FAMILY_CASES
    )
    assert {Written(it, FORMATS["awq"], None).family for it in sources} == set(TRIED_FAMILIES)
    versions = {reader.name: reader.version for reader in READERS}
    assert versions.keys() == FAULTS.keys()
    assert versions["transformers"] == transformers.__version__
