"""`prompt_embeds` on `/v1/completions`, against transformers' `inputs_embeds`."""

from base64 import b64encode
from io import BytesIO

import openai
import pytest
import torch
from safetensors.torch import save
from transformers import AutoModelForCausalLM, AutoTokenizer

from harness import Launch

MODEL, WIDTH, ROUTE = "HuggingFaceTB/SmolLM2-135M-Instruct", 576, "/v1/completions"


@pytest.fixture(scope="module")
def client():
    with Launch(MODEL, "--dtype", "float32", "--enable-prompt-embeds") as launch:
        yield launch.client()


def encoded(*tensors):
    return b64encode(save({str(at): it for at, it in enumerate(tensors)})).decode()


def pickled():
    torch.save(torch.zeros(2, WIDTH), file := BytesIO())
    return b64encode(file.getvalue()).decode()


@torch.no_grad()
def test_embeddings_give_the_text_of_transformers(client):
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    ending = " is a country in Europe." + " It is large." * 9 + " Its capital is"
    texts = [f"The land of {country}{ending}" for country in ("France", "Spain")]
    embedded = model.get_input_embeddings()(torch.tensor(tokenizer(texts).input_ids))
    prompts = [embedded[0] * 1.01, embedded[1].half()]
    sdk = openai.OpenAI(base_url=f"{client.url}/v1", api_key="-")
    for _ in range(2):  # The second time they are in the prefix cache, under equal token ids.
        reply = sdk.completions.create(
            model="-",
            prompt="",
            max_tokens=8,
            temperature=0,
            extra_body={"prompt_embeds": list(map(encoded, prompts))},
        )
        for choice, prompt in zip(reply.choices, prompts, strict=True):
            (ids,) = model.generate(inputs_embeds=prompt[None].float(), max_new_tokens=8)
            assert choice.text == tokenizer.decode(ids)
    assert reply.choices[0].text != reply.choices[1].text
    assert reply.usage.prompt_tokens_details.cached_tokens > 0


GOOD = encoded(torch.zeros(2, WIDTH))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"prompt_embeds": pickled()}, "a pickle from torch.save, which is never loaded"),
        ({"prompt_embeds": "*"}, "is not base64"),
        ({"prompt_embeds": "AAAA"}, "is not a safetensors file"),
        ({"prompt_embeds": encoded(torch.zeros(2, 5))}, "has the shape [2, 5]"),
        ({"prompt_embeds": encoded(torch.zeros(0, WIDTH))}, f"has the shape [0, {WIDTH}]"),
        ({"prompt_embeds": encoded(torch.zeros(1), torch.zeros(1))}, "has 2 tensors"),
        ({"prompt_embeds": encoded(torch.zeros(2, WIDTH).int())}, "has the type I32"),
        ({"prompt_embeds": encoded(torch.zeros(2, WIDTH) / 0)}, "NaN or infinite"),
        ({"prompt_embeds": []}, "`prompt_embeds` must have 1 to"),
        ({"prompt_embeds": GOOD, "prompt": "Hello"}, "`prompt` beside `prompt_embeds`"),
        ({"prompt_embeds": GOOD, "echo": True}, "`echo` of embeddings"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_values_are_refused(client, fields, message):
    response = client.post(ROUTE, fields)
    assert response.status_code == 422
    assert message in response.json()["error"]


def test_it_needs_its_flag(server):
    assert "--enable-prompt-embeds" in server.post(ROUTE, {"prompt_embeds": GOOD}).text
