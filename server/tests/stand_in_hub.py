"""A stand-in for the Hub on the loopback interface, with one repository."""

import hashlib
import json
import re
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from huggingface_hub import constants

MODEL = "owner/model"
FINE_GRAINED = (
    "Please enable access to public gated repositories in your fine-grained token settings "
    "to view this repository."
)
ROUTE = re.compile(rf"(?:/api/models)?/{MODEL}(?:/(revision|tree|resolve|refs)/?([^/]*)/?(.*))?")


def commit_of(branch):
    return hashlib.sha1(branch.encode()).hexdigest()


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def files_of(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def needed_files_of(directory):
    """Without the indexes that converters leave, so that a download has all of them."""
    return {name: data for name, data in files_of(directory).items() if ".index." not in name}


class StandInHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.branches = {}
        """The bytes of each file on each branch."""
        self.members = None
        """The tokens with access, if the model is gated or private. "ordinary" is valid too."""
        self.is_private = False
        self.serves_ranges = True
        self.forbidden = set()
        self.faults = {}
        """For patterns of "METHOD path", the status and headers of the next answers. A status of
        None closes the connection instead."""
        self.drop_after = {}
        """For some files, the bytes after which the next connection breaks."""
        self.requests = []
        self.sent = Counter()
        """The bytes sent of each file."""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append(self.path)
        for pattern, faults in hub.faults.items():
            if faults and re.search(pattern, f"{self.command} {self.path}"):
                status, headers = faults.pop(0)
                return status and self.reply(status, headers=headers)
        route = ROUTE.fullmatch(urlsplit(self.path).path)
        if route is None:
            return self.reply(404, headers={"X-Error-Code": "RepoNotFound"})
        kind, revision, name = route.groups()
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        is_outsider = hub.members is not None and token not in hub.members
        if is_outsider and (hub.is_private or kind == "resolve"):  # Gated files are still listed.
            return self.refuse(token)
        if kind == "refs":
            branches = [{"name": each, "ref": "", "targetCommit": ""} for each in hub.branches]
            return self.reply(200, {"branches": branches, "converts": [], "tags": []})
        for branch, files in hub.branches.items():
            if (revision or "main") in (branch, commit_of(branch)):
                answer = self.send_file if kind == "resolve" else self.send_listing
                return answer(commit_of(branch), files, name)
        return self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})

    def do_HEAD(self):
        self.do_GET()

    def refuse(self, token):
        if token == "fine-grained":
            return self.reply(403, headers={"X-Error-Message": FINE_GRAINED})
        if token not in ("", "ordinary"):
            message = "Invalid credentials in Authorization header"
            return self.reply(401, headers={"X-Error-Message": message})
        status, code = (404, "RepoNotFound") if self.server.is_private else (403, "GatedRepo")
        return self.reply(status if token else 401, headers={"X-Error-Code": code})

    def send_listing(self, sha, files, folder):
        listing = [entry_of(name, data) for name, data in files.items()]
        if "/tree/" not in self.path:
            return self.reply(200, {"id": MODEL, "sha": sha, "siblings": listing})
        if parse_qs(urlsplit(self.path).query)["recursive"][0].lower() != "true":
            folders = {name.rpartition("/")[0] for name in files} - {""}
            listing += [{"type": "directory", "path": path, "oid": sha} for path in folders]
            listing = [entry for entry in listing if entry["path"].rpartition("/")[0] == folder]
        return self.reply(200, listing)

    def send_file(self, sha, files, name):
        hub, data = self.server, files[name]
        if name in hub.forbidden:
            return self.reply(403)
        status, headers = 200, {"X-Repo-Commit": sha, "ETag": sha256(data)}
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if wanted and hub.serves_ranges:
            first, last = int(wanted[1]), int(wanted[2] or len(data) - 1)
            headers["Content-Range"] = f"bytes {first}-{last}/{len(data)}"
            status, data = 206, data[first : last + 1]
        headers["Content-Length"] = len(data)
        if self.command == "GET":
            data = data[: hub.drop_after.pop(name, None)]
            hub.sent[name] += len(data)
        return self.reply(status, data, headers)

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


def entry_of(name, data):
    digest, size = sha256(data), len(data)
    entry = {"type": "file", "path": name, "rfilename": name, "size": size, "oid": digest}
    if name.endswith((".safetensors", ".bin")):
        entry["lfs"] = {"oid": digest, "sha256": digest, "size": size, "pointerSize": 130}
    return entry


@contextmanager
def serving_hub(home, monkeypatch):
    """Points this process at a new stand-in, with an empty cache under `home`."""
    with StandInHub() as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": template,
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_TOKEN_PATH": str(home / "token"),
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        for name in ("HF_API_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("HF_TOKEN", "ordinary")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()
