"""Downloads, against a stand-in for the Hub on the loopback interface."""

import errno
import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import constants, file_download
from safetensors.torch import save

from checkpoint_files import FIXTURES, fixture_path, pickled, read_json, read_tensors
from stand_in_hub import FINE_GRAINED, MODEL, commit_of, files_of, serving_hub, sha256
from text_generation_server.checkpoint import Checkpoint, tokenizer
from text_generation_server.checkpoint.repository import AdapterFiles
from text_generation_server.utils.errors import UserError

WEIGHTS = {f"output-0000{index}-of-00002.safetensors" for index in (1, 2)}
LAST = max(WEIGHTS)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving_hub(tmp_path, monkeypatch) as hub:
        card = {"README.md": b"---\npipeline_tag: text-generation\n---\n"}
        clutter = ["cal_data.safetensors", "out_tensor/a.safetensors", "pytorch_model.bin"]
        clutter += ["adapter_model.safetensors", "vocab.json", "modeling.py", "measurement.json"]
        model = files_of(fixture_path("llama-exl2")) | dict.fromkeys(clutter, b"unneeded")
        hub.branches = {"main": card, "4.0bpw": model | card}
        yield hub


def assert_whole(hub, directory, tmp_path):
    assert all((directory / name).read_bytes() == hub.branches["4.0bpw"][name] for name in WEIGHTS)
    assert not list(tmp_path.rglob("*.incomplete"))


def test_only_the_needed_files_are_downloaded_and_only_once(hub):
    checkpoint = Checkpoint.open(MODEL, "4.0bpw")
    assert checkpoint.format_name == "exl2"
    assert (checkpoint.sha, checkpoint.pipeline_tag) == (commit_of("4.0bpw"), "text-generation")
    small = {"config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"}
    assert set(hub.sent) == WEIGHTS | small | {"README.md"}
    hub.requests.clear()
    for revision in ("4.0bpw", checkpoint.sha):
        assert Checkpoint.open(MODEL, revision).directory == checkpoint.directory
    assert hub.requests == []


def test_every_source_of_chat_templates_is_downloaded(hub):
    sources = {"chat_template.jinja", "chat_template.json", "processor_config.json"}
    sources.add("additional_chat_templates/tool_use.jinja")
    hub.branches["4.0bpw"] |= dict.fromkeys(sources, b"{}")
    directory = Checkpoint.open(MODEL, "4.0bpw").directory
    assert all((directory / name).is_file() for name in sources)
    hub.requests.clear()
    Checkpoint.open(MODEL, "4.0bpw")
    assert hub.requests == []


def test_an_interrupted_download_is_completed(hub):
    hub.forbidden = {LAST}
    with pytest.raises(UserError, match="answered 403"):
        Checkpoint.open(MODEL, "4.0bpw")
    hub.forbidden.clear()
    hub.sent.clear()
    assert Checkpoint.open(MODEL, "4.0bpw").has_matrix("lm_head")
    assert set(hub.sent) == {LAST}


def test_a_missing_small_file_is_fetched_if_the_hub_can_be_asked(hub, monkeypatch):
    path = Checkpoint.open(MODEL, "4.0bpw").directory / "generation_config.json"
    path.unlink()
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        assert Checkpoint.open(MODEL, "4.0bpw").directory == path.parent
    Checkpoint.open(MODEL, "4.0bpw")
    assert path.is_file()


def test_offline_mode_makes_no_request(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="HF_HUB_OFFLINE is set"):
        Checkpoint.open(MODEL, "4.0bpw")
    assert hub.requests == []


def test_older_volumes_are_reused(hub, tmp_path):
    Checkpoint.open(MODEL, "4.0bpw")
    (tmp_path / "hub/models--owner--model").rename(tmp_path / "models--owner--model")
    hub.requests.clear()
    assert Checkpoint.open(MODEL, "4.0bpw").has_matrix("lm_head")
    assert hub.requests == []


@pytest.mark.parametrize(
    ("model_id", "revision", "message"),
    [
        ("owner/typo", None, "owner/typo is neither a directory nor a model on the Hub"),
        ("not/an/id", None, "neither a directory nor a Hub id"),
        (MODEL, "9.0bpw", r"no revision 9\.0bpw"),
        (MODEL, None, r"Revision main .* has no weights .* --revision: 4\.0bpw"),
    ],
)
def test_wrong_names_are_explained(hub, model_id, revision, message):
    with pytest.raises(UserError, match=message):
        Checkpoint.open(model_id, revision)


