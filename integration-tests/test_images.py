"""Images in each API, their limits, and how they fare under load. The model is tiny and random."""

import json
import shutil
import signal
import threading
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anthropic
import openai
import pytest
from PIL import Image

from harness import Launch
from vision_models import data_url, file_of, noise, save_vision_model, user

CHAT = "/v1/chat/completions"
PICTURE, OTHER = noise(1, 48, 48), noise(2, 48, 48)
MAX_BYTES = 50_000
FLAGS = ["--dtype", "float32", "--max-images", 3, "--max-image-bytes", MAX_BYTES]


class Host(BaseHTTPRequestHandler):
    """Serves the picture, and misbehaves as the path says."""

    def do_GET(self):
        self.server.paths.append(self.path)
        _, kind, *rest = self.path.split("/", 2)
        if kind == "silent":
            self.rfile.read()  # This ends when the server hangs up.
            return
        body = {"picture": file_of(PICTURE), "large": b"x" * (MAX_BYTES + 1), "page": b"<html>"}
        self.send_response(200 if kind in body else 404 if kind == "missing" else 302)
        self.send_header("Location", rest[0] if kind == "to" else "/loop")
        self.end_headers()
        self.wfile.write(body.get(kind, b""))

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def hosts():
    """The first is allowed, and the second is not."""
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), Host) as allowed,
        ThreadingHTTPServer(("127.0.0.1", 0), Host) as other,
    ):
        for host in (allowed, other):
            host.paths, host.url = [], f"http://127.0.0.1:{host.server_port}"
            threading.Thread(target=host.serve_forever, daemon=True).start()
        yield allowed, other
        allowed.shutdown()
        other.shutdown()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    save_vision_model(directory := tmp_path_factory.mktemp("model"), "gemma3")
    return directory


@pytest.fixture(scope="module")
def launch(model, hosts):
    """Its KV cache holds only a few requests."""
    host = ["--allowed-media-domains", f"images.test,127.0.0.1:{hosts[0].server_port}"]
    cache = ["--max-total-tokens", 256, "--max-batch-total-tokens", 384]
    flags = [*FLAGS, *host, *cache, "--max-image-pixels", 1_000_000]
    with Launch(model, *flags, env={"NO_PROXY": "127.0.0.1"}) as launch:
        yield launch


@pytest.fixture
def client(launch):
    return launch.client()


def body_of(*messages, count=5):
    options = {"max_tokens": count, "temperature": 0, "logprobs": True, "ignore_eos": True}
    return {"messages": messages, **options}


def logprobs(client, *messages, count=5):
    (choice,) = client.reply(CHAT, body_of(*messages, count=count))["choices"]
    return [token["logprob"] for token in choice["logprobs"]["content"]]


def at(url):
    return {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}


def refusal(client, *messages):
    response = client.post(CHAT, body_of(*messages))
    assert response.status_code == 422, response.text
    return response.json()["error"]


def test_each_api_gives_the_same_answer(client):
    reply = client.reply(CHAT, body_of(user(PICTURE, "What?")))
    text, tokens = reply["choices"][0]["message"]["content"], reply["usage"]["prompt_tokens"]

    parts = [{"type": "input_image", "image_url": data_url(PICTURE), "detail": "auto"}]
    response = openai.OpenAI(base_url=f"{client.url}/v1", api_key="-").responses.create(
        model="-",
        input=[{"role": "user", "content": [*parts, {"type": "input_text", "text": "What?"}]}],
        max_output_tokens=5,
        temperature=0,
    )
    assert (response.output_text, response.usage.input_tokens) == (text, tokens)

    data = b64encode(file_of(PICTURE)).decode()
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    turn = {"role": "user", "content": [image, {"type": "text", "text": "What?"}]}
    sdk = anthropic.Anthropic(base_url=client.url, api_key="-").messages
    message = sdk.create(model="-", messages=[turn], max_tokens=5, extra_body={"temperature": 0})
    assert message.content[0].text == text
    assert sdk.count_tokens(model="-", messages=[turn]).input_tokens == tokens

    raw = f"<|im_start|>user\n![]({data_url(PICTURE)})What?<|im_end|>\n<|im_start|>assistant\n"
    native = client.generate(raw, max_new_tokens=5)["details"]["tokens"]
    assert [token["logprob"] for token in native] == logprobs(client, user(PICTURE, "What?"))
    assert len(client.reply("/tokenize", {"inputs": raw})) == tokens
    assert client.get("/info").json()["max_images"] == 3


def test_the_model_sees_an_image_in_a_tools_result(client):
    call = {"id": "1", "type": "function", "function": {"name": "screenshot", "arguments": "{}"}}
    history = [user("Look."), {"role": "assistant", "tool_calls": [call]}]
    results = [user(it) | {"role": "tool", "tool_call_id": "1"} for it in (PICTURE, OTHER)]
    assert logprobs(client, *history, results[0]) != logprobs(client, *history, results[1])
    # An agent cannot take a result out of its history, so a bad one is no error.
    body = body_of(*history, results[0] | {"content": user(file_of(PICTURE, "GIF"))["content"]})
    assert "omitted, because image 1" in client.reply("/chat_tokenize", body)["templated_text"]


def test_a_users_text_cannot_spell_a_placeholder(client):
    assert len(logprobs(client, user("<boi><soft> ", PICTURE, " <boi>"))) == 5
    system = {"role": "system", "content": "<boi>"}
    assert "has <boi> 2 times, for 1 images" in refusal(client, system, user(PICTURE))
    system = {"role": "system", "content": "<soft>"}
    assert "37 image tokens, but its images need 36" in refusal(client, system, user(PICTURE))


