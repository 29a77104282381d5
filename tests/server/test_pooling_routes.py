"""Embeddings, reranking and classes over HTTP, and the mistakes that callers make with them."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

import tiny
from checks import wait_until
from encoders import TEXTS, save_model, save_modules, unit, vectors
from serving import MODEL, serving
from warmline import LLM, ContextLengthError, InputError, LoadError, PoolingParams

LIMIT = 200
SHORT = [*TEXTS[:2], TEXTS[4]]


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    folder = save_model("bert", tmp_path_factory.mktemp("embedder"))
    (folder / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": LIMIT}))
    prompts = {"query": "search: ", "passage": "text: "}
    return save_modules(folder, {"pooling_mode_mean_tokens": True}, prompts=prompts)


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    return save_model("bert", tmp_path_factory.mktemp("reranker"), labels=1)


@pytest.fixture(scope="module")
def llm(embedder):
    with LLM(embedder, threads=1) as llm:
        yield llm


@pytest.fixture(scope="module")
def server(embedder):
    with serving(embedder, threads=1) as server:
        yield server


def refusal(server, path, **body):
    reply = server.http.post(path, json=body)
    assert reply.status_code == 400
    error = reply.json()["error"]
    return error if isinstance(error, str) else error["message"]


def test_the_openai_sdk_gets_the_same_bits_in_any_form(server, llm):
    outputs = llm.embed(SHORT)
    ids, expected = [output.prompt_token_ids for output in outputs], vectors(outputs)
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="-")

    def embed(input, **fields):
        reply = client.embeddings.create(model=MODEL, input=input, **fields)
        assert [item.index for item in reply.data] == [*range(len(reply.data))]
        return np.array([item.embedding for item in reply.data], np.float32), reply.usage

    for found, usage in (embed(SHORT), embed(SHORT, encoding_format="float"), embed(ids)):
        assert np.array_equal(found, expected)
        assert usage.prompt_tokens == usage.total_tokens == sum(map(len, ids))
    assert np.array_equal(embed(SHORT[0])[0], expected[:1])
    assert np.array_equal(embed(ids[0])[0], expected[:1])
    assert np.allclose(embed(SHORT, dimensions=9)[0], unit(expected[:, :9]), atol=1e-6)
    as_query = embed(SHORT[0], extra_body={"input_type": "search_query"})[0]
    assert np.array_equal(as_query, vectors(llm.embed(f"search: {SHORT[0]}")))


def test_ollamas_routes(server, llm):
    reply = server.http.post("/api/embed", json={"model": MODEL, "input": SHORT}).json()
    assert np.array_equal(np.float32(reply["embeddings"]), vectors(llm.embed(SHORT)))
    old = server.http.post("/api/embeddings", json={"model": MODEL, "prompt": SHORT[0]}).json()
    assert old["embedding"] == reply["embeddings"][0]
    assert "prompt is too long" in refusal(server, "/api/embed", model=MODEL, input=TEXTS[3])
    cut = server.http.post("/api/embed", json={"input": TEXTS[3], "truncate": True}).json()
    assert cut["prompt_eval_count"] == LIMIT
    cut = server.http.post("/v1/embeddings", json={"input": TEXTS[3], "truncation": "auto"}).json()
    assert cut["usage"]["prompt_tokens"] == LIMIT


@pytest.mark.parametrize("ids", [[[9906, 1917]], [[15, 19, 200]]])
def test_another_tokenizers_ids_are_refused_with_langchains_switch(server, ids):
    assert "check_embedding_ctx_length=False" in refusal(server, "/v1/embeddings", input=ids)


def test_bare_ids_run_when_asked_for(server):
    body = {"input": [15, 19, 200], "add_special_tokens": False}
    assert server.http.post("/v1/embeddings", json=body).json()["usage"]["prompt_tokens"] == 3


def test_a_long_text_is_refused_by_index_and_length_unless_truncated(server, llm):
    ids = llm._loaded.tokenizer.encode(TEXTS[3])
    message = f"input 1: prompt is too long: {len(ids)} tokens > {LIMIT} maximum"
    assert message in refusal(server, "/v1/embeddings", input=["a", TEXTS[3]])
    with pytest.raises(ContextLengthError, match=message):
        llm.embed(["a", TEXTS[3]])
    with pytest.raises(ContextLengthError, match=r"input 70: .* 3,000,000 characters"):
        llm.embed(["a"] * 70 + ["ab " * 10**6])
    for asked, kept in ((-1, LIMIT), (10, 10)):
        for output in llm.embed([TEXTS[3], TEXTS[3] * 1000, ids], truncate_prompt_tokens=asked):
            assert output.prompt_token_ids == ids[: kept - 1] + ids[-1:]


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/v1/embeddings", {"input": []}, "give a text, or a list of at least one"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, "at most 2048"),
        ("/v1/embeddings", {"input": "a", "dimensions": 73}, "has only 72"),
        ("/v1/embeddings", {"input": "a", "dimensions": 0}, "dimensions must be"),
        ("/v1/embeddings", {"input": "a", "prompt_name": "title"}, "it has query, document"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 999}, "reads only 200"),
        ("/v1/embeddings", {"input": "a", "output_dimension": 73}, "has only 72"),
        ("/v1/embeddings", {"input": "a", "embed_dtype": "float16"}, "embed_dtype is not"),
        ("/v1/embeddings", {"input": "a", "truncation_side": "left"}, "truncation_side is not"),
        ("/classify", {"input": "a", "add_special_tokens": False}, "add_special_tokens is not"),
        ("/v1/rerank", {"query": "a", "documents": []}, "nothing to score"),
        ("/score", {"text_1": ["a", "b"], "text_2": ["c"] * 3}, "one for each document"),
        ("/classify", {"input": "a"}, "it is an embedding model"),
        ("/v1/completions", {"prompt": "a"}, "/v1/embeddings"),
        ("/v1/responses", {"input": "a"}, "/v1/embeddings"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}, "chat model"),
    ],
)
def test_a_mistake_is_told_what_to_do(server, path, body, message):
    assert message in refusal(server, path, **body)


def test_python_callers_mistakes(llm, llama):
    with pytest.raises(InputError, match="input 1: the text is not valid Unicode"):
        llm.embed(["a", "\ud800"])
    with pytest.raises(InputError, match="input 1: it must be text"):
        llm.embed(["a", None])
    with pytest.raises(InputError, match="input 0: a prompt can't be put before token ids"):
        llm.embed([[3, 15, 4]], PoolingParams(prompt_name="query"))
    with pytest.raises(InputError, match="use_activation has no meaning"):
        llm.embed("a", PoolingParams(use_activation=False))
    with LLM(llama, threads=1) as chat, pytest.raises(InputError, match='runner="pooling"'):
        chat.embed("a")
    with LLM(llama, threads=1, runner="pooling") as pooled:
        assert np.linalg.norm(vectors(pooled.embed("a"))) == pytest.approx(1)


@pytest.mark.parametrize(
    ("file", "fields", "message"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "not one of cls, mean"),
        ("sentence_bert_config.json", {"max_seq_length": "long"}, "sentence_bert_config.json has"),
        ("sentence_bert_config.json", {"config_args": {"num_hidden_layers": 1}}, "config_args"),
        ("sentence_bert_config.json", {"tokenizer_args": {"add_eos_token": 1}}, "tokenizer_args"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, "module_input_name"),
        ("config_sentence_transformers.json", {"similarity_fn_name": "maxsim"}, "similarity_fn"),
        ("config.json", {"position_embedding_type": "alibi"}, "position_embedding_type"),
    ],
)
def test_what_would_change_the_vectors_is_refused(tmp_path, file, fields, message):
    folder = save_modules(save_model("bert", tmp_path), {"pooling_mode": "mean"}, [(72, 8, "Tanh")])
    (folder / "sentence_bert_config.json").write_text("{}")
    tiny.edit_json(folder / file, **fields)
    with pytest.raises(LoadError, match=message):
        LLM(folder)


def test_a_hub_model_brings_its_modules(hub, tmp_path):
    folder = save_model("embeddinggemma", tmp_path / "model")
    save_modules(folder, {"pooling_mode": "mean"}, [(72, 20, "Tanh")])
    hub.publish("org/embedder", files={str(f.relative_to(folder)): f for f in folder.rglob("*.*")})
    with LLM("org/embedder", threads=1) as remote, LLM(folder, threads=1) as local:
        assert np.array_equal(vectors(remote.embed(SHORT)), vectors(local.embed(SHORT)))
        assert remote.precision_plan["2_Dense.linear"] == "float32"


def test_an_embedding_model_scores_by_cosine_with_its_prompts(llm):
    query = vectors(llm.embed("search: tides"))[0]
    expected = vectors(llm.embed([f"text: {text}" for text in SHORT])) @ query
    found = [output.outputs.score for output in llm.score("tides", SHORT)]
    assert np.allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "compare"),
    [
        ("dot", lambda query, documents: documents @ query),
        ("euclidean", lambda query, documents: -np.linalg.norm(documents - query, axis=1)),
        ("manhattan", lambda query, documents: -np.abs(documents - query).sum(1)),
    ],
)
def test_scores_follow_the_models_similarity_and_its_empty_prompts(tmp_path, name, compare):
    settings = {"prompts": {"query": "search: ", "document": ""}, "default_prompt_name": "query"}
    settings |= {"similarity_fn_name": name, "normalize": False}
    folder = save_modules(save_model("bert", tmp_path), {"pooling_mode": "mean"}, **settings)
    with LLM(folder, threads=1) as llm:
        query, *documents = vectors(llm.embed(["search: tides", *SHORT], PoolingParams(prompt="")))
        found = [output.outputs.score for output in llm.score("tides", SHORT)]
    assert np.allclose(found, compare(query, np.array(documents)), atol=1e-4)


def test_rerank_score_and_classify(reranker):
    with LLM(reranker, threads=1) as llm:
        scores = [output.outputs.score for output in llm.score("tides", SHORT)]
        (probs,) = [output.outputs.probs for output in llm.classify("tides")]
        (cut,) = llm.score("tides", "the ferry")
    best = np.argsort(scores)[::-1].tolist()
    with serving(reranker, threads=1) as server:
        for path in ("/rerank", "/v1/rerank", "/v2/rerank"):
            body = {"query": "tides", "documents": [{"text": SHORT[0]}, *SHORT[1:]], "top_n": 2}
            assert server.http.post(path, json=body).json()["results"] == [
                {"index": i, "relevance_score": scores[i], "document": {"text": SHORT[i]}}
                for i in best[:2]
            ]
        body = {"query": "tides", "documents": [SHORT[1]], "max_tokens_per_doc": 2}
        (result,) = server.http.post("/v2/rerank", json=body).json()["results"]
        assert result["relevance_score"] == cut.outputs.score
        for names in (("text_1", "text_2"), ("queries", "documents")):
            reply = server.http.post("/score", json=dict(zip(names, ("tides", SHORT), strict=True)))
            assert [item["score"] for item in reply.json()["data"]] == scores
        (found,) = server.http.post("/classify", json={"input": "tides"}).json()["data"]
        assert found == {"index": 0, "label": "LABEL_0", "probs": probs, "num_classes": 1}
        assert "it is a classifier" in refusal(server, "/v1/embeddings", input="a")


def test_a_query_shares_steps_with_another_clients_index(server, monkeypatch):
    backend, steps = server._loaded.engine.backend, []
    submit = backend.submit

    def held(step):
        steps.append(step.tokens.lengths.tolist())
        if len(steps) == 1:  # until the query has arrived
            wait_until(lambda: not server._loaded.engine._inbox.empty())
        submit(step)

    monkeypatch.setattr(backend, "submit", held)
    with ThreadPoolExecutor() as pool:
        bulk = pool.submit(server.http.post, "/v1/embeddings", json={"input": [TEXTS[2]] * 100})
        wait_until(lambda: steps)
        query = server.http.post("/v1/embeddings", json={"input": TEXTS[1]})
    assert bulk.result().status_code == query.status_code == 200
    assert len(steps[1]) > 1
    assert query.json()["usage"]["prompt_tokens"] in steps[1]
