"""Models that embed or rerank, against sentence-transformers and transformers."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import (
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
)

from logged import logged_warnings
from pooling_models import (
    encode,
    load_runner,
    random_inputs,
    save_embedder,
    save_model,
    vectors_of,
)
from text_generation_server.backends import BackendOptions, create_backend
from text_generation_server.checkpoint import Checkpoint
from text_generation_server.checkpoint.pooling import read_pooling
from text_generation_server.inspection.inspect import inspect_checkpoint
from text_generation_server.models import tasks
from text_generation_server.utils.errors import UserError

INPUTS = random_inputs([1, 9, 290, 32, 33])
EVERY_MODE = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")


def backend(name="cpu", dtype="float32"):
    return create_backend(BackendOptions(name, dtype=dtype, threads=2))


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def edit_json(path, change):
    values = json.loads(path.read_text())
    change(values)
    path.write_text(json.dumps(values))


@pytest.fixture
def bert(tmp_path):
    return save_embedder(tmp_path, "bert", "mean")


@pytest.mark.parametrize("name", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("model_type", "modes"),
    [
        ("bert", EVERY_MODE),
        ("bert", "cls"),
        ("xlm-roberta", "mean"),
        ("roberta", "lasttoken"),
        ("camembert", "cls"),
        ("qwen3", "lasttoken"),
        ("qwen3", "weightedmean"),
        ("gpt_neox", "lasttoken"),
    ],
    ids=str,
)
def test_a_batch_gets_the_vectors_of_sentence_transformers(tmp_path, name, model_type, modes):
    expected = vectors_of(save_embedder(tmp_path, model_type, modes), INPUTS)
    assert_close(encode(load_runner(tmp_path, backend(name)), INPUTS), expected)


@pytest.mark.parametrize("model_type", ["bert", "xlm-roberta"])
def test_a_cross_encoder_gives_the_logits_of_transformers(tmp_path, model_type):
    types = {"bert": 2, "xlm-roberta": 1}[model_type]
    kind = AutoModelForSequenceClassification
    model = save_model(tmp_path, model_type, kind, num_labels=1, type_vocab_size=types)
    segments = [(torch.arange(len(ids)) > len(ids) // 3).long() for ids in INPUTS]
    with torch.no_grad():
        pairs = zip(INPUTS, segments, strict=True)
        expected = [model(ids[None], token_type_ids=own[None] % types).logits for ids, own in pairs]
    assert_close(encode(load_runner(tmp_path, backend()), INPUTS, segments), torch.cat(expected))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(("model_type", "mode"), [("bert", "mean"), ("qwen3", "lasttoken")])
def test_no_other_input_changes_a_bit_of_a_vector(tmp_path, model_type, mode, dtype):
    expected = vectors_of(save_embedder(tmp_path, model_type, mode), INPUTS)
    runner = load_runner(tmp_path, backend(dtype=dtype))
    together = encode(runner, INPUTS)
    assert together.equal(torch.cat([encode(runner, [ids]) for ids in INPUTS]))
    assert torch.cosine_similarity(together, expected).min() > 0.9999


@pytest.mark.parametrize(
    ("model_type", "kind", "pool"),
    [
        ("bert", AutoModelForMaskedLM, lambda hidden: hidden.mean(dim=0)),
        ("xlm-roberta", AutoModelForMaskedLM, lambda hidden: hidden.mean(dim=0)),
        ("qwen3", AutoModelForCausalLM, lambda hidden: hidden[-1]),
    ],
)
def test_a_model_with_another_head_embeds_on_request_and_names_its_pooling(
    tmp_path, model_type, kind, pool
):
    base = save_model(tmp_path, model_type, kind).base_model
    with logged_warnings() as warnings:
        actual = encode(load_runner(tmp_path, backend(), "embed"), INPUTS)
    with torch.no_grad():
        assert_close(actual, torch.stack([pool(base(ids[None])[0][0]) for ids in INPUTS]))
    assert any("no sentence-transformers files" in line for line in warnings)


def test_the_first_names_of_berts_norms_are_read(tmp_path, bert):
    path = tmp_path / "model.safetensors"
    old = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor.clone()
        for name, tensor in load_file(path).items()
    }
    expected = vectors_of(bert, INPUTS)
    path.unlink()
    save_file(old | {"embeddings.position_ids": torch.arange(310)}, path)
    assert_close(encode(load_runner(tmp_path, backend()), INPUTS), expected)


def test_a_decoder_that_could_generate_still_does_unless_asked_to_embed(tmp_path):
    def task(flag=None):
        return tasks.choose_task(Checkpoint.open(str(tmp_path)), flag)

    save_embedder(tmp_path, "qwen3", "lasttoken")
    assert (task(), task("generate")) == ("embed", "generate")
    save_model(tmp_path, "qwen3", AutoModelForCausalLM)
    assert (task(), task("auto"), task("embed")) == ("generate", "generate", "embed")


@pytest.mark.parametrize("model_type", ["xlm-roberta", "qwen3"])
def test_inspect_names_the_task_and_a_missing_tensor(tmp_path, model_type):
    save_embedder(tmp_path, model_type, "lasttoken")
    report, path = inspect_checkpoint(str(tmp_path)), tmp_path / "model.safetensors"
    tensors = {name: it.clone() for name, it in load_file(path).items() if "pooler" not in name}
    assert (report.task, report.problems, report.bits_per_weight) == ("embed", [], 32)
    assert report.weight_bytes == sum(tensor.nbytes for tensor in tensors.values())
    assert report.max_positions == {"xlm-roberta": 308, "qwen3": 310}[model_type]

    lost = next(name for name in tensors if name.endswith(("query.weight", "q_proj.weight")))
    path.unlink()
    save_file({name: tensor for name, tensor in tensors.items() if name != lost}, path)
    (problem,) = inspect_checkpoint(str(tmp_path)).problems
    assert f"{lost} is missing" in problem


def test_older_pooling_files_join_their_modes_in_the_packages_order(tmp_path, bert):
    flags = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}
    path = tmp_path / "1_Pooling" / "config.json"
    path.write_text(json.dumps({"word_embedding_dimension": 64, **flags}), encoding="utf-8-sig")
    actual = encode(load_runner(tmp_path, backend()), INPUTS)
    path.write_text(path.read_text(encoding="utf-8-sig"))
    assert_close(actual, vectors_of(type(bert)(str(tmp_path), device="cpu"), INPUTS))


DENSE = {"type": "sentence_transformers.models.Dense", "path": "2_Dense"}


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("modules.json", lambda it: it.append(DENSE), "has the module .*Dense, but only"),
        ("modules.json", lambda it: it[1].update(type="mine.Pooling"), "has the module mine"),
        ("modules.json", lambda it: it[1].update(path="../x"), "a folder such as 1_Pooling"),
        ("modules.json", lambda it: it.append(3), "must hold a list of objects"),
        ("1_Pooling/config.json", lambda it: it.update(pooling_mode="sum"), "must be among cls"),
        ("1_Pooling/config.json", lambda it: it.update(include_prompt=False), "always pooled"),
        ("config_sentence_transformers.json", lambda it: it.update(truncate_dim=8), "`dimensions`"),
        (
            "sentence_bert_config.json",
            lambda it: it["modality_config"].update(message={}),
            "expects each input inside its chat template",
        ),
        (
            "sentence_bert_config.json",
            lambda it: it.update(processing_kwargs={"text": {"add_special_tokens": False}}),
            "`processing_kwargs` .* must be empty",
        ),
        (
            "config_sentence_transformers.json",
            lambda it: it.update(default_prompt_name="other"),
            "must be one of `prompts`",
        ),
    ],
)
def test_settings_that_would_give_other_vectors_are_refused(tmp_path, name, change, message):
    save_embedder(tmp_path, "bert", "mean", prompts={"query": "Q: "})
    edit_json(tmp_path / name, change)
    with pytest.raises(UserError, match=message):
        read_pooling(tmp_path)


@pytest.mark.parametrize(
    ("changes", "flag", "message"),
    [
        ({}, "generate", "A bert encoder cannot generate"),
        ({"position_embedding_type": "relative_key"}, None, "must be absolute"),
        ({"architectures": ["BertForSequenceClassification"]}, None, "classifier with 2 labels"),
        ({"model_type": "mpnet"}, "embed", "'mpnet' cannot embed here"),
        ({"model_type": "lfm2", "layer_types": ["conv"] * 2}, "embed", "has recurrent layers"),
    ],
)
def test_a_model_that_cannot_do_its_task_is_refused(tmp_path, bert, changes, flag, message):
    edit_json(tmp_path / "config.json", lambda config: config.update(changes))
    with pytest.raises(UserError, match=message):
        load_runner(tmp_path, backend(), flag)


@pytest.mark.parametrize(
    "inputs",
    [random_inputs([301]), random_inputs([1] * 7), random_inputs([3, 0]), [torch.tensor([512])]],
)
def test_a_batch_beyond_the_limits_is_refused(tmp_path, bert, inputs):
    with pytest.raises(ValueError, match=r"warmed up|vocabulary"):
        encode(load_runner(tmp_path, backend()), inputs)
