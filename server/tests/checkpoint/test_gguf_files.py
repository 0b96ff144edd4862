"""Finding a GGUF model in a folder or on the Hub, and downloading only that one."""

import shutil

import pytest
from huggingface_hub import constants, hf_hub_download

from checkpoint_files import fixture_path
from gguf_files import SPLIT, changed_copy, gguf_path, gguf_paths
from stand_in_hub import MODEL, commit_of, files_of, serving_hub
from text_generation_server.checkpoint.gguf import header, selection
from text_generation_server.checkpoint.repository import Repository
from text_generation_server.inspection.inspect import inspect_checkpoint
from text_generation_server.utils.errors import UserError

PARTS = {f"Q4_K_M/tiny-Q4_K_M{path.name[len(SPLIT) :]}": path for path in gguf_paths(SPLIT)}
MIXES = {
    "mmproj-Q8_0.gguf": gguf_path("gpt2"),
    "tiny-BF16.gguf": gguf_path("mistral"),
    "tiny-F16.gguf": gguf_path("qwen2"),
    "tiny-Q8_0.gguf": gguf_path("mixtral"),
    **PARTS,
}


def read_paths(model_id, **options):
    return [file.path for file in Repository.open(str(model_id), **options).tensors.recorded_files]


def downloaded(home):
    paths = home.glob("hub/*/snapshots/*/**/*.*")
    return {"/".join(path.relative_to(home).parts[4:]) for path in paths}


@pytest.fixture
def folder(tmp_path):
    for name, source in MIXES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(source, tmp_path / name)
    return tmp_path


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(header, "_FIRST_CHUNK_BYTES", 1024)  # Or one read would take a whole file.
    with serving_hub(tmp_path, monkeypatch) as hub:
        hub.branches["main"] = {name: path.read_bytes() for name, path in MIXES.items()}
        hub.branches["main"][".gitattributes"] = b""
        yield hub


