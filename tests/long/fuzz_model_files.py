"""Coverage-guided fuzzing of the parsers of model files: each must give a result or a LoadError.

Needs `pip install atheris`. Name a parser, `header` or `template`. The rest are libFuzzer's flags:

    python tests/long/fuzz_model_files.py header -max_total_time=60
"""

import struct
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["warmline.weights.sources"]):
    from warmline.errors import LoadError
    from warmline.weights.sources.gguf.file import GGUFFile
    from warmline.weights.sources.gguf.vocabulary import Vocabulary
    from warmline.weights.sources.ollama.go_template import to_jinja


def string(text):
    return struct.pack("<Q", len(text)) + text


def small_gguf():
    def strings(*items):
        return struct.pack("<IIQ", 9, 8, len(items)) + b"".join(map(string, items))

    keys = {
        b"model": struct.pack("<I", 8) + string(b"gpt2"),
        b"pre": struct.pack("<I", 8) + string(b"gpt-2"),
        b"tokens": strings(b"a", b"b", b"ab", b"<s>"),
        b"merges": strings(b"a b"),
        b"token_type": struct.pack("<IIQ4i", 9, 5, 4, 1, 1, 1, 3),
        b"scores": struct.pack("<IIQ4f", 9, 6, 4, 0, 0, -1, 0),
        b"bos_token_id": struct.pack("<II", 4, 3),
    }
    pairs = b"".join(string(b"tokenizer.ggml." + key) + value for key, value in keys.items())
    tensor = string(b"t") + struct.pack("<IQQIQ", 2, 32, 2, 8, 0)
    return b"GGUF" + struct.pack("<IQQ", 3, 1, len(keys)) + pairs + tensor + bytes(100)


def header(data):
    (path := Path(scratch.name) / "model.gguf").unlink(missing_ok=True)
    path.write_bytes(data)
    with suppress(LoadError):
        vocabulary = Vocabulary(GGUFFile(path).metadata)
        if (tokenizer := vocabulary.tokenizer()).is_present:
            tokenizer.decode(tokenizer.encode("ab <s> c") + vocabulary.end_tokens())


def template(data):
    with suppress(LoadError):
        to_jinja(data.decode(errors="replace"))


GO = b"""{{- range $i, $m := .Messages }}{{ if and (eq .Role "user") (lt $i 2) }}{{ continue }}
{{ else if not .Content }}{{ $m = printf "%s" (index $.Tools 0).Name }}{{/* */}}
{{ else }}{{ slice `a` 1 | len }}{{ end }}{{ end -}}"""

if __name__ == "__main__":
    _, name, *flags = sys.argv
    parser, seed = {"header": (header, small_gguf()), "template": (template, GO)}[name]
    scratch = tempfile.TemporaryDirectory()
    (corpus := Path(scratch.name) / "corpus").mkdir()
    (corpus / "seed").write_bytes(seed)
    atheris.Setup([name, str(corpus), "-timeout=5", "-rss_limit_mb=1024", *flags], parser)
    atheris.Fuzz()