def test_unusable_settings_are_refused_before_the_weights_are_fetched(hub):
    config = {"model_type": "llama", "quantization_config": {"quant_method": "hqq"}}
    hub.branches["4.0bpw"]["config.json"] = json.dumps(config).encode()
    with pytest.raises(UserError, match="quantized with hqq"):
        Checkpoint.open(MODEL, "4.0bpw")
    assert not hub.sent.keys() & WEIGHTS


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "has no tokenizer.json"), (b'{"model": {', r"Cannot read .*tokenizer\.json")],
)
def test_an_unusable_tokenizer_is_refused_before_the_weights_are_fetched(hub, content, message):
    del hub.branches["4.0bpw"]["tokenizer.json"]
    hub.branches["4.0bpw"] |= {"tokenizer.json": content} if content else {}
    with pytest.raises(UserError, match=message):
        Checkpoint.open(MODEL, "4.0bpw")
    assert not hub.sent.keys() & WEIGHTS


def test_hf_api_token_overrides_hf_token(hub, monkeypatch):
    hub.members = {"special"}
    with pytest.raises(UserError, match=r"is gated; .* HF_TOKEN"):
        Checkpoint.open(MODEL, "4.0bpw")
    monkeypatch.setenv("HF_API_TOKEN", "special")
    assert Checkpoint.open(MODEL, "4.0bpw").has_matrix("lm_head")


def test_overridden_weights_are_not_downloaded(hub, monkeypatch):
    monkeypatch.setenv("WEIGHTS_CACHE_OVERRIDE", str(fixture_path("llama-exl2")))
    assert Checkpoint.open(MODEL, "4.0bpw").has_matrix("lm_head")
    assert not hub.sent.keys() & WEIGHTS


def test_a_hub_that_is_down_is_named(hub, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)  # Between the retries.
    hub.shutdown()
    hub.server_close()
    with pytest.raises(UserError, match=r"Cannot reach http://127\.0\.0\.1"):
        Checkpoint.open(MODEL, "4.0bpw")


def test_only_revisions_with_weights_are_suggested(hub):
    hub.branches |= {"measurement": {"measurement.json": b"{}"}, "6_5": hub.branches["4.0bpw"]}
    with pytest.raises(UserError, match=r"--revision: 4\.0bpw, 6_5$"):
        Checkpoint.open(MODEL)
    hub.branches = {"main": {}}
    with pytest.raises(UserError, match="nor has any other"):
        Checkpoint.open(MODEL)


@pytest.mark.parametrize(
    ("is_private", "token", "message"),
    [
        (False, "", "is gated; ask for access"),
        (False, "ordinary", "is gated; ask for access"),
        (True, "", "set HF_TOKEN if the model is private"),
        (True, "ordinary", "set HF_TOKEN if the model is private"),
        (False, "hf_old", "does not accept the token in HF_TOKEN"),
        (True, "hf_old", "does not accept the token in HF_TOKEN"),
        (False, "fine-grained", f"{FINE_GRAINED}.*; give the token in HF_TOKEN permission"),
        (True, "\u201cspecial\u201d", "token in HF_TOKEN has stray characters"),
    ],
)
def test_a_refusal_says_what_is_wrong_with_the_token(hub, monkeypatch, is_private, token, message):
    hub.members, hub.is_private = {"special"}, is_private
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(UserError, match=message) as caught:
        Checkpoint.open(MODEL, "4.0bpw")
    assert not token or token not in str(caught.value).replace(FINE_GRAINED, "")
    monkeypatch.setenv("HF_TOKEN", "special\n")
    assert Checkpoint.open(MODEL, "4.0bpw").has_matrix("lm_head")


def test_a_cached_model_loads_offline(hub, monkeypatch):
    directory = Checkpoint.open(MODEL, "4.0bpw").directory
    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert Checkpoint.open(MODEL, "4.0bpw").directory == directory
    (directory / LAST).unlink()
    with pytest.raises(UserError, match=r"is not complete in .*HF_HUB_OFFLINE"):
        Checkpoint.open(MODEL, "4.0bpw")
    assert hub.requests == []


def test_a_dropped_connection_resumes_where_it_stopped(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 1000)
    hub.drop_after = {LAST: 50_000}
    assert_whole(hub, Checkpoint.open(MODEL, "4.0bpw").directory, tmp_path)
    assert not hub.drop_after
    assert hub.sent[LAST] == len(hub.branches["4.0bpw"][LAST])


@pytest.mark.parametrize("is_intact", [True, False])
def test_what_a_killed_run_left_is_resumed_if_intact(hub, tmp_path, is_intact):
    data = hub.branches["4.0bpw"][LAST]
    blobs = tmp_path / "hub/models--owner--model/blobs"
    blobs.mkdir(parents=True)
    (blobs / f"{sha256(data)}.0a0a0a0a.incomplete").write_bytes(data[:100])
    longest = data[:50_000] if is_intact else bytes(50_000)
    (blobs / f"{sha256(data)}.1b1b1b1b.incomplete").write_bytes(longest)
    assert_whole(hub, Checkpoint.open(MODEL, "4.0bpw").directory, tmp_path)
    assert hub.sent[LAST] == len(data) - 50_000 + (0 if is_intact else len(data))


