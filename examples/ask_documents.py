"""Answers questions about a folder of text files: retrieves by embedding, reranks, then chats.

Needs only Warmline. Usage: python examples/ask_documents.py FOLDER "QUESTION" ...
"""

import re
import sys
from pathlib import Path

import numpy as np

from warmline import LLM, SamplingParams

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
CHAT = "HuggingFaceTB/SmolLM2-360M-Instruct"
PASSAGE_WORDS, RETRIEVED, SHOWN = 100, 20, 3


def read_passages(folder: Path) -> list[tuple[Path, str]]:
    """Paragraphs, with long ones cut into pieces."""
    passages = []
    for file in sorted(f for f in folder.rglob("*") if f.suffix in (".md", ".rst", ".txt")):
        for paragraph in re.split(r"\n\s*\n", file.read_text("utf-8-sig")):
            words = paragraph.split()
            for start in range(0, len(words), PASSAGE_WORDS):
                passages.append((file, " ".join(words[start : start + PASSAGE_WORDS])))
    return passages


def embed(embedder: LLM, texts: list[str]) -> np.ndarray:
    outputs = embedder.embed(texts, truncate_prompt_tokens=-1)
    return np.array([output.outputs.embedding for output in outputs], np.float32)


def main(folder: Path, questions: list[str]) -> None:
    if not (passages := read_passages(folder)):
        sys.exit(f"{folder} has no .md, .rst or .txt files")
    with LLM(EMBEDDER) as embedder, LLM(RERANKER) as reranker, LLM(CHAT) as chat:
        index = embed(embedder, [text for _, text in passages])
        for question, vector in zip(questions, embed(embedder, questions), strict=True):
            near = [passages[i] for i in np.argsort(-(index @ vector))[:RETRIEVED]]
            scored = reranker.score(question, [text for _, text in near], truncate_prompt_tokens=-1)
            best = [near[i] for i in np.argsort([-each.outputs.score for each in scored])[:SHOWN]]

            context = "\n\n".join(text for _, text in best)
            prompt = f"{context}\n\nAnswer briefly, from the text above alone: {question}"
            params = SamplingParams(max_tokens=120, temperature=0)
            (reply,) = chat.chat([{"role": "user", "content": prompt}], params)
            sources = ", ".join(dict.fromkeys(str(file) for file, _ in best))
            print(f"{question}\n{reply.outputs[0].text}\nFrom: {sources}\n")


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), sys.argv[2:])
