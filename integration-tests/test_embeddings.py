"""`/v1/embeddings` through the launcher, against the sentence-transformers package."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
import pytest
from benchmarks.embeddings import MODEL, paragraphs
from huggingface_hub import hf_hub_download
from llama_index.core import Document, VectorStoreIndex
from llama_index.embeddings.openai_like import OpenAILikeEmbedding
from llama_index.llms.openai_like import OpenAILike
from sentence_transformers import SentenceTransformer

from harness import Launch, wait_until
from pooling_models import save_embedder

ROUTE = "/v1/embeddings"
TEXTS = [*paragraphs(40), "", "  Ünïcode, 日本語 and 🙂 \n", "x"]
LONG = " ".join(paragraphs(400))  # It takes several of the tokenizer's windows.


@pytest.fixture(scope="module")
def oracle():
    return SentenceTransformer(MODEL, device="cpu")


@pytest.fixture(scope="module")
def launch():
    with Launch(MODEL) as launch:
        yield launch


@pytest.fixture(scope="module")
def client(launch):
    return launch.client()


def embed(client, inputs, **fields):
    data = client.reply(ROUTE, {"input": inputs, **fields})["data"]
    assert [entry["index"] for entry in data] == list(range(len(data)))
    return np.array([entry["embedding"] for entry in data], np.float32)


def least_cosine(vectors, expected):
    lengths = np.linalg.norm(vectors, axis=1) * np.linalg.norm(expected, axis=1)
    return ((vectors * expected).sum(axis=1) / lengths).min()


def test_float32_gives_the_packages_vectors_from_a_folder_with_only_vocab_txt(oracle, tmp_path):
    snapshot = Path(hf_hub_download(MODEL, "vocab.txt")).parent
    shutil.copytree(snapshot, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer.json"))
    with Launch(tmp_path / "model", "--dtype", "float32", "--auto-truncate") as launch:
        vectors = embed(client := launch.client(), [*TEXTS, LONG])
        assert client.post(ROUTE, {"input": LONG, "truncate": False}).status_code == 400
    expected = oracle.encode([*TEXTS, LONG])
    assert least_cosine(vectors, expected) > 0.9999
    np.testing.assert_allclose(vectors, expected, atol=1e-5)


def test_the_default_path_stays_close_and_the_sdk_reads_its_base64(client, oracle):
    sdk = openai.OpenAI(base_url=f"{client.url}/v1", api_key="-")
    reply = sdk.embeddings.create(model="any", input=TEXTS, extra_body={"truncate": True})
    vectors = np.array([entry.embedding for entry in reply.data], np.float32)
    assert least_cosine(vectors, oracle.encode(TEXTS)) > 0.9999
    assert np.array_equal(vectors, embed(client, TEXTS, truncate=True, encoding_format="float"))
    ids = oracle.tokenizer(TEXTS, truncation=True)["input_ids"]
    assert (reply.model, reply.usage.prompt_tokens) == (MODEL, sum(map(len, ids)))


def test_token_ids_give_the_vectors_of_their_texts(client, oracle):
    ids = oracle.tokenizer(texts := ["A cat sleeps.", LONG])["input_ids"]
    assert np.array_equal(embed(client, ids, truncate=True), embed(client, texts, truncate=True))
    assert np.array_equal(embed(client, ids[0]), embed(client, texts[0]))


def test_fewer_dimensions_are_normalized_again(client, oracle):
    expected = oracle.encode(TEXTS[-3:], truncate_dim=50, normalize_embeddings=True)
    np.testing.assert_allclose(embed(client, TEXTS[-3:], dimensions=50), expected, atol=1e-3)


def test_an_input_is_cut_to_the_tokens_that_a_request_names(client, oracle):
    ids = oracle.tokenizer(LONG, truncation=True, max_length=9)["input_ids"]
    assert np.array_equal(embed(client, LONG, truncate_prompt_tokens=9), embed(client, ids))


def test_the_limit_is_exact(client):
    assert len(embed(client, "a " * 254)) == 1
    assert client.post(ROUTE, {"input": "a " * 255}).status_code == 400


def test_a_special_token_in_a_text_stays_text(client, oracle):
    ids = oracle.tokenizer(text := "It ends with [SEP] here", split_special_tokens=True)[
        "input_ids"
    ]
    assert ids.count(oracle.tokenizer.sep_token_id) == 1
    assert np.array_equal(embed(client, text), embed(client, ids))


def test_concurrent_requests_share_batches_and_get_their_solo_vectors(client, launch):
    texts, batches = [f"Text number {n}" for n in range(16)], "tgi_batch_inference_count"
    solo = [embed(client, text) for text in texts]
    before = client.metric(batches, method="prefill")
    with ThreadPoolExecutor(len(texts)) as threads:
        with launch.holding(len(texts)):
            replies = [threads.submit(embed, client, text) for text in texts]
        assert np.array_equal([reply.result() for reply in replies], solo)
    # Two batches are sent at once, and all that came later wait for the third.
    assert client.metric(batches, method="prefill") - before <= 3


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"input": ["short", LONG]}, "`input[1]` has more than 256 tokens; shorten it, set"),
        ({"input": []}, "`input` must have 1 to 2048 entries. Given: 0"),
        ({"input": ["a"] * 2049}, "`input` must have 1 to 2048 entries. Given: 2049"),
        ({"input": [[]]}, "`input[0]` has no tokens"),
        ({"input": [9906, 1917]}, "set check_embedding_ctx_length=False"),
        ({"input": [101, 99999, 102]}, "token id 99999 is not in the model's vocabulary"),
        ({"input": [{"text": "a"}]}, "expected a string, a list of token ids, or a list of either"),
        ({"input": "a", "dimensions": 385}, "`dimensions` must be from 1 to 384"),
        ({"input": "a", "encoding_format": "int8"}, "expected `float` or `base64`"),
        ({"input": "a", "truncate_prompt_tokens": 2}, "must be -1, or from 3 to 256"),
        ({"input": "a", "prompt_name": "query"}, "one of the model's prompts: []"),
    ],
)
def test_a_bad_request_is_told_the_cause(client, body, message):
    response = client.post(ROUTE, body)
    assert response.status_code == 400
    assert message in response.json()["error"]["message"]


def test_a_route_that_the_model_cannot_serve_names_one_that_can(client, server):
    paths = client.get("/api-doc/openapi.json").json()["paths"]
    for path in {path for path in paths if "post" in paths[path]} - {ROUTE, "/tokenize"}:
        response = client.post(path, {})
        kind = "a cross-encoder" if "rerank" in path else "a causal language model"
        assert response.status_code in (400, 422)
        assert f"the loaded one embeds, as on {ROUTE}; serve {kind}" in response.text
    assert "serve an embedding model" in server.post(ROUTE, {"input": "a"}).text
    assert "serve a cross-encoder" in server.post("/v1/rerank", {}).text
    assert len(client.reply("/tokenize", {"inputs": "a cat"})) == 4


def test_llama_index_builds_and_queries_an_index(client, server):
    facts = [
        "The lighthouse on Skerry Point was painted green in 1931.",
        "Sourdough needs a starter, flour, water and salt.",
        "A cello has four strings, tuned in fifths.",
    ]
    embedder = OpenAILikeEmbedding(model_name=MODEL, api_base=f"{client.url}/v1", api_key="-")
    index = VectorStoreIndex.from_documents(
        [Document(text=it) for it in facts], embed_model=embedder
    )
    llm = OpenAILike(
        model="tgi",
        api_base=f"{server.url}/v1",
        api_key="-",
        is_chat_model=True,
        temperature=0,
        max_tokens=30,
    )
    answer = index.as_query_engine(llm, similarity_top_k=1).query("What colour is the lighthouse?")
    assert [node.text for node in answer.source_nodes] == facts[:1]
    assert "green" in str(answer)
    assert index.as_retriever().retrieve("How do I bake bread?")[0].text == facts[1]


def test_a_request_outlives_a_crashed_shard_which_maps_its_weights_again():
    with Launch(MODEL) as launch, ThreadPoolExecutor(1) as thread:
        expected = embed(client := launch.client(), TEXTS, truncate=True)
        launch.wait_for("Saved .* of repacked weights")
        with launch.holding(1, then=signal.SIGKILL):
            reply = thread.submit(embed, client, TEXTS, truncate=True)
        assert np.array_equal(reply.result(), expected)
        assert client.metric("shardline_recoveries") == 1

        os.kill(launch.shards()[0], signal.SIGKILL)  # This one dies while it is idle.
        wait_until(lambda: client.get("/health").status_code == 503)
        wait_until(lambda: client.get("/health").status_code == 200)
        assert np.array_equal(embed(client, TEXTS, truncate=True), expected)
        launch.process.terminate()
        launch.finish(0)


def test_a_decoder_pools_its_last_token_after_the_models_prompts(tmp_path):
    prompts = {"query": "Find this: ", "document": "Text: "}
    settings = {"prompts": prompts, "default_prompt_name": "document"}
    oracle = save_embedder(tmp_path, "qwen3", "lasttoken", normalizes=True, **settings)
    with Launch(tmp_path, "--dtype", "float32") as launch:
        for name in (None, "query"):
            vectors = embed(launch.client(), TEXTS, prompt_name=name, truncate=True)
            np.testing.assert_allclose(vectors, oracle.encode(TEXTS, prompt_name=name), atol=1e-4)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--max-input-tokens", 513], "--max-input-tokens is 513, but the model has 512 positions"),
        (["--num-shard", 2], "--num-shard cannot be used to embed; set it to 1"),
    ],
)
def test_flags_that_do_not_suit_an_encoder_end_the_launch(flags, message):
    with Launch(MODEL, *flags) as launch:
        assert message in launch.finish(1)
