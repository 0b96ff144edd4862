"""The playground, driven in headless Chromium against the real server."""

import base64
import io
import json
import math
import os
import random
import re
import shutil
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from PIL import Image, ImageDraw
from playwright.sync_api import expect, sync_playwright

from harness import COUNTING, FIXTURES, Launch, wait_until
from scripted import ScriptedModel

API_KEY = "corréct-horse"
# Unlike localhost, browsers do not trust this over plain HTTP, and give it no clipboard API.
UNTRUSTED_HOST = "playground.test"
GREEDY = {"temperature": 0, "max_tokens": 12}
QUESTION = "What is the capital of France?"
CHAT = "/v1/chat/completions"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.fixture(scope="module")
def browser():
    found = filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"]))
    if not (path := next(found, None)):
        pytest.skip("needs Chromium on PATH; on Debian, `apt-get install chromium`")
    expect.set_options(timeout=30_000)
    flags = [f"--host-resolver-rules=MAP {UNTRUSTED_HOST} 127.0.0.1"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=flags)


@pytest.fixture(scope="module")
def locked(browser):
    with Launch(FIXTURES / "exl2" / "llama-exl2", env={"API_KEY": API_KEY}) as launch:
        yield launch.client()


@pytest.fixture
def page(browser):
    """Fails a test in which a script throws, or breaks the Content-Security-Policy."""
    page, faults = browser.new_page(), []
    page.on("pageerror", faults.append)
    page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
    yield page
    page.close()
    assert faults == []


def visit(page, url, mode="Chat"):
    page.goto(f"{url}/ui")
    expect(page.locator("#served")).not_to_be_empty()
    page.get_by_role("radio", name=mode).check()
    for name, value in GREEDY.items():
        page.locator(f"[name={name}]").evaluate("(field, value) => field.value = value", value)


def send(page, prompt):
    draft = page.get_by_label("Prompt", exact=True)
    draft.fill(prompt)
    draft.press("Enter")


def ask(page, prompt):
    """Returns the answer's text, once it has ended."""
    send(page, prompt)
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    expect(page.get_by_role("alert")).to_be_empty()
    return page.locator(".text").last.text_content()


def force_answer(page, text):
    """Has the real model write `text`, by adding a grammar to the page's requests."""
    pattern = "".join(f"\\x{{{ord(character):x}}}" for character in text)
    extra = {"response_format": {"type": "regex", "value": pattern}, "max_tokens": 200}
    page.route(
        f"**{CHAT}", lambda route: route.continue_(post_data=route.request.post_data_json | extra)
    )


def stream_by_hand(page):
    """Returns a function that streams deltas to the page, so that a test can look between them.

    A string is content, and one token. `None` ends the answer.
    """
    page.evaluate("""() => {
        window.fetch = async (url, { body }) => {
            window.sent = JSON.parse(body);
            const events = new ReadableStream({ start: (stream) => (window.stream = stream) });
            return new Response(events.pipeThrough(new TextEncoderStream()));
        };
    }""")

    def event(delta):
        if delta is None:
            return "[DONE]"
        choice = {"delta": delta}
        if isinstance(delta, str):
            token = {"token": delta, "logprob": 0, "top_logprobs": []}
            choice = {"delta": {"content": delta}, "logprobs": {"content": [token]}}
        return json.dumps({"choices": [choice]})

    def say(*deltas):
        events = "".join(f"data: {event(delta)}\n\n" for delta in deltas)
        page.evaluate("events => stream.enqueue(events)", events)
        if None in deltas:
            expect(page.get_by_role("button", name="Send")).to_be_visible()

    return say


def claim_images(page, **limits):
    """Has a text model's server report limits for images, for tests of the page alone."""
    limits.setdefault("max_image_bytes", 10**7)
    page.route("**/info", lambda route: route.fulfill(json=route.fetch().json() | limits))


def image_file(name, kind="PNG", picture=None):
    """Returns a file as Playwright takes it, by default of a red circle on white."""
    if picture is None:
        picture = Image.new("RGB", (400, 300), "white")
        ImageDraw.Draw(picture).ellipse((90, 40, 310, 260), fill="red")
    picture.save(buffer := io.BytesIO(), kind)
    return {"name": name, "mimeType": f"image/{kind.lower()}", "buffer": buffer.getvalue()}


