"""MoE models as transformers 5 saves them unconverted, with a layer's experts in two tensors."""

import pytest
import torch

from checkpoint_files import edit_json, edit_tensors, read_tensors
from passes import all_logits, load
from random_models import save_random_model
from shard_threads import run_shards
from text_generation_server.backends.cpu import CpuBackend
from text_generation_server.checkpoint import Checkpoint
from text_generation_server.checkpoint.slicing import WeightSlice
from text_generation_server.inspection.inspect import inspect_checkpoint
from text_generation_server.inspection.sizes import weight_sizes
from text_generation_server.quantize.convert import convert
from text_generation_server.quantize.options import FormatName, Options
from text_generation_server.utils.errors import UserError

EXPERTS = "model.layers.0.mlp.experts"


@pytest.fixture(params=["mixtral", "qwen3-moe"])
def model(request, tmp_path):
    """Saved in both forms, as `apart` and `fused`."""
    model = save_random_model(
        tmp_path / "apart", request.param, hidden_size=64, intermediate_size=96
    )
    model.save_pretrained(tmp_path / "fused", save_original_format=False)
    assert f"{EXPERTS}.gate_up_proj" in read_tensors(tmp_path / "fused")
    return model


@pytest.mark.parametrize("shards", [1, 2])
def test_logits_match_transformers(model, shards, tmp_path):
    token_ids = torch.arange(3, 40)
    expected = model(token_ids[None]).logits[0].detach()

    def work(group):
        ours = load(tmp_path / "fused", CpuBackend("float32", 1, group=group))
        return all_logits(ours, token_ids.tolist())

    torch.testing.assert_close(run_shards(shards, work)[0], expected, atol=2e-4, rtol=0)


def test_inspect_counts_each_expert_once(model, tmp_path):
    fused, apart = (inspect_checkpoint(str(tmp_path / form)) for form in ("fused", "apart"))
    assert (fused.weight_bytes, fused.complete) == (4 * model.num_parameters(), True)
    assert fused.layers == apart.layers
    assert weight_sizes(Checkpoint.open(str(tmp_path / "fused"))) == (32, fused.weight_bytes)


@pytest.mark.usefixtures("model")
@pytest.mark.parametrize("options", [Options(FormatName.EXL2, 5), Options(FormatName.GPTQ, 4, 32)])
def test_quantizing_gives_the_tensors_that_separate_experts_give(options, tmp_path):
    for form in ("fused", "apart"):
        convert(str(tmp_path / form), None, tmp_path / f"from-{form}", options)
    found, expected = (read_tensors(tmp_path / f"from-{form}") for form in ("fused", "apart"))
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


@pytest.mark.parametrize("model", ["qwen3-moe"], indirect=True)
def test_scattered_outputs_of_an_expert_are_read_from_its_own_half(model, tmp_path):
    outputs = torch.tensor([63, 0, 17])
    checkpoint = Checkpoint.open(str(tmp_path / "fused"))
    matrix = checkpoint.dense(f"{EXPERTS}.3.up_proj", 64, 64, WeightSlice(range(32, 64), outputs))
    _, up = model.get_submodule(EXPERTS).gate_up_proj[3].chunk(2)
    assert matrix.weight.equal(up[outputs, 32:])


@pytest.mark.parametrize("model", ["qwen3-moe"], indirect=True)
def test_fused_tensors_that_do_not_fit_the_config_are_refused(model, tmp_path):
    directory, backend = tmp_path / "fused", CpuBackend("float32", 1)
    stacked = model.get_submodule(EXPERTS).down_proj.detach()
    edit_tensors(directory, {f"{EXPERTS}.down_proj": torch.cat([stacked, stacked[:1]])})
    with pytest.raises(UserError, match=rf"does not use {EXPERTS}\.5\.down_proj"):
        load(directory, backend)
    edit_json(directory / "config.json", moe_intermediate_size=32)
    with pytest.raises(UserError, match=rf"a part of {EXPERTS}\.gate_up_proj, .* has shape"):
        load(directory, backend)
