"""Transient failures of the Hub, on each kind of request."""

import time
from email.utils import formatdate

import pytest
import torch
from huggingface_hub import constants

from checkpoint_files import fixture_path, read_tensors
from stand_in_hub import MODEL, files_of, needed_files_of, serving_hub, sha256
from text_generation_server.checkpoint.repository import Repository
from text_generation_server.utils.errors import UserError

SOURCE = fixture_path("llama-exl2")
LAST = "output-00002-of-00002.safetensors"
FAULTS = [(429, {}), (503, {}), (None, {}), (520, {})]
LISTING = "GET .*/tree/main"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving_hub(tmp_path, monkeypatch) as hub:
        hub.branches["main"] = needed_files_of(SOURCE)
        yield hub


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    waits = []
    monkeypatch.setattr(time, "sleep", waits.append)
    return waits


@pytest.mark.parametrize(
    "request_kind",
    [
        LISTING,
        "GET .*/revision/main",
        "GET .*/tree/[0-9a-f]{40}",
        "HEAD .*/tokenizer_config.json",
        "GET .*/tokenizer_config.json",
        f"HEAD .*/{LAST}",
        f"GET .*/{LAST}",
    ],
)
def test_each_request_of_a_download_is_retried(hub, waits, request_kind):
    hub.faults[request_kind] = list(FAULTS)
    directory = Repository.open(MODEL).directory
    assert files_of(directory) == needed_files_of(SOURCE)
    assert waits == [1, 2, 4, 8]


def test_resuming_is_retried(hub, waits, tmp_path):
    data = hub.branches["main"][LAST]
    blobs = tmp_path / "hub/models--owner--model/blobs"
    blobs.mkdir(parents=True)
    (blobs / f"{sha256(data)}.0a0a0a0a.incomplete").write_bytes(data[:50_000])
    hub.faults[f"GET .*/{LAST}"] = list(FAULTS)
    assert (Repository.open(MODEL).directory / LAST).read_bytes() == data
    assert (waits, hub.sent[LAST]) == ([1, 2, 4, 8], len(data) - 50_000)


def test_reading_parts_of_files_is_retried(hub, waits):
    hub.faults[f"GET .*/{LAST}"], hub.drop_after[LAST] = list(FAULTS), 3
    norm = Repository.open(MODEL, download=False).tensors.load("model.norm.weight")
    assert torch.equal(norm, read_tensors(SOURCE)["model.norm.weight"])
    assert waits == [1, 2, 4, 8, 1]


def test_listing_the_branches_is_retried(hub):
    hub.branches = {"main": {}, "4bpw": needed_files_of(SOURCE)}
    hub.faults["/refs"] = list(FAULTS)
    with pytest.raises(UserError, match=r"--revision: 4bpw$"):
        Repository.open(MODEL)


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ({"Retry-After": "40"}, 40),
        ({"Retry-After": formatdate(2e9 + 40, usegmt=True)}, 40),
        ({"RateLimit": '"api";r=0;t=300'}, 300),
        ({"Retry-After": formatdate(1e9, usegmt=True)}, 1),
        ({"Retry-After": "soon"}, 1),
    ],
)
def test_the_wait_is_what_the_hub_asks_for(hub, waits, monkeypatch, headers, expected):
    monkeypatch.setattr(time, "time", lambda: 2e9)
    hub.faults[LISTING] = [(429, headers)]
    Repository.open(MODEL, download=False)
    assert waits == [expected]


@pytest.mark.parametrize("request_kind", [LISTING, "HEAD .*/config.json", f"GET .*/{LAST}"])
def test_a_lasting_failure_ends_with_the_hubs_message(hub, waits, request_kind):
    hub.faults[request_kind] = [(503, {"X-Error-Message": "Down for repairs"})] * 100
    with pytest.raises(UserError, match=r"503 .*Down for repairs.* 6 attempts .*try again later"):
        Repository.open(MODEL)
    assert waits == [1, 2, 4, 8, 16]


def test_too_long_a_wait_is_not_begun(hub, waits, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "")
    hub.faults[LISTING] = [(429, {"Retry-After": "200"})] * 2
    with pytest.raises(UserError, match=r"429 .* must wait 200 s; .*set HF_TOKEN"):
        Repository.open(MODEL)
    assert waits == [200]


def test_a_refusal_is_not_retried(hub, waits):
    hub.faults[LISTING] = [(400, {"X-Error-Message": "No such thing"})]
    with pytest.raises(UserError, match=r"400 .*No such thing"):
        Repository.open(MODEL)
    assert waits == []


def test_a_hub_that_never_answers_times_out(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.01)
    hub.shutdown()  # Its socket still listens.
    with pytest.raises(UserError, match=r"Cannot reach .*timed out"):
        Repository.open(MODEL)
