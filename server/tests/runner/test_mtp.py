"""The MTP head: its logits against transformers', and checkpoints whose head cannot be used."""

import gguf
import numpy as np
import pytest
import torch

from checkpoint_files import edit_json, edit_tensors, read_tensors
from float_fixtures import store_in_fp8
from gguf_files import changed_copy, floats, gguf_path, read_model
from logged import logged_from
from mtp_drafting import DRAFTS, PROMPTS, SAMPLED, TOKEN_IDS, Drafting, draft_twice, load
from mtp_models import Oracle, head_prefix, save_with_head
from passes import all_logits
from runners import SimulatedGpuBackend
from shard_threads import run_shards
from text_generation_server.backends import BackendOptions, create_backend
from text_generation_server.checkpoint import Checkpoint
from text_generation_server.inspection.inspect import inspect_checkpoint
from text_generation_server.inspection.printing import as_text
from text_generation_server.inspection.report import MtpReport
from text_generation_server.layers import Linear, Norm
from text_generation_server.runner.model import Model

CASES = ["qwen35", "qwen35-moe", "qwen3-next", "deepseek-v3", "glm4-moe", "glm4-moe-lite"]
TOLERANCE = 2e-4


def expected_logits(directory, case):
    oracle = Oracle(directory, case)
    sequences = PROMPTS + [prompt + more for prompt, more in zip(PROMPTS, SAMPLED, strict=True)]
    return torch.stack(list(map(oracle.draft_logits, sequences, 2 * DRAFTS)))


@pytest.fixture(scope="module", params=CASES)
def saved(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("mtp")
    save_with_head(directory, request.param)
    return directory, expected_logits(directory, request.param)


@pytest.mark.parametrize(("backend", "shards"), [("reference", 1), ("cpu", 1), ("cpu", 2)])
def test_the_heads_logits_match_transformers(saved, backend, shards):
    directory, expected = saved
    first, *others = run_shards(shards, lambda group: draft_twice(load(directory, backend, group)))
    torch.testing.assert_close(first, expected, atol=TOLERANCE, rtol=0)
    assert all(map(first.equal, others))


def test_the_head_changes_no_logit_of_the_model_and_chunks_none_of_its_own(saved):
    plain, drafting = (load(saved[0], with_mtp=it, dtype="float16") for it in (False, True))
    assert plain.mtp is None
    assert len(drafting.caches.specs) == len(plain.caches.specs) + 1
    assert all_logits(drafting, TOKEN_IDS, 47).equal(all_logits(plain, TOKEN_IDS, 47))
    assert draft_twice(drafting, chunk=1).equal(draft_twice(drafting, chunk=64))


@pytest.mark.parametrize("case", ["qwen35", "deepseek-v3"])
def test_a_quantized_head_matches_transformers_on_the_decoded_weights(tmp_path, case):
    """Qwen's projection stays dense here, as it does in the released FP8 checkpoints."""
    save_with_head(tmp_path, case)
    store_in_fp8(tmp_path, [32, 32])
    logits, tensors, decoded = draft_twice(load(tmp_path)), read_tensors(tmp_path), {}
    for name, values in tensors.items():
        if (scales := tensors.get(f"{name}_scale_inv")) is not None:
            scales = scales.kron(torch.ones(32, 32))[: len(values), : values.shape[1]]
            decoded |= {name: values.float() * scales, f"{name}_scale_inv": None}
    assert any(name.startswith(head_prefix(case)) for name in decoded)
    edit_tensors(tmp_path, decoded)
    edit_json(tmp_path / "config.json", quantization_config=None)
    torch.testing.assert_close(logits, expected_logits(tmp_path, case), atol=TOLERANCE, rtol=0)


def test_a_position_whose_next_token_is_late_waits_for_the_pass_that_repeats_it(tmp_path):
    save_with_head(tmp_path, "glm4-moe")
    drafting = Drafting(load(tmp_path))
    drafting.prefill(64)
    before = drafting.draft()
    drafting.run(
        [(slot, len(slot.token_ids) - 1, len(slot.token_ids), [], []) for slot in drafting.slots]
    )
    assert drafting.draft().equal(before)


@pytest.mark.parametrize("name", ["qwen35", "glm4-moe", "glm4-moe-lite"])
def test_the_head_that_llama_cpps_converter_wrote_is_read(name):
    """Its block is a copy of the model's last, whose logits other tests compare."""
    model, stored = load(gguf_path(name)), read_model(name)[1]
    checkpoint, head = model.checkpoint, model.decoder.mtp

    def values(layer):
        linears = [
            checkpoint.matrix(it.name, it.in_features, it.out_features) for it in layer.walk(Linear)
        ]
        return [it.dequantize() for it in linears] + [
            it.read(checkpoint)[0] for it in layer.walk(Norm)
        ]

    pairs = zip(values(head.block), values(model.decoder.blocks[-1]), strict=True)
    assert all(own.equal(last) for own, last in pairs)
    # llama.cpp multiplies by a norm's weight as it is stored.
    modules = {"enorm": head.embedding_norm, "hnorm": head.hidden_norm}
    modules |= {"shared_head_norm": head.norm, "eh_proj": head.projection}
    for module, layer in modules.items():
        expected = gguf.dequantize(*stored[f"blk.2.nextn.{module}.weight"])
        np.testing.assert_allclose(values(layer)[0], expected.T, atol=1e-6)
    assert draft_twice(model).isfinite().all()


def assert_serves_without_head(path, plain, reason, shards=1):
    def work(group):
        model = load(path, group=group)
        assert model.mtp is None
        assert model.caches.specs.keys() == plain.caches.specs.keys()
        return all_logits(model, TOKEN_IDS)

    with logged_from("INFO") as lines:
        logits = run_shards(shards, work)[0]
    torch.testing.assert_close(logits, all_logits(plain, TOKEN_IDS), atol=TOLERANCE, rtol=0)
    assert [line for line in lines if "MTP head" in line and reason in line]


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"mtp.norm.weight": None}, "mtp.norm.weight is missing"),
        ({"mtp.fc.weight": torch.ones(48, 48)}, "has shape [48, 48], not [48, 96]"),
        ({"mtp.fc.weight": torch.ones(48, 96, dtype=torch.float64)}, "has type F64"),
        ({"mtp.embed_tokens.weight": torch.ones(101, 48)}, "does not use mtp.embed_tokens"),
    ],
)
def test_a_model_whose_head_cannot_be_used_is_served_without_it(tmp_path, changes, reason):
    save_with_head(tmp_path, "qwen35")
    plain = load(tmp_path, with_mtp=False)
    edit_tensors(tmp_path, changes)
    assert_serves_without_head(tmp_path, plain, reason)


