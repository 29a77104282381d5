"""Constrains a reply to a grammar, through llguidance."""

import json
import re
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import llguidance

from warmline.errors import InputError
from warmline.inputs.grammar_child import LIMITS
from warmline.inputs.schema import Schema, for_grammars
from warmline.inputs.tokenizer import Tokenizer
from warmline.sampling_params import StructuredOutputsParams
from warmline.system.sandbox import OverLimit, Sandbox, SandboxError

MAX_GRAMMAR_CHARACTERS = 256 * 1024
GBNF_SECONDS, COMPILE_SECONDS = 0.2, 0.7
# Token masks are computed between steps, so a slow one stalls the batch. Most take under 1 ms.
MASK_SECONDS, MASK_SECONDS_PER_TOKEN = 0.25, 0.02
KEPT_GRAMMARS = 16  # compiled, for each model: an agent sends the same tools with every turn

_SANDBOX = Sandbox(Path(__file__).with_name("grammar_child.py"))

# Turns off fast-forward tokens: llguidance would spell out all forced text, which may be endless.
_NO_LOOKING_AHEAD = '%llguidance {"no_forcing": true}\n'

# With free whitespace, a model can write spaces until its cap.
_JSON_STYLE = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "json_allow_general_unicode_escapes": True,
}

# Says what is wrong with a finished answer, or nothing.
AnswerCheck = Callable[[str], str]


class SchemaHint(StructuredOutputsParams):
    """A schema sent with `strict: false`. It guides the reply, which is not checked afterwards."""


@dataclass(frozen=True)
class Grammar:
    """In llguidance's Lark syntax. `parts` are named grammars, which it refers to as @name."""

    lark: str
    parts: tuple[tuple[str, str], ...] = ()
    check: AnswerCheck | None = None  # for what no grammar can hold

    @classmethod
    def of(cls, wanted: StructuredOutputsParams | None) -> "Grammar | None":
        if wanted is None:
            return None
        check_size(len(wanted.grammar or wanted.regex or "") + sum(map(len, wanted.choice or ())))

        try:
            if wanted.regex is not None:
                return cls(f"start: /{llguidance.regex_to_lark(wanted.regex)}/")
            if wanted.choice is not None:
                # As one terminal, since the parser's alternatives are limited.
                return cls("start: CHOICE\nCHOICE: " + " | ".join(map(quote, wanted.choice)))
            if wanted.grammar is not None:
                return cls(_as_lark(wanted.grammar))
            if wanted.json is None:
                return cls(f"start: {json_rule({'type': 'object'})}")
            schema = Schema.of(
                json.loads(wanted.json) if isinstance(wanted.json, str) else wanted.json
            )
            check_size(len(schema.source))
            (relaxed,) = for_grammars([schema])
            lark = f"start: {json_rule(relaxed.schema)}"
            if relaxed.is_exact or isinstance(wanted, SchemaHint):
                return cls(lark)
            Schema.prepare_checks()
            return cls(lark, check=schema.problem_with)
        except InputError:
            raise
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(f"structured_outputs can't be read: {error}") from error


def grammar_source(grammar: Grammar) -> str:
    """As llguidance takes it."""
    parts = [("start", grammar.lark), *grammar.parts]
    check_size(sum(len(lark) for _, lark in parts))
    named = [{"name": n, "lark_grammar": f"{lark}\n{_NO_LOOKING_AHEAD}"} for n, lark in parts]
    return json.dumps({"grammars": named})


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def json_rule(schema: dict[str, Any]) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': _JSON_STYLE})}"


def check_size(characters: int) -> None:
    if characters > MAX_GRAMMAR_CHARACTERS:
        raise InputError(
            f"the schema or grammar has {characters:,} characters; "
            f"the limit is {MAX_GRAMMAR_CHARACTERS:,}"
        )


def _try(function: str, seconds: float, *arguments: str) -> str:
    try:
        return _SANDBOX.call(function, seconds, *arguments)
    except SandboxError as error:
        raise InputError(f"the grammar can't be read: {error!s:.600}") from None
    except OverLimit:
        raise InputError(
            "the schema or grammar takes too much time or memory to compile; "
            "make it smaller, or less deeply nested"
        ) from None


@lru_cache(maxsize=64)
def _as_lark(grammar: str) -> str:
    return _try("as_lark", GBNF_SECONDS, grammar)


