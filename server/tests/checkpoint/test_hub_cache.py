"""Caches that other tools filled one file at a time, which do not say what they lack."""

import time

import pytest
from huggingface_hub import constants, hf_hub_download
from loguru import logger

from checkpoint_files import fixture_path
from stand_in_hub import MODEL, commit_of, files_of, needed_files_of, serving_hub
from text_generation_server.checkpoint.repository import Repository

FILES = needed_files_of(fixture_path("llama-exl2")) | {"chat_template.jinja": b"{{ messages }}"}
BARE = {"config.json", "tokenizer.json", *(name for name in FILES if name.startswith("output"))}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving_hub(tmp_path, monkeypatch) as hub:
        hub.branches["main"] = FILES
        yield hub


@pytest.fixture
def warnings():
    messages = []
    sink = logger.add(messages.append, level="WARNING")
    yield messages
    logger.remove(sink)


def fill(hub, names, cache=None):
    for name in names:
        hf_hub_download(MODEL, name, cache_dir=cache)
    hub.requests.clear()
    hub.sent.clear()


@pytest.mark.parametrize("folder", ["hub", "."])
@pytest.mark.parametrize("revision", [None, commit_of("main")])
def test_what_is_missing_is_fetched_once(hub, tmp_path, folder, revision):
    fill(hub, BARE, tmp_path / folder)
    directory = Repository.open(MODEL, revision).directory
    assert files_of(directory) == FILES
    assert hub.sent.keys() == FILES.keys() - BARE
    hub.requests.clear()
    for each in (None, commit_of("main")):
        assert Repository.open(MODEL, each).directory == directory
    assert hub.requests == []


def test_the_cached_commit_is_completed_though_its_branch_has_moved(hub):
    fill(hub, BARE)
    hub.faults["/main"] = [(404, {"X-Error-Code": "RevisionNotFound"})]
    repository = Repository.open(MODEL)
    assert (repository.sha, files_of(repository.directory)) == (commit_of("main"), FILES)
    assert all("/main" not in path for path in hub.requests)


@pytest.mark.parametrize("obstacle", ["offline mode", "no network", "no access"])
def test_without_the_hub_it_starts_at_once_and_warns(hub, monkeypatch, warnings, obstacle):
    fill(hub, FILES)
    monkeypatch.setattr(time, "sleep", lambda _: pytest.fail("It waited for the Hub"))
    if obstacle == "offline mode":
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    elif obstacle == "no network":
        hub.shutdown()
        hub.server_close()
    else:
        hub.members, hub.is_private = {"special"}, True
    assert files_of(Repository.open(MODEL).directory) == FILES
    [warning] = warnings
    assert "may lack files such as a chat template" in warning
    assert bool(hub.requests) == (obstacle == "no access")


def test_a_start_at_the_commit_just_downloaded_needs_no_hub(hub, warnings):
    sha = Repository.open(MODEL).sha
    hub.requests.clear()
    assert files_of(Repository.open(MODEL, sha).directory) == FILES
    assert (hub.requests, warnings) == ([], [])
