"""Tokenizers rebuilt from GGUFs, against llama.cpp's vocabulary files, read where they lie."""

import pytest

from converter import LLAMA_CPP, needs_llama_cpp
from warmline.weights.sources.gguf.file import GGUFFile
from warmline.weights.sources.gguf.vocabulary import Vocabulary

pytestmark = needs_llama_cpp

SEPARATOR = "\n__ggml_vocab_test__\n"
NAMES = """deepseek-coder deepseek-llm gemma-4 gpt-2 llama-bpe llama-spm mpt phi-3 qwen2 qwen35
refact starcoder"""


@pytest.mark.parametrize("name", NAMES.split())
def test_token_ids_are_the_original_tokenizers(name):
    file = LLAMA_CPP / f"models/ggml-vocab-{name}.gguf"
    tokenizer = Vocabulary(GGUFFile(file).metadata).tokenizer()
    listed = file.with_suffix(".gguf.inp").read_bytes().decode()
    texts = listed.removesuffix(SEPARATOR).split(SEPARATOR)
    expected = file.with_suffix(".gguf.out").read_text().splitlines()
    assert len(texts) > 40
    for text, line in zip(texts, expected, strict=True):
        ids = tokenizer.encode(text, add_special_tokens=False)
        assert ids == [*map(int, line.split())], text
        assert tokenizer.decode(ids) == text