@lru_cache(maxsize=64)
def _check_cost(source: str, outline: str) -> None:
    if problem := _try("problem_with", COMPILE_SECONDS, source, outline):
        # After the cause, llguidance quotes the source, which for a schema is one long line.
        cause = re.split(r"\n +\d+ \|", problem)[0] if "JSON schema" in problem else problem
        raise InputError(f"the grammar can't be read: {cause:.600}")


class Constraint:
    """Follows one reply. After each token, it says which may come next."""

    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher, self._seconds_left = matcher, MASK_SECONDS
        self._check()

    def mask(self) -> bytes:
        """A bit for each token that may come next, the lowest first."""
        with self._charged():
            mask = self._matcher.compute_bitmask()
        self._seconds_left = min(self._seconds_left + MASK_SECONDS_PER_TOKEN, MASK_SECONDS)
        return mask

    def preview(self, draft: list[int]) -> list[bytes]:
        """The mask after each token, up to the first that breaks the grammar or ends it."""
        # A copy, since some grammars can't be rolled back, and a draft may pass a parser's limit.
        matcher, masks = self._matcher.deep_copy(), []
        deadline = time.thread_time() + MASK_SECONDS_PER_TOKEN
        for token in draft:
            if time.thread_time() > deadline:
                break
            if not matcher.try_consume_tokens([token]) or matcher.is_stopped():
                break
            mask = matcher.compute_bitmask()
            if matcher.is_error():
                break
            masks.append(mask)
        return masks

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy())

    def advance(self, token: int) -> bool:
        """Returns whether the reply is now complete."""
        with self._charged():
            self._matcher.consume_token(token)
        return self._matcher.is_stopped()

    @contextmanager
    def _charged(self) -> Iterator[None]:
        started = time.thread_time()
        yield
        self._check()
        self._seconds_left -= time.thread_time() - started
        if self._seconds_left < 0:
            raise InputError("the grammar is too slow to follow; make it less ambiguous")

    def _check(self) -> None:
        if self._matcher.get_error().startswith("NoExtensionBias"):
            raise InputError("the grammar allows no next token; can every rule come to an end?")
        if self._matcher.is_error():
            raise InputError(f"the grammar can't be followed: {self._matcher.get_error():.600}")


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, vocabulary: int, eos_tokens: Collection[int]) -> None:
        self._tokenizer, self._vocabulary = tokenizer, vocabulary
        self._eos_tokens = sorted(eos_tokens)
        self._compiled = lru_cache(KEPT_GRAMMARS)(self._compile)

    def compile(self, grammar: Grammar) -> Constraint:
        return self._compiled(grammar_source(grammar)).copy()

    def _compile(self, source: str) -> Constraint:
        _check_cost(source, self._outline)
        return Constraint(llguidance.LLMatcher(self._tokens, source, log_level=0, limits=LIMITS))

    @cached_property
    def _words(self) -> "_Vocabulary":
        if not self._eos_tokens:
            raise InputError("structured output needs a model with an end-of-text token")
        return _Vocabulary(self._tokenizer, self._vocabulary, self._eos_tokens)

    @cached_property
    def _outline(self) -> str:
        """Enough of the vocabulary for a trial: its size, special tokens and single bytes."""
        tokens, special = self._words.tokens, self._words.special_token_ids
        kept = [*special, *(id for id, token in enumerate(tokens) if len(token) == 1)]
        spelled = [(id, tokens[id].hex()) for id in kept]
        return json.dumps((len(tokens), spelled, special, self._words.eos_token_id))

    @cached_property
    def _tokens(self) -> llguidance.LLTokenizer:
        return llguidance.LLTokenizer(
            llguidance.TokenizerWrapper(self._words), eos_token=self._eos_tokens
        )


class _Vocabulary:
    """In the shape that llguidance reads, so that it sees the bytes that replies are made of."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, eos_tokens: list[int]) -> None:
        self._tokenizer = tokenizer
        self.tokens = [tokenizer.token_bytes(id) for id in range(size)]
        self.special_token_ids = [id for id in {*tokenizer.special_ids, *eos_tokens} if id < size]
        self.eos_token_id = eos_tokens[0]

    def __call__(self, text: str) -> list[int]:
        return self._tokenizer.encode_fragment(text)
