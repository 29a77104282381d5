"""Ollama's Go templates and their expected prompts, in the checkout that OLLAMA_SOURCE names."""

import os
from pathlib import Path

import pytest

from warmline.inputs.chat_template import ChatTemplate
from warmline.weights.sources.ollama.go_template import to_jinja

pytestmark = pytest.mark.skipif(
    "OLLAMA_SOURCE" not in os.environ, reason="set OLLAMA_SOURCE to a checkout of Ollama"
)

FOLDER = Path(os.environ.get("OLLAMA_SOURCE", "")) / "template"
CASES = sorted(FOLDER.glob("testdata/*.gotmpl/*"))
# What the expected prompts hold, in order. A case's name lists its roles.
SAID = {
    "system": ["You are a helpful assistant."],
    "user": ["Hello, how are you?", "I'd like to show off how chat templating works!"],
    "assistant": ["I'm doing great. How can I help you today?"],
}


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.parent.stem}-{case.name}")
def test_the_prompt_is_ollamas(case):
    said = {role: iter(texts) for role, texts in SAID.items()}
    messages = [{"role": role, "content": next(said[role])} for role in case.name.split("-")]
    template = ChatTemplate({"default": to_jinja((FOLDER / case.parent.name).read_text())}, {})
    # Ollama's own test drops a last space, which editors strip from the expected files.
    assert template.render(messages).removesuffix(" ") == case.read_text().removesuffix(" ")