def test_weights_that_cannot_fit_are_not_begun(hub, monkeypatch):
    with monkeypatch.context() as full:
        full.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=10**9, free=200_000))
        with pytest.raises(UserError, match=r"need \d\.\d MB, but .*hub has 0\.2 MB free"):
            Checkpoint.open(MODEL, "4.0bpw")
    assert not hub.sent.keys() & WEIGHTS


def test_weights_that_another_revision_brought_need_no_room(hub, monkeypatch):
    Checkpoint.open(MODEL, "4.0bpw")
    hub.branches["new-card"] = hub.branches["4.0bpw"]
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=10**9, free=200_000))
    assert Checkpoint.open(MODEL, "new-card").has_matrix("lm_head")


def test_a_disk_that_fills_up_is_named_and_nothing_partial_stays(hub, tmp_path, monkeypatch):
    fetch = file_download.http_get

    def fill_up(url, file, **options):
        if not url.endswith(LAST):
            return fetch(url, file, **options)
        file.write(b"the first bytes")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as full:
        full.setattr(file_download, "http_get", fill_up)
        with pytest.raises(UserError, match=r"No space left on device.*HF_HUB_CACHE"):
            Checkpoint.open(MODEL, "4.0bpw")
    assert_whole(hub, Checkpoint.open(MODEL, "4.0bpw").directory, tmp_path)


def test_an_uploaded_lfs_pointer_is_named(hub):
    hub.branches["4.0bpw"][LAST] = b"version https://git-lfs.github.com/spec/v1\n"
    with pytest.raises(UserError, match=f"{LAST} is a Git LFS pointer"):
        Checkpoint.open(MODEL, "4.0bpw")


def test_older_tokenizer_files_are_downloaded_in_place_of_tokenizer_json(hub, monkeypatch):
    names = {"tokenizer.model", "vocab.json", "merges.txt", "tekken.json"}
    names |= {"added_tokens.json", "special_tokens_map.json"}
    del hub.branches["4.0bpw"]["tokenizer.json"]
    hub.branches["4.0bpw"] |= dict.fromkeys(names, b"{}")
    monkeypatch.setattr(tokenizer, "require_usable", lambda _: None)  # The files are empty.
    directory = Checkpoint.open(MODEL, "4.0bpw").directory
    assert all((directory / name).is_file() for name in names)
    hub.requests.clear()
    Checkpoint.open(MODEL, "4.0bpw")
    assert hub.requests == []


def test_a_model_with_only_tekken_json_is_downloaded(hub):
    files = hub.branches["4.0bpw"]
    del files["tokenizer.json"], files["tokenizer_config.json"]
    files["tekken.json"] = (FIXTURES / "tekken/tekken.json").read_bytes()
    loaded = tokenizer.load(Checkpoint.open(MODEL, "4.0bpw").directory)
    expected = read_json(FIXTURES / "tekken/expected.json")["ids"]
    assert {text: loaded.encode(text).ids for text in expected} == expected


def test_pickles_are_downloaded_where_there_are_no_safetensors(hub):
    files = hub.branches["4.0bpw"]
    del files[min(WEIGHTS)], files[LAST]
    files["pytorch_model.bin"] = pickled(read_tensors(fixture_path("llama-exl2")))
    files["training_args.bin"] = files["optimizer.bin"] = b"unneeded"
    assert Checkpoint.open(MODEL, "4.0bpw").has_matrix("lm_head")
    assert [name for name in hub.sent if name.endswith(".bin")] == ["pytorch_model.bin"]
    hub.requests.clear()
    Checkpoint.open(MODEL, "4.0bpw")
    assert hub.requests == []


@pytest.mark.parametrize("wanted", ["adapter_model.safetensors", "adapter_model.bin"])
def test_an_adapter_is_fetched_as_a_model_is(hub, wanted):
    tensors = {"lora_A.weight": torch.randn(2, 8)}
    files = {"adapter_config.json": b'{"r": 2}', "tokenizer.json": b"unneeded"}
    files["adapter_model.bin"] = pickled(tensors)
    if wanted.endswith(".safetensors"):
        files[wanted] = save(tensors)
    hub.branches["main"] = files
    adapter = AdapterFiles.open(MODEL)
    assert adapter.config.integer("r") == 2
    assert torch.equal(adapter.tensors.load("lora_A.weight"), tensors["lora_A.weight"])
    assert set(hub.sent) == {"adapter_config.json", wanted}
    hub.requests.clear()
    assert AdapterFiles.open(MODEL).directory == adapter.directory
    assert hub.requests == []
    for model_id in (MODEL, str(adapter.directory)):
        with pytest.raises(UserError, match=r"is a PEFT adapter.*--lora-adapters"):
            Checkpoint.open(model_id)
