"""A real embedder and a real reranker under `bulkhead serve`, against sentence-transformers."""

import asyncio
import json
import random

import numpy as np
import pytest

from bulkhead import Chat, TextPair
from bulkhead.cli import inspect, status
from bulkhead.client import AsyncClient, Request, fetch_metrics
from bulkhead.errors import InvalidArgument, Unsupported
from bulkhead.launch import write_model
from tests.curl_lines import answers_to_curl_lines
from tests.gateway.helpers import HELLO, GatewayServer
from tests.pooling.checkpoints import EMBEDDER, RERANKER, reference, write_classifier
from tests.servers import Serve, http_call, run_bulkhead

QUERY = "Which animal sleeps through the winter?"
_STORY = "a bear sleeps in its den while snow covers the northern forest and rivers freeze"
DOCUMENTS = [
    "Trains to Lyon leave every hour.",
    "Bears hibernate from November until spring.",
    "Überwintern die Igel? 冬眠する動物 🦔",
    "  two\tblanks \n",
    " ".join(random.Random(0).choices(_STORY.split(), k=600)),
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("retrieval")
    write_classifier(root / "moods", "llama", id2label={0: "sad", 1: "glad", 2: "calm"})
    for name, model in {"embedder": EMBEDDER, "reranker": RERANKER, "moods": root / "moods"}.items():
        write_model(
            root / "repository", name, {"model": model, "standby": False, "threads": 1, "hang_timeout_s": 300}
        )
    with Serve(root / "repository", "--openai-port=0") as serve:
        server = GatewayServer(serve)
        with server.client:
            yield server
        assert "Traceback" not in serve.output and "no effect" not in serve.output


@pytest.fixture(scope="module")
def scores(server):
    return server.serve.client.score(QUERY, DOCUMENTS, model="reranker")


def test_embeddings_are_sentence_transformers_and_the_same_in_any_batch(server):
    texts, client = [*DOCUMENTS, ""], server.serve.client
    found = client.embed(texts, model="embedder")
    cosines = (np.array(found) * reference().SentenceTransformer(EMBEDDER).encode(texts)).sum(1)
    np.testing.assert_allclose(cosines, 1, atol=1e-5)
    assert found == [client.embed(text, model="embedder")[0] for text in texts]
    assert client.embed(texts[:2] * 40, model="embedder") == found[:2] * 40
    answer = server.client.embeddings.create(model="embedder", input=texts)
    assert [each.embedding for each in answer.data] == found
    cut = server.client.embeddings.create(
        model="embedder", input=texts, extra_body={"truncate_prompt_tokens": 2}
    )
    assert cut.usage.prompt_tokens == 2 * len(texts)


def test_scores_are_cross_encoders_and_the_same_in_any_batch(server, scores):
    np.testing.assert_allclose(
        scores, reference().CrossEncoder(RERANKER).predict([(QUERY, d) for d in DOCUMENTS]), atol=3e-3
    )

    async def alone():
        async with AsyncClient(server.serve.grpc_address, "reranker") as client:
            with pytest.raises(Unsupported, match="cannot embed"):
                await client.embed(DOCUMENTS)
            return [(await client.score(QUERY, document))[0] for document in DOCUMENTS]

    assert asyncio.run(alone()) == scores
    assert server.serve.client.rerank(QUERY, DOCUMENTS[:4], top_n=1, model="reranker") == [(1, scores[1])]


def test_the_client_takes_arrays_and_iterators_and_guesses_at_nothing_else(server, scores):
    client = server.serve.client
    for documents in (np.array(DOCUMENTS[:2]), iter(DOCUMENTS[:2])):
        assert client.score(QUERY, documents, model="reranker") == scores[:2]
    ids = np.array([[101, 1037, 102]])
    expected = client.embed("a", model="embedder", dimensions=8)
    assert client.embed(ids, model="embedder", dimensions=np.int64(8)) == expected
    with pytest.raises(InvalidArgument, match="of type bytes"):
        client.embed(b"a", model="embedder")
    with pytest.raises(InvalidArgument, match="documents must be"):
        client.rerank(QUERY, set(DOCUMENTS), model="reranker")


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank", "/rerank"])
def test_rerank_has_coheres_and_jinas_shape(server, scores, path):
    body = {"model": "reranker", "query": QUERY, "documents": DOCUMENTS[:3], "max_tokens_per_doc": 4000}
    status, answer = server.post(path, body)
    order = sorted(range(3), key=scores.__getitem__, reverse=True)
    expected = [
        {"index": at, "relevance_score": scores[at], "document": {"text": DOCUMENTS[at]}} for at in order
    ]
    assert (status, answer["results"], answer["model"]) == (200, expected, "reranker")
    body |= {"documents": [{"text": text} for text in DOCUMENTS[:3]], "top_n": 1, "return_documents": False}
    body |= {"return_embeddings": False, "truncation": True}
    assert server.post(path, body)[1]["results"] == [{"index": 1, "relevance_score": scores[1]}]
    one_token = body | {"query": "a", "max_tokens_per_doc": 1}
    assert server.post(path, one_token)[1]["usage"]["total_tokens"] == 3 * len(
        ["[CLS]", "a", "[SEP]", "b", "[SEP]"]
    )
    assert server.post(path, body | {"documents": []})[1]["results"] == []


@pytest.mark.parametrize("keys", [("text_1", "text_2"), ("queries", "documents")])
def test_score_has_vllms_shape(server, scores, keys):
    expected = [{"index": at, "object": "score", "score": scores[at]} for at in range(2)]
    for queries in (QUERY, [QUERY] * 2):
        _, answer = server.post("/v1/score", {"model": "reranker", keys[0]: queries, keys[1]: DOCUMENTS[:2]})
        assert (answer["object"], answer["data"]) == ("list", expected)


def test_classify_names_the_likeliest_label(server):
    client = server.serve.client
    logits = np.array(client.classify(DOCUMENTS[:4], model="moods", use_activation=False))
    data = server.post("/classify", {"model": "moods", "input": DOCUMENTS[:4]})[1]["data"]
    assert [each["label"] for each in data] == [["sad", "glad", "calm"][at] for at in logits.argmax(1)]
    np.testing.assert_allclose(
        [e["probs"] for e in data], np.exp(logits) / np.exp(logits).sum(1)[:, None], 1e-5
    )
    assert client.classify(TextPair("a", "b"), model="moods") == client.classify("ab", model="moods")


def test_a_bad_body_gets_an_error_that_names_the_cause(server):
    good = {"model": "reranker", "query": "a", "documents": ["b", "c"]}
    for path, body, cause in [
        ("/v1/rerank", good | {"query": ["a"]}, "query must be a string"),
        (
            "/v1/rerank",
            good | {"documents": ["a", {"image": "b"}]},
            "documents[1] is no string",
        ),
        ("/v1/rerank", good | {"documents": ["b"] * 2049}, "the limit is 2,048"),
        (
            "/v1/rerank",
            good | {"query": "a" * 9000, "documents": ["b"] * 2048},
            "too long for 2,048 documents",
        ),
        ("/v1/rerank", good | {"top_n": "x"}, "top_n"),
        ("/v1/rerank", good | {"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ("/v1/rerank", good | {"documents": ["\ud800"]}, "surrogate"),
        ("/v1/score", {"model": "reranker", "text_1": ["a", "b"], "text_2": ["c"]}, "text_1 has 2 texts"),
        ("/v1/score", {"model": "reranker"}, "text_1 and text_2"),
        ("/classify", {"model": "moods", "input": ["a", ""]}, "input[1]: the prompt is empty"),
    ]:
        status, answer = server.post(path, body)
        assert status == 400 and cause in answer["error"]["message"], answer
    with pytest.raises(InvalidArgument, match="prompt 1: the prompt is empty"):
        server.serve.client.classify(["a", ""], model="moods")


def test_every_surface_says_what_a_model_can_do(server):
    listed = {model.id: (model.tasks, model.input_modalities) for model in server.client.models.list()}
    tasks = {"embedder": ["embed"], "reranker": ["score", "classify"], "moods": ["classify"]}
    assert listed == {name: (each, ["text"]) for name, each in tasks.items()}
    tool = {"type": "function", "function": {"name": "f"}}
    for path, body in {
        "/v1/completions": {"prompt": "a"},
        "/v1/chat/completions": {"messages": HELLO, "tools": [tool], "stream": True},
        "/v1/responses": {"input": "a"},
        "/v1/messages": {"messages": HELLO, "max_tokens": 1},
        "/v1/rerank": {"query": "a", "documents": []},
        "/v1/score": {"text_1": "a", "text_2": "b"},
        "/classify": {"input": "a"},
    }.items():
        status, answer = server.post(path, {"model": "embedder", **body})
        assert status == 400 and answer["error"]["message"].endswith("; it can embed"), (path, answer)
    _, answer = server.post("/v1/embeddings", {"model": "reranker", "input": "a"})
    assert answer["error"]["message"] == "this model cannot embed; it can rerank (score) and classify"
    with pytest.raises(Unsupported, match="cannot generate text; it can embed"):
        server.serve.client.generate(Request(Chat(HELLO), model="embedder"))


def test_the_curl_lines_work_as_do_tritons_other_inputs_over_http(server, scores):
    address, output = server.serve.http_address, server.serve.output
    assert "context 512 tokens (texts are cut to 256), tasks: embed" in output
    assert [len(json.loads(text)) for text in answers_to_curl_lines(server.serve, 3)] == [384, 3, 1]

    def ask(**inputs):
        encoded = {name: json.dumps(value) for name, value in inputs.items()}
        return json.loads(http_call(address, "POST", "/v2/models/reranker/generate", encoded)[1])

    assert (
        json.loads(ask(score_request={"query": QUERY, "document": DOCUMENTS[0]})["text_output"]) == scores[:1]
    )
    assert "score_request.document must be a string" in ask(score_request={"query": "a"})["error"]
    assert "a list of texts" in ask(classification_request={"input": ["a", "b"]})["error"]
    assert "cannot have both" in ask(score_request={}, embedding_request={})["error"]


def test_inspect_status_and_probe_know_an_encoder(server, capsys):
    assert inspect.main([RERANKER, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["tasks"], report["cache_bytes_per_token"], report["gpus"]) == (["score", "classify"], 0, 1)
    inspect.main([EMBEDDER])
    assert {("Tasks", "embed"), ("Cache", "none")} <= {
        tuple(r.split()) for r in capsys.readouterr().out.splitlines()
    }
    address = server.serve.metrics_address
    rows = status.describe(None, status.Reading(fetch_metrics(address), 0)).splitlines()
    assert [row.split()[6] for row in rows[1:]] == ["-", "0%", "-"]
    assert "embedder is ready" in run_bulkhead("probe", "--metrics-port", address.split(":")[1]).stdout


def test_a_drill_sends_an_encoder_texts(tmp_path):
    write_classifier(tmp_path, "bert")
    done = run_bulkhead("drill", tmp_path, "--streams=2", "--context=20", "--tensor-parallel-size=1")
    assert done.returncode == 0 and done.stdout.count("identical in 2 of 2") == 2, done
    assert "texts of 20 tokens" in done.stdout
