"""Collects the rules of a grammar in llguidance's Lark syntax."""

import re
from collections.abc import Callable, Iterable, Mapping

from warmline.chat.calls.writer import JSON_TYPES
from warmline.inputs.grammar import check_size, quote
from warmline.inputs.markers import ID, KEY, NAME, PLACEHOLDER, TYPE, visible_atoms

ANY = "/(?s:.*)/"
_KEY_LETTER = r"""[^\x00-\x20\s<>"'=:,(){}\[\]]"""
BARE_KEY = f"/{_KEY_LETTER}( ?{_KEY_LETTER}){{0,63}}/"
_GAP = r"/[ \t\r\n]*/"
_PLACEHOLDERS = {
    ID: "/[a-zA-Z0-9_-]{1,40}/",
    TYPE: f"/{'|'.join(name for name in JSON_TYPES.values() if name != 'string')}/",
}


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(options))})"


def flexible(markups: Iterable[str]) -> str:
    """A terminal for all that the parser would take for any of them."""
    return either(f" {_GAP} ".join(map(quote, visible_atoms(markup))) for markup in markups)


def without(body: str, inside: Iterable[str] = (), first: Iterable[str] = ()) -> str:
    """A terminal for what `body` matches, if it holds no markup of `inside` nor starts `first`."""
    banned = [f"{ANY} {flexible([markup])} {ANY}" for markup in inside]
    banned += [f"{_GAP} {flexible([markup])} {ANY}" for markup in first]
    return f"({body}) & ~{either(banned)}" if banned else body


class Rules:
    def __init__(self, special: Mapping[str, int]) -> None:
        """`special` has the ids of the markup's special tokens, which no text can match."""
        self.special = special
        tokens = map(re.escape, sorted(special, key=len, reverse=True))
        self._splitter = re.compile(
            f"({'|'.join([*map(re.escape, (NAME, KEY, ID, TYPE)), *tokens])})"
        )
        self._names: dict[str, str] = {}
        self._lines: list[str] = []
        self._characters = 0

    def lark(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def rule(self, body: str) -> str:
        return self.named(f"rule {body}", lambda: body)

    def terminal(self, body: str) -> str:
        return self.named(f"terminal {body}", lambda: body, prefix="T")

    def named(self, key: str, body: Callable[[], str], prefix: str = "r", option: str = "") -> str:
        """The name of the rule for `key`, which is known before its body, so that it may recur."""
        if key not in self._names:
            self._names[key] = f"{prefix}{len(self._names)}"
            self._lines.append(f"{self._names[key]}{option}: {body()}")
            self._characters += len(self._lines[-1])
            check_size(self._characters)
        return self._names[key]

    def parts(self, markup: str) -> list[str]:
        """Its special tokens, its placeholders, and the texts between them."""
        return [*filter(None, self._splitter.split(markup))]

    def spell(self, markup: str, word: str | None = None, any_word: str = BARE_KEY) -> str:
        """With `word` as its name or key. Adjacent texts are joined, since the lexer is greedy."""
        symbols, text = [], ""
        for part in self.parts(markup):
            if part in self.special:
                symbol = f"<[{self.special[part]}]>"
            elif part in (NAME, KEY) and word is not None:
                text += word
                continue
            elif PLACEHOLDER.fullmatch(part):
                symbol = _PLACEHOLDERS.get(part, any_word)
            else:
                text += part
                continue
            symbols += [quote(text), symbol] if text else [symbol]
            text = ""
        return " ".join([*symbols, quote(text)] if text else symbols) or '""'

    def until(self, body: str, closer: str) -> str:
        """The terminal `body`, then `closer`. Text is matched lazily; a special token ends it."""
        first, *rest = self.parts(closer)
        if first in self.special:
            return f"{self.terminal(body)} {self.spell(closer)}"
        lexeme = f"{self.terminal(body)} {quote(first)}"
        if rest:
            return f"{self.terminal(lexeme)} {self.spell(''.join(rest))}"
        return self.named(f"lazy {lexeme}", lambda: lexeme, option="[lazy]")