def image_part(file):
    url = f"data:{file['mimeType']};base64,{base64.b64encode(file['buffer']).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def pick(page, *files):
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Add image").press("Enter")
    chooser.value.set_files(files)


def drop(page, file):
    transfer = page.evaluate_handle(
        """([name, bytes]) => {
            const transfer = new DataTransfer();
            transfer.items.add(new File([new Uint8Array(bytes)], name));
            return transfer;
        }""",
        [file["name"], list(file["buffer"])],
    )
    page.locator("#scroller").dispatch_event("drop", {"dataTransfer": transfer})


def paste(page, png):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.evaluate(
        """bytes => {
            const blob = new Blob([new Uint8Array(bytes)], { type: "image/png" });
            return navigator.clipboard.write([new ClipboardItem({ [blob.type]: blob })]);
        }""",
        list(png["buffer"]),
    )
    page.get_by_label("Prompt", exact=True).press("ControlOrMeta+V")


@contextmanager
def echo_server():
    """Yields the URL of a server that answers one POST with its body."""

    class Echo(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(body)

    with HTTPServer(("127.0.0.1", 0), Echo) as echo:
        threading.Thread(target=echo.handle_request, daemon=True).start()
        yield f"http://127.0.0.1:{echo.server_port}"


def test_a_chat_keeps_its_history_and_reports_its_speed(page, server):
    visit(page, server.url)
    page.get_by_label("System prompt").fill("Be brief.")
    first = ask(page, QUESTION)
    second = ask(page, "And of Italy?")

    turns = [("system", "Be brief."), ("user", QUESTION), ("assistant", first)]
    messages = [
        {"role": role, "content": text} for role, text in [*turns, ("user", "And of Italy?")]
    ]
    reply = server.reply(CHAT, {"messages": messages, **GREEDY})
    assert "Paris" in first
    assert second == reply["choices"][0]["message"]["content"]
    tokens = reply["usage"]["completion_tokens"]
    figures = rf"^\d+ ms to first token · [\d.]+ tokens/s · {tokens} tokens · \w"
    expect(page.locator(".figures").last).to_have_text(re.compile(figures))

    page.get_by_role("button", name="Clear").click()
    assert ask(page, QUESTION) == first
    expect(page.get_by_role("article")).to_have_count(2)


def test_a_completion_shows_each_tokens_alternatives(page, server):
    prompt = "The capital of France is"
    details = server.generate(prompt, max_new_tokens=12, top_n_tokens=5)["details"]
    visit(page, server.url, "Completion")
    ask(page, prompt)

    tokens = page.locator(".text [data-odds]")
    assert tokens.all_text_contents() == [token["text"] for token in details["tokens"]]
    for index, token in enumerate(details["tokens"]):
        passed = sum(math.exp(token["logprob"]) >= bound for bound in (0.05, 0.25, 0.6))
        odds = ["rare", "unlikely", "fair", "likely"][passed]
        assert tokens.nth(index).get_attribute("data-odds") == odds

    def expect_alternatives(index):
        expect(page.get_by_role("tooltip").get_by_role("listitem")).to_have_text(
            [
                f"{token['text'].replace(' ', '·')}{math.exp(token['logprob']):.1%}"
                for token in details["top_tokens"][index]
            ]
        )

    tokens.first.hover()
    expect_alternatives(0)
    page.locator(".text").press("ArrowRight")
    expect_alternatives(1)


def test_markup_stays_text(page, server):
    markup = '<img src=x onerror="alert(1)"><b>&amp;</b> 漢🙂'
    force_answer(page, markup)
    visit(page, server.url)

    assert ask(page, markup) == markup
    expect(page.get_by_role("article", name="You")).to_have_text(markup)
    expect(page.locator("main :is(img, b)")).to_have_count(0)


def test_stop_cancels_the_generation(page, server):
    def dropped():
        return server.metric("tgi_request_failure", err="dropped")

    before = dropped()
    visit(page, server.url, "Completion")
    page.get_by_label("Max tokens").fill("4000")
    send(page, COUNTING)
    expect(page.locator(".text")).to_contain_text("13, 14")
    page.get_by_role("button", name="Stop").click()

    expect(page.locator(".figures")).to_contain_text("stopped")
    expect(page.get_by_role("alert")).to_be_empty()
    wait_until(lambda: dropped() == before + 1 and server.metric("tgi_batch_current_size") == 0)


def test_a_refusal_is_shown_and_the_question_is_kept(page, locked):
    visit(page, locked.url)
    send(page, QUESTION)
    expect(page.get_by_role("alert")).to_contain_text("needs an API key")
    expect(page.get_by_label("API key")).to_be_focused()

    page.keyboard.type(API_KEY)
    page.get_by_label("Max tokens").fill("1000")
    page.get_by_role("button", name="Send").click()
    expect(page.get_by_role("alert")).to_contain_text(re.compile(r"512.*\(HTTP 422\)"))
    expect(page.get_by_label("Prompt", exact=True)).to_have_value(QUESTION)
    expect(page.get_by_role("article")).to_have_count(0)


def test_a_refusal_in_the_openai_dialect_is_shown(page):
    with ScriptedModel("{{ messages[0].content }}", "--api-dialect", "openai", context=16) as model:
        visit(page, model.client.url)
        send(page, QUESTION)
        expect(page.get_by_role("alert")).to_contain_text(re.compile(r"16.*\(HTTP 400\)"))


@pytest.mark.parametrize(
    ("thinking", "answering", "sent_back"),
    [
        (
            [{"reasoning_content": "<b>H"}],
            [{"reasoning_content": "m", "content": "Paris"}],
            {"content": "Paris", "reasoning_content": "<b>Hm"},
        ),
        (
            ["\n<th", "ink>\n<", "b>H"],
            ["m</", "think", ">\n", "\nParis"],
            {"content": "\n<think>\n<b>Hm</think>\n\nParis"},
        ),
    ],
    ids=["apart", "inline"],
)
def test_a_thought_is_folded_and_sent_back(page, locked, thinking, answering, sent_back):
    visit(page, locked.url)
    say = stream_by_hand(page)
    send(page, QUESTION)
    summary, thought = page.locator(".thought summary"), page.locator(".thought > div")

    say(*thinking)
    expect(page.get_by_text("Thinking…")).to_be_visible()
    expect(thought).to_be_hidden()
    say(*answering)
    expect(summary).to_have_text("Thought")
    say(None)
    assert page.locator(".text").text_content() == "Paris"
    summary.click()
    expect(thought).to_be_visible()
    assert thought.text_content() == "<b>Hm"

    send(page, QUESTION)
    assert page.evaluate("sent.messages[1]") == {"role": "assistant", **sent_back}


# Each answer, with what it shows: a thought, text, and blocks as a language and its code.
LAYOUTS = {
    "A:\n```py x\nif a:\n\n  b\n```\nB": ["A:\n", ["py", "if a:\n\n  b\n"], "B"],
    "~~~\n```\n~~~\n````md\n```\n````": [["", "```\n"], ["md", "```\n"]],
    "1. A\n   ```sh\n   a\n     b\n   ```\n2. B": ["1. A\n", ["sh", "a\n  b\n"], "2. B"],
    "- ```c\r\n  a\r\n  ```\r\n12": ["-", ["c", "a\r\n"], "12"],
    "```<b>\n<img src=x>\n    ```\n``` a\n``": [["<b>", "<img src=x>\n    ```\n``` a\n``"]],
    "```a``` b ```\n**c** `d`\n~~": ["```a``` b ```\n**c** `d`\n~~"],
    "<think>\n\n</think>\n\n```\na": [["", "a"]],
    "<think>a < b</thi": [{"thought": "a < b</thi"}],
    "A <think>b</think>": ["A <think>b</think>"],
    "<thin": ["<thin"],
}
READ_LAYOUT = """answer => {
    const thought = answer.querySelector(".thought:not([hidden]) > div");
    const layout = thought ? [{ thought: thought.textContent }] : [];
    for (const node of answer.querySelector(".text").childNodes) {
        const block = [...node.querySelectorAll(".language, code")].map((it) => it.textContent);
        if (block.length > 0) layout.push(block);
        else if (typeof layout.at(-1) === "string") layout.push(layout.pop() + node.textContent);
        else if (node.textContent) layout.push(node.textContent);
    }
    return layout;
}"""


def test_fences_and_marks_are_found_wherever_tokens_end(page, locked):
    visit(page, locked.url)
    say = stream_by_hand(page)
    for text, layout in LAYOUTS.items():
        for size in (1, len(text)):
            send(page, QUESTION)
            say(*(text[start : start + size] for start in range(0, len(text), size)), "", None)
            assert page.locator(".answer").last.evaluate(READ_LAYOUT) == layout, (text, size)
    expect(page.locator("main :is(img, b)")).to_have_count(0)


@pytest.mark.parametrize("host", ["127.0.0.1", UNTRUSTED_HOST])
def test_a_code_block_is_copied_and_its_tokens_are_inspected(page, server, host):
    code = 'if a < b:\n    print("<b>")'
    force_answer(page, f"Try:\n```python\n{code}\n```")
    visit(page, server.url.replace("127.0.0.1", host))
    ask(page, QUESTION)

    block = page.get_by_role("figure")
    expect(block.locator(".language")).to_have_text("python")
    token = block.locator("[data-odds]").first
    token.hover()
    chosen = page.get_by_role("tooltip").locator("[aria-current=true] code")
    expect(chosen).to_have_text(token.text_content())

    block.get_by_role("button", name="Copy").click()
    expect(block.get_by_role("button")).to_have_text("Copied")
    draft = page.get_by_label("Prompt", exact=True)
    draft.press("ControlOrMeta+V")
    expect(draft).to_have_value(code)


def test_a_model_sees_a_pasted_image(page, tmp_path):
    with Launch(SMOLVLM, "--mm-processor-kwargs", '{"size": {"longest_edge": 512}}') as launch:
        visit(page, launch.client().url)
        paste(page, image_file("circle.png"))
        expect(page.get_by_role("list", name="Images to send").get_by_role("img")).to_be_visible()
        answer = ask(page, "What colour is the circle?")
        page.screenshot(path=tmp_path / "playground.png")

        assert "red" in answer.lower()
        expect(page.get_by_role("article", name="You").get_by_role("img")).to_be_visible()


def test_images_come_before_the_text_and_stay_in_the_history(page, locked):
    claim_images(page, max_images=3)
    visit(page, locked.url)
    say = stream_by_hand(page)
    png, jpeg, webp = (image_file(kind, kind) for kind in ("PNG", "JPEG", "WEBP"))
    pick(page, png, jpeg)
    page.get_by_role("button", name="Remove PNG").click()
    drop(page, webp)
    send(page, QUESTION)
    expect(page.get_by_role("article", name="You").get_by_role("img")).to_have_count(2)
    say("Paris", None)

    pick(page, png, jpeg)
    expect(page.get_by_role("alert")).to_contain_text("takes 3 images in a conversation; clear it")
    send(page, "")
    say("Red", None)
    assert [message["content"] for message in page.evaluate("sent.messages")] == [
        [image_part(jpeg), image_part(webp), {"type": "text", "text": QUESTION}],
        "Paris",
        [image_part(png)],
    ]

    page.get_by_role("button", name="Clear").click()
    pick(page, png, jpeg, webp)
    expect(page.get_by_role("main").get_by_role("img")).to_have_count(3)


def test_a_file_that_cannot_be_sent_gets_a_reason(page, locked):
    png, alert = image_file("circle.png"), page.get_by_role("alert")
    button = page.get_by_role("button", name="Add image")
    visit(page, locked.url)
    paste(page, png)
    expect(alert).to_have_text("This model takes no images")
    expect(button).to_be_hidden()

    claim_images(page, max_images=1, max_image_bytes=5000)
    visit(page, locked.url)
    for file, reason in [
        (image_file("gif.png", "GIF"), "gif.png is not a PNG, JPEG or WebP image"),
        (png | {"buffer": png["buffer"][:20]}, "circle.png cannot be read as an image"),
        (png | {"buffer": png["buffer"].ljust(5001)}, "5,001 bytes, and the server takes"),
    ]:
        drop(page, file)
        expect(alert).to_contain_text(reason)

    page.get_by_role("radio", name="Completion").check()
    drop(page, png)
    expect(alert).to_contain_text("Completion takes no images")
    expect(button).to_be_hidden()
    expect(page.locator("canvas")).to_have_count(0)


def test_a_refused_image_is_kept_and_can_be_sent_with_curl(page, locked, tmp_path):
    noise = Image.frombytes("RGB", (256, 256), random.Random(0).randbytes(3 * 256 * 256))
    file, prompt = image_file("noise.png", picture=noise), "It's $HOME `date` \\ 🙂\nJSON\n" * 20
    assert len(file["buffer"]) > 128 * 1024
    claim_images(page, max_images=1)
    visit(page, locked.url)
    pick(page, file)
    send(page, prompt)
    expect(page.get_by_role("alert")).to_contain_text("needs an API key")
    expect(page.get_by_label("Prompt", exact=True)).to_have_value(prompt)
    expect(page.get_by_role("list", name="Images to send").get_by_role("img")).to_be_visible()

    page.get_by_role("button", name="Copy as curl").click()
    expect(page.get_by_role("dialog")).to_be_visible()
    command, script = page.get_by_label("Command").input_value(), tmp_path / "command.sh"
    with echo_server() as url:
        script.write_text(command.replace(locked.url, url))
        body = subprocess.check_output(["sh", script], env={"PATH": os.environ["PATH"]})
    content = [image_part(file), {"type": "text", "text": prompt}]
    assert json.loads(body)["messages"] == [{"role": "user", "content": content}]


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        ("", "closed before the answer ended"),
        ('data: {"error": {"message": "No shards", "http_status_code": 424}}\n\n', "No shards"),
    ],
)
def test_an_answer_that_breaks_off_says_so(page, locked, ending, message):
    body = 'data: {"choices": [{"delta": {"content": "Half"}}]}\n\n' + ending
    page.route(f"**{CHAT}", lambda route: route.fulfill(body=body))
    visit(page, locked.url)
    send(page, QUESTION)

    expect(page.get_by_role("alert")).to_contain_text(message)
    expect(page.locator(".text")).to_have_text("Half")
    expect(page.locator(".figures")).to_contain_text("failed")


