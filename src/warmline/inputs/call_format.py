"""How a model writes tool calls: the one description behind their parser, grammar and writer.

Markup may hold the placeholders of `markers`.
"""

import re
from dataclasses import astuple, dataclass

from warmline.inputs.markers import KEY, PLACEHOLDER, TAG, atoms, visible_atoms


@dataclass(frozen=True)
class JsonArguments:
    """A JSON object."""


@dataclass(frozen=True)
class JsonEnvelope:
    """A JSON object that holds the tool's name and its arguments. It is read in any key order."""

    opening: str = '{"name": "$NAME", "arguments": '
    closing: str = "}"

    @property
    def keys(self) -> list[str]:
        return re.findall(r'"(\w+)"\s*:', self.opening + self.closing)


@dataclass(frozen=True)
class TaggedArguments:
    """Each value between tags: a string as it is, and anything else as JSON."""

    string_opener: str
    value_opener: str  # if it is the same, only the schema tells "1" from 1
    closer: str
    separator: str = ""
    is_sorted: bool = False  # by key
    has_cdata: bool = False  # a string may be in an XML CDATA section

    @property
    def key_opener(self) -> str:
        return self.string_opener.partition(KEY)[0]


@dataclass(frozen=True)
class LiteralArguments:
    """Bare keys, each with a literal, as Python's keyword arguments are."""

    assignment: str = "="
    separator: str = ", "
    raw_quote: str = ""  # if strings go between two of these, unescaped, and all keys are bare
    is_sorted: bool = False


Arguments = JsonArguments | JsonEnvelope | TaggedArguments | LiteralArguments


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """Calls are: lead, opener, call, (separator, call)*, closer. Each is head, arguments, tail."""

    leads: tuple[str, ...] = ("",)  # between what comes before and the calls
    opener: str = ""
    other_openers: tuple[str, ...] = ()  # which models write, though their templates don't
    heads: tuple[str, ...] = ("",)  # the first is the one that templates write
    arguments: Arguments
    tail: str = ""
    separator: str | None = ""  # None if a reply holds only one call
    closer: str = ""

    @property
    def markups(self) -> tuple[str, ...]:
        inner = [field for field in astuple(self.arguments) if isinstance(field, str)]
        around = (self.opener, self.tail, self.separator or "", self.closer)
        return (*self.leads, *self.other_openers, *self.heads, *around, *inner)

    @property
    def openings(self) -> list[str]:
        """Each way to write the first call, up to its arguments."""
        openers = (self.opener, *self.other_openers)
        return [(opener + head).lstrip() for opener in openers for head in self.heads]

    @property
    def end_of_arguments(self) -> str:
        return "".join(visible_atoms(self.tail + self.closer)[:1])

    @property
    def ends_of_value(self) -> tuple[str, str]:
        """A value's closing tag counts only before another key or the call's end."""
        assert isinstance(self.arguments, TaggedArguments)
        closer, following = self.arguments.closer, self.arguments.key_opener
        return closer + self.arguments.separator + following, closer + self.end_of_arguments


def trigger_of(opening: str) -> str:
    """The start that sets a call apart from text. Without one, calls only begin an answer."""
    fixed = PLACEHOLDER.split(opening)[0]
    if fixed and TAG.fullmatch(first := atoms(fixed)[0]):
        return first
    return fixed if fixed.startswith("<") or len(fixed) > len("to=functions") else ""