@pytest.mark.parametrize(
    ("names", "tag", "chosen"),
    [
        (["m-BF16.gguf", "m-F16.gguf"], "f16", "m-F16.gguf"),
        (["m-Q2_K_L.gguf", "m.Q2_K.gguf"], "Q2_K", "m.Q2_K.gguf"),
        (["m-IQ4_XS.gguf", "m-UD-Q4_K_XL.gguf"], "Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        (["a-Q8_0.gguf", "b-Q8_0.gguf"], "b-Q8_0.gguf", "b-Q8_0.gguf"),
        (["m-F16.gguf", "m-Q8_0.gguf", "z-q4_k_m.gguf"], None, "z-q4_k_m.gguf"),
        (["m-Q8_0.gguf", "m-imatrix-Q8_0.gguf"], "m-imatrix-Q8_0.gguf", "m-imatrix-Q8_0.gguf"),
        (["m-MTP-Q8_0.gguf", "z-Q8_0.gguf"], "Q8_0", "m-MTP-Q8_0.gguf"),
        (["m-F16.gguf", "m-Q8_0.gguf"], None, "m-Q8_0.gguf"),
        (["imatrix.gguf", "mtp-m-Q8_0.gguf", "z-Q5_0.gguf", "z-Q6_K.gguf"], None, "z-Q5_0.gguf"),
        (
            ["._m-F16.gguf", "dflash-m-F16.gguf", "mmproj-F16.gguf", "z-F16.gguf"],
            "F16",
            "z-F16.gguf",
        ),
    ],
)
def test_a_tag_chooses_as_in_llama_cpp(names, tag, chosen):
    assert selection.choose(names, tag, "here") == [chosen]


@pytest.mark.parametrize(
    ("names", "tag", "problem"),
    [
        (["m-BF16.gguf", "mmproj-F16.gguf"], "F16", "tagged F16; name .* among m-BF16.gguf$"),
        (["model.safetensors"], "Q8_0", "drop the tag"),
        (["m-00002-of-00002.gguf"], None, "lacks m-00001-of-00002.gguf"),
        (["m-Q4_0.gguf", "m-Q8_0.gguf-split-a"], "Q8_0", "join the pieces"),
        (["m.gguf.part1of2"], None, "join the pieces"),
    ],
)
def test_a_choice_that_fails_says_what_there_is(names, tag, problem):
    with pytest.raises(UserError, match=problem):
        selection.choose(names, tag, "here")


def test_a_file_a_folder_or_a_folder_with_a_tag(folder):
    parts = [folder / name for name in PARTS]
    assert len(parts) > 2
    assert read_paths(folder) == read_paths(parts[0]) == read_paths(parts[-1]) == parts
    assert read_paths(f"{folder}:F16") == [folder / "tiny-F16.gguf"]
    blob = (folder / "tiny-F16.gguf").rename(folder / "sha256:0123")
    assert read_paths(blob) == [blob]


def test_local_mistakes_are_named(folder, monkeypatch):
    monkeypatch.chdir(folder)
    (folder / "link.gguf").symlink_to("gone")
    (folder / "lfs.gguf").write_text("version https://git-lfs.github.com/spec/v1\n")
    (folder / "cut.gguf").write_bytes(gguf_path("llama").read_bytes()[:-100])
    for model_id, problem in {
        "absent.gguf": "is not a directory or a GGUF file",
        "link.gguf": "Cannot read .*link.gguf",
        "lfs.gguf": "git lfs pull",
        "cut.gguf": "truncated or damaged",
        "tiny-F16.gguf:F16": "drop the tag",
    }.items():
        with pytest.raises(UserError, match=problem):
            Repository.open(model_id)


def test_the_parts_of_a_split_model_must_belong_together(folder):
    first, second, *_, last = (folder / name for name in PARTS)
    shutil.copyfile(last, second)
    with pytest.raises(UserError, match=r"split\.tensors\.count"):
        Repository.open(str(first))
    second.unlink()
    with pytest.raises(UserError, match=f"lacks {second.name}"):
        Repository.open(str(first))


def test_safetensors_are_preferred_unless_there_is_a_tag(folder):
    shutil.copytree(fixture_path("llama-awq"), folder, dirs_exist_ok=True)
    assert Repository.open(str(folder)).quantization.format.name == "awq"
    assert read_paths(f"{folder}:Q8_0") == [folder / "tiny-Q8_0.gguf"]


@pytest.mark.parametrize(("tag", "names"), [("", set(PARTS)), (":q8_0", {"tiny-Q8_0.gguf"})])
def test_only_the_mix_is_downloaded_and_then_needs_no_request(hub, tmp_path, tag, names):
    assert Repository.open(MODEL + tag).sha == commit_of("main")
    assert downloaded(tmp_path) == {*names, ".gitattributes"}
    assert set(hub.sent) <= {*names, ".gitattributes"}
    hub.requests.clear()
    assert read_paths(MODEL + tag) == read_paths(MODEL + tag, revision=commit_of("main"))
    assert not hub.requests


def test_offline_only_what_is_cached_can_be_served(hub, monkeypatch):
    paths = read_paths(f"{MODEL}:F16")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert read_paths(f"{MODEL}:F16") == paths
    with pytest.raises(UserError, match="HF_HUB_OFFLINE"):
        Repository.open(f"{MODEL}:BF16")


def test_a_cache_that_another_tool_filled_is_used(hub, monkeypatch):
    path = hf_hub_download(MODEL, "tiny-F16.gguf")
    hub.requests.clear()
    assert list(map(str, read_paths(f"{MODEL}:F16"))) == [path]
    assert not hub.requests
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert list(map(str, read_paths(MODEL))) == [path]


def test_a_repository_with_safetensors_too_needs_a_tag_for_gguf(hub, tmp_path):
    hub.branches["main"] |= files_of(fixture_path("llama-awq"))
    assert Repository.open(f"{MODEL}:Q8_0").quantization.format.name == "gguf"
    assert "model.safetensors" not in downloaded(tmp_path)
    assert Repository.open(MODEL).quantization.format.name == "awq"


def test_a_config_without_weights_does_not_hide_the_gguf_files(hub):
    hub.branches["main"]["config.json"] = b'{"model_type": "gpt2"}'
    assert Repository.open(MODEL).config.model_type == "llama"


def test_inspect_reads_only_headers_and_norms(hub, tmp_path):
    report = inspect_checkpoint(f"{MODEL}:Q4_K_M")
    assert (report.problems, report.format, report.commit) == ([], "gguf", commit_of("main"))
    assert downloaded(tmp_path) == {".gitattributes"}
    assert hub.sent.total() < report.weight_bytes / 10


@pytest.mark.parametrize(
    ("metadata", "problem"),
    [
        ({"general.architecture": "mamba"}, "'mamba'"),
        ({"tokenizer.ggml.pre": "novel"}, "novel"),
        ({}, "the type Q2_0"),
    ],
)
def test_what_is_not_supported_is_refused_before_the_download(hub, tmp_path, metadata, problem):
    data = bytearray(changed_copy("gpt2", tmp_path / "changed", metadata).read_bytes())
    if not metadata:  # A matrix's type follows its name, its rank and two lengths.
        data[data.index(b"token_embd.weight") + len("token_embd.weight") + 20] = 42
    hub.branches["main"]["tiny-F16.gguf"] = bytes(data)
    with pytest.raises(UserError, match=problem):
        Repository.open(f"{MODEL}:F16")
    assert hub.sent["tiny-F16.gguf"] < len(data) / 3


def test_a_mirror_without_ranges_still_serves_whole_files(hub):
    hub.serves_ranges = False
    with pytest.raises(UserError, match="does not serve parts"):
        Repository.open(f"{MODEL}:F16", download=False)
    assert Repository.open(f"{MODEL}:F16").config.model_type == "qwen2"


def test_the_weights_may_come_from_another_directory(hub, tmp_path, monkeypatch):
    shutil.copyfile(MIXES["tiny-F16.gguf"], path := tmp_path / "tiny-F16.gguf")
    monkeypatch.setenv("WEIGHTS_CACHE_OVERRIDE", str(tmp_path))
    assert read_paths(f"{MODEL}:F16") == [path]
    assert not hub.sent["tiny-F16.gguf"]
