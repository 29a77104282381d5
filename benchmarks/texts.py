"""The texts that accuracy is measured on. None of them is in the calibration sample."""

from pathlib import Path

from models import MEDIUM
from warmline import LLM, SamplingParams
from workspace import once

QUESTIONS = (
    "Tell me a short story about a lighthouse keeper.",
    "Why did the Roman Republic fall?",
    "I have an interview tomorrow and I can't sleep. Any advice?",
    "How do vaccines work?",
    "Plan three days in Lisbon on a small budget.",
    "A train covers 180 km in 2.5 hours. What is its speed? Explain each step.",
    "Write a polite email asking my landlord to fix the heating.",
    "What are the arguments for and against a four-day week?",
    "Explain what a hash table is to a child.",
    "Write a poem about the first snow.",
    "What should I look for when buying a used bicycle?",
    "Summarise the plot of Macbeth.",
)


def standard_texts(workspace: Path, llamacpp_source: Path) -> dict[str, Path]:
    return {
        "documentation": llamacpp_source / "docs/build.md",
        "code": llamacpp_source / "gguf-py/gguf/gguf_reader.py",
        "chat": once(workspace / "chat.txt", _write_chat),
    }


def _write_chat(file: Path) -> None:
    """Model-written answers, the same on every machine."""
    with LLM(MEDIUM, dtype="bfloat16") as llm:
        answers = llm.chat(
            [[{"role": "user", "content": question}] for question in QUESTIONS],
            SamplingParams(max_tokens=300, temperature=0.8, seed=0),
        )
    turns = zip(QUESTIONS, answers, strict=True)
    file.write_text("\n\n".join(f"User: {q}\nAssistant: {a.outputs[0].text}" for q, a in turns))