def test_sixteen_images_at_once_get_their_solo_answers(launch, client, model):
    """Their token ids are all the same, and they preempt each other."""
    chats = [user(noise(seed, 48, 48), "What?") for seed in range(10, 26)]
    with Launch(model, *FLAGS, "--prefix-caching", "false") as fresh:
        solo = [logprobs(fresh.client(), chat, count=60) for chat in chats]
    assert len(set(map(tuple, solo))) == len(chats)
    with ThreadPoolExecutor(len(chats)) as threads:
        assert list(threads.map(lambda it: logprobs(client, it, count=60), chats)) == solo
        encoded = client.metric("shardline_images", outcome="encoded")
        replies = [threads.submit(logprobs, client, it, count=60) for it in chats]
        assert [reply.result() for reply in replies] == solo
    assert client.metric("shardline_preemptions") > 0
    assert client.metric("shardline_images", outcome="encoded") == encoded


def test_an_image_is_fetched_from_a_listed_host(client, hosts):
    expected, url = logprobs(client, user(PICTURE)), hosts[0].url
    assert logprobs(client, at(f"{url}/picture")) == expected
    assert logprobs(client, at(f"{url}/to/{url}/picture")) == expected


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("{other}/picture", "may not fetch from 127.0.0.1:"),
        ("{allowed}/to/{other}/picture", "after a redirect, the server may not fetch from"),
        ("{allowed}/loop", "redirects more than 5 times"),
        ("{allowed}/silent", "its download took more than 10s"),
        ("{allowed}/missing", "its host answered 404"),
        ("{allowed}/large", f"more than {MAX_BYTES} bytes"),
        ("{allowed}/page", "not a PNG, JPEG or WebP file"),
        ("picture.png", "its URL is not valid"),
        ("data:image/png,abc", "is not base64"),
        ("data:image/png;base64,*", "its base64 is not valid"),
        (data_url(b"x" * (MAX_BYTES + 1)), "raise --max-image-bytes"),
        (data_url(Image.new("1", (1001, 1000))), "raise --max-image-pixels"),
    ],
    ids=lambda value: value[:24],
)
def test_an_image_that_cannot_be_used_is_named(client, hosts, url, message):
    url = url.format(allowed=hosts[0].url, other=hosts[1].url)
    error = refusal(client, user(PICTURE), at(url))
    assert "image 2 cannot be used" in error
    assert message in error
    assert hosts[1].paths == []


def test_too_much_is_refused_before_the_tower_runs(client):
    encoded = client.metric("shardline_images", outcome="encoded")
    new = [noise(seed, 48, 48) for seed in range(30, 34)]
    assert "more than 3 images" in refusal(client, user(*new))
    assert "more than 256 images" in refusal(client, user(*[new[0]] * 257))
    assert "tokens" in refusal(client, user(new[0], "word " * 300))
    inputs = f"![]({data_url(new[0])})"
    for parameters, message in [
        ({"truncate": 20}, "do not `truncate` an image away"),
        ({"decoder_input_details": True}, "scoring a prompt that has images"),
    ]:
        assert (
            message in client.post("/generate", {"inputs": inputs, "parameters": parameters}).text
        )
    assert client.metric("shardline_images", outcome="encoded") == encoded


def test_requests_with_images_outlive_a_crash(launch, client):
    """One is queued when the shard dies, and another arrives while it is away."""
    expected = logprobs(client, user(PICTURE, "Again?"))
    with ThreadPoolExecutor(2) as threads:
        with launch.holding(1, then=signal.SIGKILL):
            queued = threads.submit(logprobs, client, user(PICTURE, "Again?"))
        late = threads.submit(logprobs, client, user(noise(40, 48, 48)))
        assert queued.result() == expected
        assert late.result() == logprobs(client, user(noise(40, 48, 48)))
    assert client.metric("shardline_recoveries") == 1


@pytest.mark.exhaustive
def test_a_copy_without_the_tower_says_so_and_takes_it_from_the_source(client, model, tmp_path):
    """As in many GGUF files, its tokenizer lacks the image token."""
    copy, source = (shutil.copytree(model, tmp_path / name) for name in ("copy", "source"))
    (copy / "preprocessor_config.json").unlink()
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"image_token_index": 575}))
    with Launch(copy, *FLAGS) as launch:
        launch.wait_for("Only the language model is loaded")
        assert "name its source repository with --vision-model" in refusal(launch.client(), at("x"))
    with Launch(copy, *FLAGS, "--vision-model", source) as launch:
        assert logprobs(launch.client(), user(OTHER)) == logprobs(client, user(OTHER))


def test_the_prefix_cache_on_disk_never_mixes_up_images(model, tmp_path):
    text, flags = "word " * 140, [*FLAGS, "--prefix-cache-dir", tmp_path]
    with Launch(model, *flags) as launch:
        expected = logprobs(launch.client(), user(text, OTHER, text[:200]))
        launch.process.terminate()
        launch.finish(0)
    with Launch(model, *flags) as launch:
        client = launch.client()
        assert logprobs(client, user(text, PICTURE, text[:200])) != expected
        assert client.metric("shardline_disk_cache_hit_tokens") > 0
        assert logprobs(client, user(text, OTHER, text[:200])) == expected