@pytest.mark.parametrize("host", ["127.0.0.1", UNTRUSTED_HOST])
def test_the_copied_command_gives_the_same_answer(page, locked, host):
    visit(page, locked.url.replace("127.0.0.1", host))
    assert page.evaluate("isSecureContext") == (host != UNTRUSTED_HOST)
    page.get_by_label("API key").fill(API_KEY)
    prompt = f'It\'s "$HOME" `date` \\n !! é\non {host}'
    answer = ask(page, prompt)

    page.get_by_role("button", name="Copy as curl").click()
    expect(page.get_by_role("dialog", name="Copied to the clipboard")).to_be_visible()
    page.get_by_role("button", name="Close").click()
    draft = page.get_by_label("Prompt", exact=True)
    draft.press("ControlOrMeta+V")
    command = draft.input_value()
    assert API_KEY not in command

    def run(script):
        env = {"PATH": os.environ["PATH"], "API_KEY": API_KEY}
        return subprocess.run(["sh", "-c", script], env=env, capture_output=True, check=True).stdout

    body = run(f"curl() {{ printf '%s\\n' \"$@\"; }}; {command}").splitlines()[-1]
    assert json.loads(body)["messages"] == [{"role": "user", "content": prompt}]
    events = re.findall(rb"data: (\{.*)", run(f"{command} --connect-to ::127.0.0.1:"))
    choices = [choice for event in events for choice in json.loads(event)["choices"]]
    assert "".join(choice["delta"]["content"] for choice in choices) == answer != ""


