"""Checks an installed wheel, with no downloads and none of the test tools: python smoke.py."""

import json
import os
import subprocess
import sys
import tempfile
from http.client import HTTPConnection
from importlib.resources import files
from pathlib import Path

import tokenizers

from warmline import LLM, SamplingParams, StructuredOutputsParams
from warmline.backends.native import _native
from warmline.inputs.calibration_text import DOCUMENT

CONFIG = {
    "model_type": "llama",
    "vocab_size": 400,
    "eos_token_id": 0,
    "hidden_size": 72,
    "intermediate_size": 150,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
HELLO = [{"role": "user", "content": "Hello"}]


def save_model(folder):
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([DOCUMENT], 400, 1, show_progress=False, special_tokens=["<end>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(CONFIG))
    (folder / "chat_template.jinja").write_text("{% for m in messages %}{{m.content}}{% endfor %}")


def load(folder, **options):
    return LLM(folder, load_format="dummy", state_dir=folder, disk_cache_bytes=0, **options)


def check_kernels(folder):
    def reply(instruction_set, **options):
        os.environ["WARMLINE_ISA"] = instruction_set
        params = SamplingParams(max_tokens=20, seed=0, logprobs=3, ignore_eos=True)
        with load(folder, **options) as llm:
            return llm.generate(DOCUMENT[:200], params)[0].outputs

    names = _native.instruction_sets()
    print("Instruction sets:", ", ".join(names))
    assert names != ["portable"], "no vector kernels were built, or this processor runs none"
    for dtype in ("int8", "int4", "bfloat16"):
        expected = reply("portable", dtype=dtype)
        for name in names[:-1]:
            assert reply(name, dtype=dtype) == expected, (name, dtype)
    assert reply(names[0], dtype=dtype, tensor_parallel_size=2, threads=1) == expected


def check_template_grammar_and_session(folder):
    params = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["yes", "no"]))
    with load(folder) as llm:
        llm.session("kept").send("Hello", params)
    with load(folder) as llm:
        assert llm.session("kept").messages[-1]["content"] in ("yes", "no")


def check_server(folder):
    script = Path(sys.executable).with_name("warmline")
    flags = ("--load-format", "dummy", "--state-dir", folder, "--port", "0")
    body = json.dumps({"messages": HELLO, "max_tokens": 4})
    assets = [("GET", path) for path in ("/", "/page/chat.js", "/page/style.css")]
    with subprocess.Popen((script, "serve", folder, *flags), stderr=subprocess.PIPE) as server:
        try:
            port = next(line for line in server.stderr if b"Serving" in line).split(b":")[-1]
            connection = HTTPConnection("127.0.0.1", int(port), timeout=60)
            for request in (*assets, ("POST", "/v1/chat/completions", body)):
                connection.request(*request)
                response = connection.getresponse()
                assert response.read() and response.status == 200, request
        finally:
            server.kill()


if __name__ == "__main__":
    for name in ("py.typed", "backends/native/_native.pyi"):
        assert files("warmline").joinpath(name).is_file(), name
    with tempfile.TemporaryDirectory() as name:
        save_model(Path(name))
        for check in (check_kernels, check_template_grammar_and_session, check_server):
            check(Path(name))
    print("The wheel works.")
