"""The server does what its OpenAPI document says, whatever it is sent."""

import subprocess
import sys

import pytest

from harness import FIXTURES, Launch

API_KEY = "correct-horse-battery"
CHECKS = [
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_schema_conformance",
]


@pytest.fixture(scope="module", params=["tgi", "openai"])
def client(request):
    """A tiny model with a chat template, and a context that soon ends an open-ended answer."""
    flags = ["--max-total-tokens", 320, "--api-key", API_KEY, "--api-dialect", request.param]
    with Launch(FIXTURES / "exl2" / "llama-exl2", *flags) as launch:
        yield launch.client(API_KEY)


def test_the_document_has_every_route(client):
    paths = client.get("/api-doc/openapi.json").json()["paths"]

    def routes(method):
        return {path for path, operations in paths.items() if method in operations}

    assert routes("get") == {
        *("/", "/health", "/ping", "/info", "/metrics"),
        *("/v1/models", "/v1/models/{id}"),
    }
    assert routes("post") == {
        *("/", "/generate", "/generate_stream", "/tokenize", "/invocations", "/vertex"),
        *("/v1/chat/completions", "/v1/completions", "/chat_tokenize"),
        *("/v1/responses", "/v1/messages", "/v1/messages/count_tokens"),
        *("/v1/embeddings", "/v1/rerank", "/v2/rerank"),
    }
    assert "swagger-ui" in client.get("/docs").text
    assert "/api-doc/openapi.json" in client.get("/docs/swagger-initializer.js").text


def test_generated_requests_get_only_documented_replies(client, tmp_path):
    command = [sys.executable, "-m", "schemathesis.cli", "run"]
    command += [
        f"{client.url}/api-doc/openapi.json",
        "--header",
        f"Authorization: Bearer {API_KEY}",
    ]
    command += ["--checks", ",".join(CHECKS), "--phases", "examples,fuzzing"]
    command += ["--seed", "0", "--max-examples", "20", "--suppress-health-check", "all"]

    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)

    assert run.returncode == 0, run.stdout + run.stderr
    assert "22 selected / 22 total" in run.stdout
    assert client.get("/health").status_code == 200