@pytest.mark.parametrize("case", ["qwen35", "glm4-moe"])
def test_a_head_that_only_the_config_has_gets_a_line_in_the_log(tmp_path, case):
    save_with_head(tmp_path, case)
    plain = load(tmp_path, with_mtp=False)
    head = [name for name in read_tensors(tmp_path) if name.startswith(head_prefix(case))]
    edit_tensors(tmp_path, dict.fromkeys(head))
    assert_serves_without_head(tmp_path, plain, "the weights have none")


def test_all_shards_leave_out_a_head_that_one_finds_damaged(tmp_path):
    save_with_head(tmp_path, "qwen35")
    projection = read_tensors(tmp_path)["mtp.fc.weight"]
    projection[-1, 0] = torch.nan
    edit_tensors(tmp_path, {"mtp.fc.weight": projection})

    def work(group):
        backend = create_backend(BackendOptions("cpu", "float32", 1), group)
        return Model(Checkpoint.open(str(tmp_path), quantize="eetq"), backend, with_mtp=True).mtp

    with logged_from("WARNING") as lines:
        assert run_shards(2, work) == [None, None]
    assert sorted("another shard" in line for line in lines if "MTP head" in line) == [False, True]


def test_an_unknown_tensor_in_a_gguf_head_does_not_stop_the_model(tmp_path):
    path = changed_copy(
        "qwen35", tmp_path / "a.gguf", tensors={"blk.2.nextn.new.weight": floats(1)}
    )
    assert_serves_without_head(path, load(gguf_path("qwen35"), with_mtp=False), "nextn.new.weight")


def test_further_layers_of_a_head_are_left_out(tmp_path):
    save_with_head(tmp_path, "qwen35")
    expected, tensors = draft_twice(load(tmp_path)), read_tensors(tmp_path)
    # Some tools also put the head inside `model`.
    head = {f"model.{name}": it for name, it in tensors.items() if name.startswith("mtp.")}
    head["model.mtp.layers.1.input_layernorm.weight"] = torch.ones(48)
    edit_tensors(tmp_path, {name: None for name in tensors if name.startswith("mtp.")} | head)
    assert draft_twice(load(tmp_path)).equal(expected)


def test_a_gpu_serves_without_the_head_and_says_so(tmp_path):
    save_with_head(tmp_path, "glm4-moe")
    with logged_from("INFO") as lines:
        model = Model(Checkpoint.open(str(tmp_path)), SimulatedGpuBackend(threads=1), with_mtp=True)
    assert model.mtp is None
    assert "The MTP head is left out, since it drafts only on the CPU" in lines


def test_inspect_reports_what_the_head_adds_and_warns_of_one_that_cannot_be_used(tmp_path):
    save_with_head(tmp_path, "qwen35")
    report, tensors = inspect_checkpoint(str(tmp_path)), read_tensors(tmp_path)
    head_bytes = sum(it.nbytes for name, it in tensors.items() if name.startswith("mtp."))
    # A token has two keys and two values, of 16 elements in 16 bits.
    assert report.mtp_head == MtpReport(head_bytes, 4 * 16 * 2)
    assert report.weight_bytes + head_bytes == sum(it.nbytes for it in tensors.values())
    assert "MTP head" in as_text(report)

    edit_tensors(tmp_path, {"mtp.norm.weight": None})
    damaged = inspect_checkpoint(str(tmp_path))
    assert (damaged.mtp_head, damaged.problems) == (None, report.problems)
    assert [line for line in damaged.warnings if "mtp.norm.weight is missing" in line]
