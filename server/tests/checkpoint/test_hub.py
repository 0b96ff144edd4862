"""Downloads, against a stand-in for the Hub on the loopback interface."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest
from huggingface_hub import constants

from checkpoint_files import fixture_path
from text_generation_server.checkpoint import Checkpoint
from text_generation_server.errors import UserError

MODEL = "owner/model"
WEIGHTS = {f"output-0000{index}-of-00002.safetensors" for index in (1, 2)}
ROUTE = re.compile(rf"(?:/api/models)?/{MODEL}(?:/(revision|tree|resolve|refs)/?([^/]*)/?(.*))?")


def digest(data):
    return hashlib.sha1(data).hexdigest()


class StandInHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        model = {path.name: path.read_bytes() for path in fixture_path("llama-exl2").iterdir()}
        card = {"README.md": b"---\npipeline_tag: text-generation\n---\n"}
        clutter = ["cal_data.safetensors", "out_tensor/a.safetensors", "model.bin", "vocab.json"]
        self.branches = {"main": card, "4.0bpw": model | card | dict.fromkeys(clutter, b"unneeded")}
        self.token = None
        self.forbidden = set()
        self.requests = []
        self.downloads = set()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append(self.path)
        route = ROUTE.fullmatch(urlsplit(self.path).path)
        if route is None:
            return self.reply(404, headers={"X-Error-Code": "RepoNotFound"})
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.reply(403, headers={"X-Error-Code": "GatedRepo"})
        kind, revision, name = route.groups()
        if kind == "refs":
            branches = [{"name": each, "ref": "", "targetCommit": ""} for each in hub.branches]
            return self.reply(200, {"branches": branches, "converts": [], "tags": []})
        for branch, files in hub.branches.items():
            if (revision or "main") in (branch, digest(branch.encode())):
                return self.answer(kind, digest(branch.encode()), files, name)
        return self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})

    def do_HEAD(self):
        self.do_GET()

    def answer(self, kind, sha, files, name):
        listing = [
            {"type": "file", "path": key, "rfilename": key, "size": len(data), "oid": digest(data)}
            for key, data in files.items()
        ]
        if kind == "tree" and parse_qs(urlsplit(self.path).query)["recursive"][0].lower() != "true":
            folders = {key.rpartition("/")[0] for key in files} - {""}
            listing += [{"type": "directory", "path": path, "oid": sha} for path in folders]
            listing = [entry for entry in listing if entry["path"].rpartition("/")[0] == name]
        if kind == "tree":
            return self.reply(200, listing)
        if kind != "resolve":
            return self.reply(200, {"id": MODEL, "sha": sha, "siblings": listing})
        if name in self.server.forbidden:
            return self.reply(403)
        self.server.downloads.add(name)
        etag = digest(name.encode() + files[name])
        return self.reply(200, files[name], {"X-Repo-Commit": sha, "ETag": etag})

    def reply(self, status, body=b"", headers=None):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for key, value in {"Content-Length": len(data), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with StandInHub() as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": template,
            "HF_HOME": str(tmp_path),
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_TOKEN_PATH": str(tmp_path / "token"),
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.delenv("HF_API_TOKEN", raising=False)
        monkeypatch.setenv("HF_TOKEN", "ordinary")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_only_the_needed_files_are_downloaded_and_only_once(hub):
    checkpoint = Checkpoint.open(MODEL, "4.0bpw")
    assert checkpoint.format_name == "exl2"
    assert (checkpoint.sha, checkpoint.pipeline_tag) == (digest(b"4.0bpw"), "text-generation")
    small = {"config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"}
    assert hub.downloads == WEIGHTS | small | {"README.md"}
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
    hub.forbidden = {max(WEIGHTS)}
    with pytest.raises(UserError, match="answered 403"):
        Checkpoint.open(MODEL, "4.0bpw")
    hub.forbidden, hub.downloads = set(), set()
    assert Checkpoint.open(MODEL, "4.0bpw").has_matrix("lm_head")
    assert hub.downloads == {max(WEIGHTS)}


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
        (MODEL, None, r"Revision main .* has no weights .* --revision .*4\.0bpw"),
    ],
)
def test_wrong_names_are_explained(hub, model_id, revision, message):
    with pytest.raises(UserError, match=message):
        Checkpoint.open(model_id, revision)


def test_unusable_settings_are_refused_before_the_weights_are_fetched(hub):
    config = {"model_type": "llama", "quantization_config": {"quant_method": "fp8"}}
    hub.branches["4.0bpw"]["config.json"] = json.dumps(config).encode()
    with pytest.raises(UserError, match="quantized with fp8"):
        Checkpoint.open(MODEL, "4.0bpw")
    assert not hub.downloads & WEIGHTS


def test_hf_api_token_overrides_hf_token(hub, monkeypatch):
    hub.token = "special"
    with pytest.raises(UserError, match=r"is gated; .* HF_TOKEN"):
        Checkpoint.open(MODEL, "4.0bpw")
    monkeypatch.setenv("HF_API_TOKEN", "special")
    assert Checkpoint.open(MODEL, "4.0bpw").has_matrix("lm_head")


def test_overridden_weights_are_not_downloaded(hub, monkeypatch):
    monkeypatch.setenv("WEIGHTS_CACHE_OVERRIDE", str(fixture_path("llama-exl2")))
    assert Checkpoint.open(MODEL, "4.0bpw").has_matrix("lm_head")
    assert not hub.downloads & WEIGHTS


def test_a_hub_that_is_down_is_named(hub):
    hub.shutdown()
    hub.server_close()
    with pytest.raises(UserError, match=r"Cannot reach http://127\.0\.0\.1"):
        Checkpoint.open(MODEL, "4.0bpw")
