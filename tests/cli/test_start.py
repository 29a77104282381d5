"""What the command imports before it loads a model, which is much of a small model's start."""

import subprocess
import sys

from gguf_files import Contents

SLOW = {
    "asyncio",
    "PIL",
    "fastapi",
    "gguf",
    "huggingface_hub",
    "jinja2",
    "jsonschema",
    "rich",
    "torch",
    "yaml",
}


def test_generating_from_a_gguf_imports_nothing_slow_that_it_does_not_use(llama, tmp_path):
    model = Contents(llama).write(tmp_path / "model")
    command = (sys.executable, "-X", "importtime", "-m", "warmline", "generate", model, "Hi")
    done = subprocess.run(
        [*command, "--max-tokens", "1", "--dtype", "float32", "--threads", "1"],
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "numpy" in imported
    assert not imported & SLOW
