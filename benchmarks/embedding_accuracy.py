"""How far the default precision is from float32, and float32 from sentence-transformers.

Needs sentence-transformers. Usage: python benchmarks/embedding_accuracy.py [MODEL]...
"""

import sys

import numpy as np
from sentence_transformers import CrossEncoder, SentenceTransformer

from embedding_texts import OTHERS, code, retrieval
from embeddings import cosines
from report import print_row
from warmline import LLM, PoolingParams

EMBEDDERS = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "intfloat/e5-small-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
)
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
QUERIES, PASSAGES = retrieval(100, 300)
# The last is too long for any of the models, and is truncated.
VARIED = [*OTHERS, *code(6), *PASSAGES[:4], " ".join(PASSAGES[:30])]


def embed(model: str, dtype: str, texts: list[str]) -> np.ndarray:
    with LLM(model, dtype=dtype) as llm:
        outputs = llm.embed(texts, truncate_prompt_tokens=-1)
    return np.array([output.outputs.embedding for output in outputs])


def same_top_ten(a: np.ndarray, b: np.ndarray) -> float:
    """The share of each query's ten best by one matrix of scores that are so by the other."""
    tops = zip(*(np.argsort(-scores)[:, :10] for scores in (a, b)), strict=True)
    return float(np.mean([np.isin(ours, theirs) for ours, theirs in tops]))


def similarities(vectors: np.ndarray) -> np.ndarray:
    unit = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    return unit[: len(QUERIES)] @ unit[len(QUERIES) :][: len(PASSAGES)].T


def check_embedder(model: str) -> None:
    texts = [*QUERIES, *PASSAGES, *VARIED]
    exact, default = (embed(model, dtype, texts) for dtype in ("float32", "auto"))
    theirs = SentenceTransformer(model, device="cpu").encode(VARIED, batch_size=1)
    found = cosines(exact, default)
    print_row(
        model,
        f"{np.abs(exact[-len(VARIED) :] - theirs).max():.1e}",
        f"cosine {found.min():.5f} at least, {found.mean():.5f} on average",
        f"{same_top_ten(similarities(exact), similarities(default)):.1%}",
    )


def check_reranker(model: str) -> None:
    scores = []
    for dtype in ("float32", "auto"):
        with LLM(model, dtype=dtype) as llm:
            outputs = [llm.score(q, VARIED, truncate_prompt_tokens=-1) for q in QUERIES[:10]]
        scores.append(np.array([[output.outputs.score for output in row] for row in outputs]))
    pairs = [(QUERIES[0], text) for text in VARIED]
    theirs = CrossEncoder(model, device="cpu").predict(pairs, batch_size=2)
    print_row(
        model,
        f"{np.abs(scores[0][0] - theirs).max():.1e}",
        f"logits within {np.abs(scores[0] - scores[1]).max():.3f}",
        f"{same_top_ten(*scores):.1%}",
    )


def check_classifier(model: str) -> None:
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    logits, raw = [], PoolingParams(use_activation=False, truncate_prompt_tokens=-1)
    for dtype in ("float32", "auto"):
        with LLM(model, dtype=dtype) as llm:
            logits.append(np.array([output.outputs.probs for output in llm.classify(VARIED, raw)]))
    tokenizer = AutoTokenizer.from_pretrained(model)
    reference = AutoModelForSequenceClassification.from_pretrained(model)
    with torch.no_grad():
        inputs = (tokenizer(text, truncation=True, return_tensors="pt") for text in VARIED)
        theirs = np.concatenate([reference(each.input_ids).logits for each in inputs])
    agreement = np.mean(logits[0].argmax(1) == logits[1].argmax(1))
    print_row(
        model,
        f"{np.abs(logits[0] - theirs).max():.1e}",
        f"logits within {np.abs(logits[0] - logits[1]).max():.3f}",
        f"the same label for {agreement:.0%}",
    )


if __name__ == "__main__":
    print_row("Model", "float32's error", "By default", "Same top ten", is_header=True)
    for name in sys.argv[1:] or (*EMBEDDERS, RERANKER, CLASSIFIER):
        {RERANKER: check_reranker, CLASSIFIER: check_classifier}.get(name, check_embedder)(name)
