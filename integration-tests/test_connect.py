"""The clients of "Connect your tools" finish a task with a scripted model, whole and streamed."""

import pytest

from examples import EXAMPLES, logged_turns, run
from scripted import BLOCK_SIZE
from speakers import KEY, Speaker

THOUGHT, ANSWER = "The tool will know.", "Take a jacket."

# Each of these follows its example, and does the task again with the client's way of streaming.
STREAMED = {
    "openai": """
del messages[1:]
while True:
    with client.chat.completions.stream(**chat) as stream:
        message = stream.get_final_completion().choices[0].message
    if not message.tool_calls:
        break
    (call,) = message.tool_calls
    messages += [message, {"role": "tool", "tool_call_id": call.id, "content": result}]
print(message.content)
""",
    "openai-agents": """
import asyncio
async def stream():
    run = Runner.run_streamed(agent, "What is the temperature in Paris?")
    async for event in run.stream_events():
        if event.type == "raw_response_event" and event.data.type == "response.output_text.delta":
            print(event.data.delta, end="")
asyncio.get_event_loop().run_until_complete(stream())
""",
    "pydantic-ai": """
for text in agent.run_stream_sync("What is the temperature in Paris?").stream_text(delta=True):
    print(text, end="")
""",
    "LangGraph": """
state = {"messages": "What is the temperature in Paris?"}
for chunk, _ in agent.stream(state, stream_mode="messages"):
    print(chunk.text if chunk.type == "AIMessageChunk" else "", end="")
""",
    "anthropic": """
thinking = {"type": "enabled", "budget_tokens": 1024}
for stream in client.beta.messages.tool_runner(**task, thinking=thinking, stream=True):
    print(*stream.text_stream, sep="", end="")
""",
}

# Of the two runs, those in which the client sends the model's thought back. LangChain drops
# `reasoning_content`, and Anthropic's API has no thought unless the request asks for one.
RETURNS_THOUGHT = {"LangGraph": [False, False], "anthropic": [False, True]}


@pytest.fixture(scope="module")
def model():
    with Speaker("json_calls") as model:
        yield model


def test_the_page_has_an_example_for_each_client():
    assert list(EXAMPLES) == list(STREAMED)


@pytest.mark.parametrize("name", STREAMED)
def test_a_client_calls_the_tool_and_gets_the_answer(model, name):
    call = model.call("get_temperature", city="Paris")
    model.answer(call, ANSWER, thought=THOUGHT)
    since = len(model.router.log)
    printed = run(EXAMPLES[name] + STREAMED[name], model.client.url, KEY)
    assert printed.splitlines() == [ANSWER, ANSWER]

    assert len(model.prompts) == 4
    turns = logged_turns(model.router, since)
    for first, returns_thought in zip([0, 2], RETURNS_THOUGHT.get(name, [True, True]), strict=True):
        thought = f"<think>{THOUGHT}</think>" * returns_thought
        result = "<|turn|>tool\nIt is 17 degrees in Paris.<|end|>"
        assert f"assistant\n{thought}{call}<|end|>\n{result}" in model.prompts[first + 1]
        (first_prompt, _), (_, cached) = turns[first : first + 2]
        assert cached >= first_prompt - 2 * BLOCK_SIZE
