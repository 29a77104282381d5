"""Any history is answered under the public chat templates in llama.cpp's checkout."""

import os
import random
from pathlib import Path

import pytest

from histories import left_out, random_chat

FOLDER = Path(os.environ.get("LLAMA_CPP", "/nonexistent"), "models/templates")
# For speech and translation; and one that needs chat_template_kwargs of its own.
LEFT_OUT = ("-tts", "-ASR", "translategemma", "firefunction")
TEMPLATES = [f for f in sorted(FOLDER.glob("*.jinja")) if not any(n in f.name for n in LEFT_OUT)]


@pytest.mark.parametrize("file", TEMPLATES, ids=lambda file: file.stem)
def test_every_message_is_shown(file):
    source = file.read_text()
    for seed in range(30):
        chat = random_chat(random.Random(seed))
        assert not left_out(source, chat), seed