def test_it_works_behind_a_prefix_and_asks_nothing_of_others(page, server):
    prefix, urls = f"{server.url}/team/llm", []
    page.on("request", lambda request: urls.append(request.url))

    def proxy(route):
        route.fulfill(response=route.fetch(url=route.request.url.replace(prefix, server.url)))

    page.route(f"{prefix}/**", proxy)
    visit(page, prefix)

    assert "Paris" in ask(page, QUESTION)
    assert [url for url in urls if not url.startswith(prefix)] == []
    response = server.get("/ui/")
    assert response.history[0].headers["location"] == "../ui"
    assert response.headers["content-security-policy"].startswith("default-src 'none';")


def test_a_phone_needs_no_sideways_scrolling(page, locked):
    page.set_viewport_size({"width": 320, "height": 640})
    claim_images(page, max_images=4)
    visit(page, locked.url)
    expect(page.get_by_label("API key")).to_be_hidden()
    page.get_by_role("button", name="Settings").click()
    page.get_by_label("API key").fill(API_KEY)
    ask(page, "x" * 100)
    say = stream_by_hand(page)
    pick(page, *[image_file("circle.png")] * 4)
    send(page, QUESTION)
    expect(page.get_by_role("button", name="Stop")).to_be_visible()
    say("```\n" + "x" * 100, None)

    for element in ("html", "#scroller", "#composer"):
        assert page.locator(element).evaluate("it => it.scrollWidth - it.clientWidth") == 0
