"""The playground, driven in headless Chromium against the real server."""

import json
import math
import os
import re
import shutil
import subprocess

import pytest
from playwright.sync_api import expect, sync_playwright

from harness import COUNTING, FIXTURES, Launch, wait_until
from scripted import ScriptedModel

API_KEY = "corréct-horse"
# Unlike localhost, browsers do not trust this over plain HTTP, and give it no clipboard API.
UNTRUSTED_HOST = "playground.test"
GREEDY = {"temperature": 0, "max_tokens": 12}
QUESTION = "What is the capital of France?"
CHAT = "/v1/chat/completions"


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


def test_a_thought_is_shown_apart_and_sent_back(page, locked):
    deltas = [{"reasoning_content": "<b>H"}, {"reasoning_content": "m", "content": "Paris"}]
    events = [*(json.dumps({"choices": [{"delta": delta}]}) for delta in deltas), "[DONE]"]
    body = "".join(f"data: {event}\n\n" for event in events)
    page.route(f"**{CHAT}", lambda route: route.fulfill(body=body))
    visit(page, locked.url)

    assert ask(page, QUESTION) == "Paris"
    expect(page.locator(".thought").get_by_text("<b>Hm")).to_be_visible()
    with page.expect_request(f"**{CHAT}") as second:
        send(page, QUESTION)
    sent_back = {"role": "assistant", "content": "Paris", "reasoning_content": "<b>Hm"}
    assert second.value.post_data_json["messages"][1] == sent_back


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
    visit(page, locked.url)
    expect(page.get_by_label("API key")).to_be_hidden()
    page.get_by_role("button", name="Settings").click()
    page.get_by_label("API key").fill(API_KEY)
    ask(page, "x" * 100)

    for element in ("html", "#scroller", "#composer"):
        assert page.locator(element).evaluate("it => it.scrollWidth - it.clientWidth") == 0
