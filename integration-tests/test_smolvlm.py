"""A real vision model. Its pictures are scaled down, since each tile takes seconds to encode."""

import json

import pytest
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

from harness import Launch
from vision_models import greedy, user

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SIZE = {"longest_edge": 512}
SMALL = ["--mm-processor-kwargs", json.dumps({"size": SIZE})]
NEW_TOKENS = 10


def drawing(shape, colour):
    picture = Image.new("RGB", (400, 300), "white")
    getattr(ImageDraw.Draw(picture), shape)((100, 50, 300, 250), colour)
    return picture


CIRCLE, SQUARE = drawing("ellipse", "red"), drawing("rectangle", "blue")


def answer(client, messages):
    body = {"messages": messages, "max_tokens": NEW_TOKENS, "temperature": 0, "logprobs": True}
    return client.reply("/v1/chat/completions", body)


def test_float32_gives_the_tokens_of_transformers():
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype="float32")
    processor = AutoProcessor.from_pretrained(MODEL, size=SIZE)

    def check(messages):
        prompt, ids, logprobs = greedy(model, processor, messages, NEW_TOKENS, stops=True)
        reply = answer(client, messages)
        (choice,), usage = reply["choices"], reply["usage"]
        assert (usage["prompt_tokens"], usage["completion_tokens"]) == (len(prompt), len(ids))
        assert choice["message"]["content"] == processor.decode(ids, skip_special_tokens=True)
        actual = [token["logprob"] for token in choice["logprobs"]["content"]]
        assert actual[: len(ids) - 1] == pytest.approx(logprobs[:-1], abs=1e-3)
        return choice["message"]["content"]

    with Launch(MODEL, "--dtype", "float32", *SMALL) as launch:
        client, first = launch.client(), user(CIRCLE, "Describe this image.")
        said = {"role": "assistant", "content": [{"type": "text", "text": check([first])}]}
        check([first, said, user("What colour is the background?")])
        check([user("Here is ", SQUARE, " and ", CIRCLE, "How do they differ?")])
        assert client.metric("shardline_images", outcome="encoded") == 2


def test_quantized_it_still_describes_them():
    with Launch(MODEL, "--quantize", "bitsandbytes-nf4", *SMALL) as launch:
        for picture, colour in ((CIRCLE, "red"), (SQUARE, "blue")):
            reply = answer(launch.client(), [user(picture, "What colour is the shape?")])
            assert colour in reply["choices"][0]["message"]["content"].lower()
