"""Turns a text, or a query and a document, into the tokens that a pooling model reads."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from warmline.errors import ContextLengthError
from warmline.inputs.chat_template import ChatTemplate
from warmline.inputs.tokenizer import MAX_CHARACTERS_PER_TOKEN, Tokenizer

BATCH_TEXTS = 64  # tokenized in one call

# The prompt that Qwen3-Reranker was trained on, which its first release has only in its README.
QWEN3_RERANKER_TEMPLATE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {{ messages[0].content if messages[2] is defined else "
    "'Given a web search query, retrieve relevant passages that answer the query' }}\n"
    "<Query>: {{ messages[-2].content }}\n<Document>: {{ messages[-1].content }}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>{{ '\\n\\n' }}"
)


class PoolingPrompt(NamedTuple):
    tokens: list[int]
    pooled_from: int = 0  # the first position that pooling includes
    second_segment: int | None = None  # the position from which a pair's token type is 1


class Limit(NamedTuple):
    tokens: int
    truncates: bool

    def clip(self, text: str) -> str:
        most = MAX_CHARACTERS_PER_TOKEN * self.tokens
        if len(text) > most and not self.truncates:
            raise self._too_long(f"it has {len(text):,} characters, and the model reads")
        return text[:most]

    def room(self, length: int, fixed: int) -> int:
        """For text, in a prompt of `length` tokens of which `fixed` can't be cut."""
        if length > self.tokens and not self.truncates:
            raise self._too_long(f"{length} tokens >")
        if length > self.tokens and fixed >= self.tokens:
            raise ContextLengthError(
                f"prompt is too long: the model's own {fixed} tokens leave no room for text in "
                f"{self.tokens}; raise truncate_prompt_tokens"
            )
        return self.tokens - fixed

    def _too_long(self, size: str) -> ContextLengthError:
        return ContextLengthError(
            f"prompt is too long: {size} {self.tokens} maximum. Split the text, or keep only its "
            "start with truncate_prompt_tokens=-1"
        )


class PlainPrompts:
    """Between the tokenizer's special tokens, as in `[CLS] query [SEP] document [SEP]`."""

    def __init__(self, tokenizer: Tokenizer, lowercase: bool, include_prompt: bool) -> None:
        self._tokenizer, self._lowercase = tokenizer, lowercase
        self._include_prompt = include_prompt

    def texts(self, texts: Sequence[str], prompt: str, limit: Limit) -> Iterator[PoolingPrompt]:
        (before, after), skipped = self._tokenizer.frame.single, 0
        if prompt and not self._include_prompt:
            skipped = len(before) + len(next(self._encoded([prompt], "", limit)))
        for ids in self._encoded(texts, prompt, limit):
            fixed = len(before) + len(after)
            tokens = before + ids[: limit.room(len(ids) + fixed, fixed)] + after
            yield PoolingPrompt(tokens, max(0, min(skipped, len(tokens) - 1)))

    def pairs(
        self, queries: Sequence[str], documents: Sequence[str], prompt: str, limit: Limit
    ) -> Iterator[PoolingPrompt]:
        frame, last_query, first = self._tokenizer.frame, None, []
        (before, between, after), fixed = frame.pair, sum(map(len, frame.pair))
        for query, second in zip(queries, self._encoded(documents, "", limit), strict=True):
            if query != last_query:
                last_query, first = query, next(self._encoded([query], prompt, limit))
            room = limit.room(len(first) + len(second) + fixed, fixed)
            kept = _longest_first(len(first), len(second), room)
            head = before + first[: kept[0]]
            start = None if frame.second_type is None else len(head) + frame.second_type
            yield PoolingPrompt(head + between + second[: kept[1]] + after, 0, start)

    def _encoded(self, texts: Sequence[str], prompt: str, limit: Limit) -> Iterator[list[int]]:
        """A text's fault is raised in its own turn, so that the caller can name it."""
        for start in range(0, len(texts), BATCH_TEXTS):
            batch = [prompt + text for text in texts[start : start + BATCH_TEXTS]]
            try:
                yield from self._encode(batch, limit)
            except ValueError:
                for text in batch:
                    yield from self._encode([text], limit)

    def _encode(self, texts: list[str], limit: Limit) -> list[list[int]]:
        texts = [*map(limit.clip, texts)]
        return self._tokenizer.encode_batch([*map(str.lower, texts)] if self._lowercase else texts)


class ChatPrompts:
    """Through a chat template, with sentence-transformers' roles. A prompt is a system message."""

    def __init__(
        self, tokenizer: Tokenizer, template: ChatTemplate, variables: Mapping[str, Any]
    ) -> None:
        self._tokenizer, self._template = tokenizer, template
        self._variables = {"add_generation_prompt": False, **variables}

    def texts(self, texts: Sequence[str], prompt: str, limit: Limit) -> Iterator[PoolingPrompt]:
        return (self._prompt({"user": text}, prompt, limit) for text in texts)

    def pairs(
        self, queries: Sequence[str], documents: Sequence[str], prompt: str, limit: Limit
    ) -> Iterator[PoolingPrompt]:
        for query, document in zip(queries, documents, strict=True):
            yield self._prompt({"query": query, "document": document}, prompt, limit)

    def _prompt(self, texts: dict[str, str], prompt: str, limit: Limit) -> PoolingPrompt:
        tokens = self._encode({role: limit.clip(text) for role, text in texts.items()}, prompt)
        if len(tokens) > limit.tokens:
            # The template's ending must stay, since the model answers at its last token.
            ends = [self._encode(dict.fromkeys(texts, text), prompt)[::-1] for text in ("a", "0")]
            ending = sum(takewhile(bool, map(operator.eq, *ends)))
            tokens = tokens[: limit.room(len(tokens), ending)] + tokens[len(tokens) - ending :]
        return PoolingPrompt(tokens)

    def _encode(self, texts: dict[str, str], prompt: str) -> list[int]:
        roles = {"system": prompt} | texts if prompt else texts
        messages = [{"role": role, "content": text} for role, text in roles.items()]
        text = self._template.render(messages, **self._variables)
        return self._tokenizer.encode(text, add_special_tokens=False)


def _longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """The lengths to keep, as transformers truncates a pair: the longer text gives way first."""
    shorter = min(first, second, room // 2)
    return (room - shorter, shorter) if first > second else (shorter, room - shorter)
