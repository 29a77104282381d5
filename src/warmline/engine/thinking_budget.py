"""Ends a model's thought once it has used its budget, by forcing the closing markup's tokens."""

from warmline.inputs.detokenizer import Detokenizer
from warmline.inputs.tokenizer import Tokenizer

MAX_CONTINUATION_BYTES = 3  # of a character in UTF-8


class ThinkingBudget:
    """The place depends only on the reply's tokens, and so not on speculation or multi-step."""

    def __init__(self, tokens: int, text: Detokenizer, tokenizer: Tokenizer) -> None:
        self._budget, self._text, self._tokenizer = tokens, text, tokenizer
        self._forced: list[int] = []

    def free_tokens(self, generated: int) -> int | None:
        """How many tokens the next step may sample before this is asked again. None for any."""
        return None if self._text.splitter.is_in_answer else max(1, self._budget - generated)

    def forced_token(self, generated: int) -> int | None:
        """Ask once for each length of the reply that a step ends on."""
        splitter = self._text.splitter
        grace = MAX_CONTINUATION_BYTES if self._text.is_mid_character else 0
        if not self._forced and splitter.is_thinking and generated >= self._budget + grace:
            self._forced = self._tokenizer.encode_fragment(splitter.rest_of_closer)
        return self._forced.pop(0) if self._forced else None
