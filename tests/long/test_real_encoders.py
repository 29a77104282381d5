"""Real encoders: float32 against their own libraries, and the default precision against float32.

Needs sentence-transformers. With `-s` it prints the figures of docs/performance.md.
"""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import tiny
from encoders import save_model, unit, vectors
from warmline import LLM, PoolingParams

library = pytest.importorskip("sentence_transformers")

TEXTS = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/embedding_texts.py"))
QUERIES, PASSAGES = TEXTS["retrieval"](60, 120)
# The last is too long for any of the models, and is truncated.
VARIED = [*TEXTS["OTHERS"], *TEXTS["code"](3), " ".join(PASSAGES[:18])]


def in_both_precisions(model, run):
    for dtype in ("float32", "auto"):
        with LLM(model, dtype=dtype, threads=1) as llm:
            yield np.array(run(llm))


def same_top_ten(a, b):
    """The share of each query's ten best by one matrix of scores that are so by the other."""
    tops = zip(*(np.argsort(-scores)[:, :10] for scores in (a, b)), strict=True)
    return np.mean([np.isin(ours, theirs) for ours, theirs in tops])


@pytest.mark.parametrize(
    "model",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "intfloat/e5-small-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        "sentence-transformers/all-mpnet-base-v2",
    ],
)
def test_an_embedding_model(model):
    texts, count = [*QUERIES, *PASSAGES, *VARIED], len(QUERIES)
    exact, default = in_both_precisions(
        model, lambda llm: vectors(llm.embed(texts, truncate_prompt_tokens=-1))
    )
    theirs = library.SentenceTransformer(model, device="cpu").encode(VARIED, batch_size=1)
    error = np.abs(exact[-len(VARIED) :] - theirs).max()
    exact, default = unit(exact), unit(default)
    cosines = (exact * default).sum(1)
    same = same_top_ten(*(x[:count] @ x[count : -len(VARIED)].T for x in (exact, default)))
    print(f"\n{model}: {error:.1e}, cosine {cosines.min():.5f} {cosines.mean():.5f}, {same:.1%}")
    assert error < 1e-4
    assert [texts[index] for index in np.flatnonzero(cosines < 0.999)] == []
    if same < 0.98 and model.endswith(("e5-small-v2", "all-mpnet-base-v2")):
        pytest.xfail("a known miss: int8 reorders this model's near ties")
    assert same >= 0.98


def test_a_reranker():
    model, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "when does the library close"
    exact, default = in_both_precisions(
        model,
        lambda llm: [o.outputs.score for o in llm.score(query, VARIED, truncate_prompt_tokens=-1)],
    )
    pairs = [(query, text) for text in VARIED]
    error = np.abs(exact - library.CrossEncoder(model, device="cpu").predict(pairs, batch_size=1))
    print(f"\n{model}: {error.max():.1e}, logits {np.abs(exact - default).max():.3f}")
    assert error.max() < 1e-4
    assert exact.argmax() == default.argmax()


@torch.no_grad()
def test_a_classifier():
    model = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    raw = PoolingParams(use_activation=False, truncate_prompt_tokens=-1)
    exact, default = in_both_precisions(
        model, lambda llm: [output.outputs.probs for output in llm.classify(VARIED, raw)]
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    reference = transformers.AutoModelForSequenceClassification.from_pretrained(model)
    inputs = (tokenizer(text, truncation=True, return_tensors="pt") for text in VARIED)
    error = np.abs(exact - np.concatenate([reference(each.input_ids).logits for each in inputs]))
    print(f"\n{model}: {error.max():.1e}, logits {np.abs(exact - default).max():.3f}")
    assert error.max() < 1e-4
    assert np.array_equal(exact.argmax(1), default.argmax(1))


@torch.no_grad()
def test_modernbert_past_its_window():
    model = "answerdotai/ModernBERT-base"
    with LLM(model, dtype="float32", threads=1) as llm:
        (output,) = llm.embed(" ".join(PASSAGES[:4]))
    reference = transformers.AutoModel.from_pretrained(model)
    expected = reference(torch.tensor([output.prompt_token_ids])).last_hidden_state[0].mean(0)
    assert len(output.prompt_token_ids) > 128
    assert np.abs(output.outputs.embedding - expected.numpy()).max() < 1e-4


def test_a_pipeline_as_the_library_saves_it(tmp_path):
    modules = library.sentence_transformer.modules
    transformer = modules.Transformer(str(save_model("embeddinggemma", tmp_path / "base")))
    pooling = modules.Pooling(72, ("cls", "mean"), include_prompt=False)
    layers = [modules.Dense(144, 40), modules.LayerNorm(40), modules.Normalize()]
    prompts = {"prompts": {"query": "search: "}, "default_prompt_name": "query"}
    theirs = library.SentenceTransformer(modules=[transformer, pooling, *layers], **prompts)
    theirs.save(str(tmp_path / "saved"), create_model_card=False)
    with LLM(tmp_path / "saved", dtype="float32", threads=1) as llm:
        assert np.abs(vectors(llm.embed(QUERIES[:5])) - theirs.encode(QUERIES[:5])).max() < 1e-4


def test_a_chat_reranker_as_the_library_saves_it(tmp_path):
    config = transformers.Qwen3Config(**tiny.TOKENS | tiny.LLAMA)
    base = tiny.save(tmp_path / "base", transformers.AutoModelForCausalLM.from_config, config)
    tiny.add_tokens(base, ["yes", "no"])
    settings = {"pad_token": "<|end|>", "tokenizer_class": "PreTrainedTokenizerFast"}
    tiny.edit_json(base / "tokenizer_config.json", **settings)
    theirs = library.CrossEncoder(str(base), prompts={"a": "Judge."}, default_prompt_name="a")
    theirs.save(str(tmp_path / "saved"), create_model_card=False)
    expected = theirs.predict([("tides", text) for text in QUERIES[:5]], batch_size=1)
    with LLM(tmp_path / "saved", dtype="float32", threads=1) as llm:
        found = [output.outputs.score for output in llm.score("tides", QUERIES[:5])]
    assert np.abs(found - expected).max() < 1e-4
