"""Reads replies and walks their grammars, with no model."""

import json
from functools import cache

import llguidance

from warmline.chat.calls.scanner import Offer
from warmline.chat.calls.tool import Tool
from warmline.chat.reply import Reply
from warmline.inputs.grammar import grammar_source
from warmline.inputs.grammar_child import LIMITS
from warmline.inputs.named_formats import CALL_FORMATS
from warmline.inputs.thinking import ThinkingFormat

# By name. Of two versions of a format, the later has a "+".
FORMATS = {}
for named in CALL_FORMATS:
    FORMATS[named.names[0] + "+" * (named.names[0] in FORMATS)] = named.format

NO_THINKING = ThinkingFormat()
END = 256  # the stop token, after the bytes and before other special tokens


def offer_of(format, functions, **fields):
    return Offer(format, {function["name"]: Tool(function) for function in functions}, **fields)


def parsed(pieces, offer, thinking=NO_THINKING, finish_reason="stop"):
    """Each part's kind, or a call's name, with its text. The stream must add up to them."""
    reply, streamed = Reply(thinking, offer), {}
    for index, piece in enumerate(pieces, 1):
        for delta in reply.feed(piece, finish_reason if index == len(pieces) else None):
            assert delta.is_first == (delta.part not in streamed)
            streamed[delta.part] = streamed.get(delta.part, "") + delta.text
    assert list(streamed.values()) == [part.text for part in reply.parts]
    return [(part.name or part.kind, part.text) for part in reply.parts]


def parsed_at_every_split(text, *settings, **more):
    whole = parsed([text], *settings, **more)
    for pieces in (text, *((text[:at], text[at:]) for at in range(len(text)))):
        assert parsed(pieces, *settings, **more) == whole, pieces
    return whole


def decoded(parts):
    return [(k, text if k in ("text", "reasoning") else json.loads(text)) for k, text in parts]


@cache
def _vocabulary(special):
    class Vocabulary:
        tokens = (*(bytes([byte]) for byte in range(END)), b"<end>", *map(str.encode, special))
        special_token_ids, eos_token_id, bos_token_id = [*range(END, len(tokens))], END, None

        def __call__(self, text):
            return [*text.encode()]

    return Vocabulary.tokens, llguidance.LLTokenizer(llguidance.TokenizerWrapper(Vocabulary()))


def special_ids(tokens):
    return {token: id for id, token in enumerate(tokens, END + 1)}


class Walker:
    """A grammar over single bytes and some special tokens."""

    def __init__(self, grammar, special=()):
        self._tokens, vocabulary = _vocabulary(tuple(special))
        source = grammar_source(grammar)
        self._start = llguidance.LLMatcher(vocabulary, source, log_level=0, limits=LIMITS)
        assert not self._start.get_error()

    def encode(self, text):
        ids, rest = [], text.encode()
        while rest:
            special = range(END + 1, len(self._tokens))
            ids.append(next((id for id in special if rest.startswith(self._tokens[id])), rest[0]))
            rest = rest[len(self._tokens[ids[-1]]) :]
        return ids

    def allows(self, text):
        matcher, ids = self._start.deep_copy(), self.encode(text)
        return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()

    def sample(self, rng, phrases, closers, max_tokens=2000):
        """A text that it allows, made of `phrases` where they fit. None if it does not end.

        `closers` are those phrases that it prefers once it is long.
        """
        matcher, said, wanted = self._start.deep_copy(), [], []
        phrases, closers = ([*map(self.encode, filter(None, each))] for each in (phrases, closers))
        while len(said) < max_tokens:
            mask = int.from_bytes(matcher.compute_bitmask(), "little")
            assert not matcher.is_error(), (matcher.get_error(), said)
            if not (wanted and mask >> wanted[0] & 1):
                fitting = [phrase for phrase in phrases if mask >> phrase[0] & 1]
                allowed = [id for id in range(len(self._tokens)) if mask >> id & 1]
                fitting = [p for p in fitting if len(said) > 300 and p in closers] or fitting
                is_phrase = fitting and rng.random() < 0.9
                wanted = [*rng.choice(fitting)] if is_phrase else [rng.choice(allowed)]
            if (token := wanted.pop(0)) == END:
                return b"".join(said).decode()
            matcher.consume_token(token)
            said.append(self._tokens[token])
        return None
