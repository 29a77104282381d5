"""Fill-in-the-middle (FIM): the prompt that asks a code model for the text between two others."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from warmline.errors import InputError
from warmline.inputs.tokenizer import Tokenizer

# What each family writes before the prefix, the suffix and the middle.
_MARKERS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma, Granite 4
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # noqa: RUF001  DeepSeek
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
    ("[PREFIX]", "[SUFFIX]", "[MIDDLE]"),  # Mistral
)
_REPOSITORY = ("<|repo_name|>", "<repo_name>", "<reponame>")
_FILE_SEPARATOR = ("<|file_sep|>", "<file_sep>", "<|file_separator|>")
# An instruct model's own end token closes a chat turn, and a middle often ends with another.
_ENDS = ("<|endoftext|>", "<|end_of_text|>", "<|fim_pad|>", "<fim_pad>", "<fim-pad>", "▁<EOT>")


class SourceFile(NamedTuple):
    name: str
    text: str


class FimFormat:
    """Found from the vocabulary. `check_length` refuses a text that is too long to tokenize."""

    def __init__(self, tokenizer: Tokenizer, check_length: Callable[[str], None]) -> None:
        self._tokenizer, self._check_length = tokenizer, check_length
        names = next((names for names in _MARKERS if len(self._ids(names)) == len(names)), None)
        if not names:
            raise InputError(
                "this model can't fill in the middle: its vocabulary has no FIM tokens, such as "
                f"{_MARKERS[0][0]}; use a code model"
            )
        self._markers = self._ids(names)
        self._is_suffix_first = names[0] == "[PREFIX]"
        self._repository, self._separator = (
            self._ids(names)[:1] for names in (_REPOSITORY, _FILE_SEPARATOR)
        )
        self.stop_tokens = [*self._markers, *self._repository, *self._separator, *self._ids(_ENDS)]

    def prompt(self, prefix: str, suffix: str, files: Sequence[SourceFile] = ()) -> list[int]:
        """`files` are others of the project, for context."""
        self._check_length("".join((prefix, suffix, *(name + text for name, text in files))))
        before, after = self._encode(prefix), self._encode(suffix)
        context = self._context(files) if files else []
        before_prefix, before_suffix, before_middle = self._markers
        if self._is_suffix_first:  # and the middle follows the prefix with no marker
            body = [before_suffix, *after, before_prefix, *context, *before]
        else:
            body = [*context, before_prefix, *before, before_suffix, *after, before_middle]
        start = self._tokenizer.encode("")[:1]
        return (start if start == [self._tokenizer.bos_id] else []) + body

    def _context(self, files: Sequence[SourceFile]) -> list[int]:
        """In the repository-level layout of Qwen2.5-Coder, as far as the tokens for it exist."""
        tokens = [*self._repository, *self._encode("project\n")] if self._repository else []
        for name, text in files:
            head = f"{name}\n" if self._separator else ""
            tokens += [*self._separator, *self._encode(f"{head}{text.rstrip()}\n")]
        if self._separator:
            tokens += [*self._separator, *self._encode("file\n")]
        return tokens

    def _encode(self, text: str) -> list[int]:
        """Spells out special tokens, so that code which mentions one stays code."""
        tokenizer, plain = self._tokenizer, []
        special = tokenizer.special_ids | {*self.stop_tokens}
        for token in tokenizer.encode_fragment(text):
            if token in special:
                name = tokenizer.token_text(token)
                plain += tokenizer.encode_fragment(name[:2]) + tokenizer.encode_fragment(name[2:])
            else:
                plain.append(token)
        return plain

    def _ids(self, names: Sequence[str]) -> list[int]:
        return [id for id in map(self._tokenizer.id_of, names) if id is not None]
