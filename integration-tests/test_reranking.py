"""`/v1/rerank` through the launcher, against the sentence-transformers package."""

import cohere
import numpy as np
import pytest
from benchmarks.embeddings import paragraphs
from sentence_transformers import CrossEncoder

from harness import Launch

MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
ROUTE = "/v1/rerank"
QUERY = "How are exceptions handled in a try statement?"
DOCUMENTS = [*paragraphs(24), ""]
LONG = " ".join(paragraphs(60))


@pytest.fixture(scope="module")
def oracle():
    """It gives logits, as this model's config asks."""
    return CrossEncoder(MODEL, device="cpu")


@pytest.fixture(scope="module")
def client():
    with Launch(MODEL, "--dtype", "float32") as launch:
        yield launch.client()


def logits(client, query, documents, **fields):
    body = {"query": query, "documents": documents, "raw_scores": True, **fields}
    results = sorted(client.reply(ROUTE, body)["results"], key=lambda result: result["index"])
    return [result["relevance_score"] for result in results]


def test_jinas_request_gets_the_packages_order_and_the_sigmoids_of_its_scores(client, oracle):
    documents = [{"text": DOCUMENTS[0]}, *DOCUMENTS[1:]]
    reply = client.reply(ROUTE, {"model": "any", "query": QUERY, "documents": documents})
    expected = oracle.rank(QUERY, DOCUMENTS)
    assert [(it["index"], it["document"]["text"]) for it in reply["results"]] == [
        (it["corpus_id"], DOCUMENTS[it["corpus_id"]]) for it in expected
    ]
    sigmoids = [1 / (1 + np.exp(-it["score"])) for it in expected]
    assert [it["relevance_score"] for it in reply["results"]] == pytest.approx(sigmoids, rel=1e-3)


def test_the_default_path_keeps_the_order(oracle):
    with Launch(MODEL) as launch:
        scores = logits(launch.client(), QUERY, DOCUMENTS)
    expected = oracle.predict([(QUERY, document) for document in DOCUMENTS])
    assert np.argsort(scores).tolist() == np.argsort(expected).tolist()
    np.testing.assert_allclose(scores, expected, atol=0.02)


@pytest.mark.parametrize("version", [cohere.Client, cohere.ClientV2])
def test_coheres_clients_get_the_best_documents(client, oracle, version):
    sdk = version(api_key="-", base_url=client.url)
    reply = sdk.rerank(model="any", query=QUERY, documents=DOCUMENTS, top_n=3)
    expected = oracle.rank(QUERY, DOCUMENTS, top_k=3)
    assert [it.index for it in reply.results] == [it["corpus_id"] for it in expected]


@pytest.mark.parametrize(
    ("query", "document"),
    [(QUERY, LONG), (LONG, QUERY), ("why " * 400, "because " * 300), ("a " * 300, "b " * 300)],
    ids=["document", "query", "both", "equal"],
)
def test_a_long_pair_is_refused_or_cut_as_the_package_cuts_it(client, oracle, query, document):
    refused = client.post(ROUTE, {"query": query, "documents": [document]})
    assert "`documents[0]` with the query has more than 512 tokens" in refused.text
    actual = logits(client, query, [document], truncation=True)
    np.testing.assert_allclose(actual, oracle.predict([(query, document)]), atol=1e-4)


def test_a_document_is_cut_to_the_tokens_that_a_request_names(client, oracle):
    actual = logits(client, QUERY, ["with try and except and more"], max_tokens_per_doc=4)
    np.testing.assert_allclose(actual, oracle.predict([(QUERY, "with try and except")]), atol=1e-4)


def test_equal_documents_keep_their_order(client):
    body = {"query": QUERY, "documents": ["same"] * 5, "return_documents": False}
    results = client.reply(ROUTE, body)["results"]
    assert results == [results[0] | {"index": index} for index in range(5)]
    assert "document" not in results[0]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"documents": []}, "`documents` must have 1 to 2048 entries"),
        ({"documents": [{"image": "x"}]}, "expected a string, or an object with `text`"),
        ({"top_n": 0}, "`top_n` is not valid"),
        ({"rank_fields": ["title"]}, "`rank_fields` other than `text` is not supported"),
        ({"max_chunks_per_doc": 3}, "`max_chunks_per_doc` is not supported"),
    ],
)
def test_a_bad_request_is_told_the_cause(client, fields, message):
    response = client.post("/v2/rerank", {"query": QUERY, "documents": ["a"], **fields})
    assert response.status_code == 400
    assert message in response.json()["error"]["message"]


def test_a_reranker_does_not_embed(client):
    response = client.post("/v1/embeddings", {"input": "a"})
    assert f"the loaded one reranks, as on {ROUTE}; serve an embedding model" in response.text
