"""Each family's layout of a fill-in-the-middle prompt, as its model card gives it."""

import pytest
import tokenizers

from warmline.inputs.fim import FimFormat, SourceFile
from warmline.inputs.tokenizer import read_tokenizer

QWEN = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"]


@pytest.mark.parametrize(
    ("tokens", "files", "expected"),
    [
        (QWEN, [], "<|fim_prefix|>a<|fim_suffix|>c<|fim_middle|>"),
        (
            QWEN,
            [SourceFile("x.py", "x = 1\n")],
            "<|repo_name|>project\n<|file_sep|>x.py\nx = 1\n<|file_sep|>file\n"
            "<|fim_prefix|>a<|fim_suffix|>c<|fim_middle|>",
        ),
        (
            ["<fim_prefix>", "<fim_middle>", "<fim_suffix>"],
            [SourceFile("x.py", "x = 1")],
            "x = 1\n<fim_prefix>a<fim_suffix>c<fim_middle>",
        ),
        (["[PREFIX]", "[MIDDLE]", "[SUFFIX]"], [], "[SUFFIX]c[PREFIX]a"),
    ],
)
def test_layouts(llama, tmp_path, tokens, files, expected):
    library = tokenizers.Tokenizer.from_file(str(llama / "tokenizer.json"))
    library.add_special_tokens(tokens)
    library.save(str(tmp_path / "tokenizer.json"))
    tokenizer = read_tokenizer(tmp_path / "tokenizer.json", {})
    prompt = FimFormat(tokenizer, check_length=len).prompt("a", "c", files)
    assert prompt == library.encode(expected).ids
