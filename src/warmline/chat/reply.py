"""Reads a reply as it streams, and parts it into reasoning, text and tool calls."""

import json
import secrets
import string
from collections.abc import Generator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from warmline.chat.formats.format import JSON_HEAD, ToolFormat
from warmline.chat.reasoning import Reasoning
from warmline.inputs.model_json import read_model_json

MAX_HEAD = 512  # characters between a call's opener and its arguments
_CALL_KEYS = {"name", "arguments", "parameters", "type", "id"}

Kind = Literal["reasoning", "text", "call"]
# Suspends whenever it needs more of the reply.
Reading = Generator[None, None, None]


@dataclass(eq=False)
class Part:
    """A stretch of reasoning or text, or one call, whose text is its arguments."""

    kind: Kind
    name: str = ""
    id: str = ""
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Delta(NamedTuple):
    part: Part
    text: str
    is_first: bool


class Reply:
    """The parts are the same however the text is cut up. Space between parts is dropped."""

    def __init__(
        self,
        reasoning: Reasoning,
        tools: ToolFormat | None,
        functions: Mapping[str, Mapping[str, Any]],
        is_parallel: bool = True,
    ) -> None:
        """A call of anything but `functions` stays text. Unless `is_parallel`, only one is kept."""
        self.parts: list[Part] = []
        self._tools, self._functions, self._is_parallel = tools, functions, is_parallel
        self._is_surplus = False  # of the call being read
        self._buffer = ""
        self._has_ended = False
        self._deltas: list[Delta] = []
        self._reader = self._read(reasoning)

    def feed(self, text: str, final: bool) -> list[Delta]:
        self._buffer += text
        self._has_ended = final
        next(self._reader, None)
        deltas, self._deltas = self._deltas, []
        return deltas

    def joined(self, kind: Kind) -> str:
        return "".join(part.text for part in self.parts if part.kind == kind)

    @property
    def calls(self) -> list[Part]:
        return [part for part in self.parts if part.kind == "call"]

    def message(self) -> dict[str, Any]:
        """In OpenAI's shape."""
        message: dict[str, Any] = {"role": "assistant", "content": self.joined("text")}
        if reasoning := self.joined("reasoning"):
            message["reasoning_content"] = reasoning
        if self.calls:
            message["tool_calls"] = [
                {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.text}}
                for c in self.calls
            ]
        return message

    def _read(self, reasoning: Reasoning) -> Reading:
        is_opened = reasoning.state == "maybe" and (yield from self._skip(reasoning.opener))
        if is_opened:
            yield from self._skip(reasoning.label)
        if is_opened or reasoning.state == "begun":
            yield from self._skip_space()
            yield from self._copy_until(reasoning.closer, "reasoning")
            yield from self._skip_space()
        tools = self._tools
        if tools and tools.opener_is_optional and (yield from self._comes_next("{")):
            yield from self._read_calls(tools, opened_by="")
        while (yield from self._copy_until(tools.opener if tools else "", "text")):
            assert tools
            yield from self._read_calls(tools, opened_by=tools.opener)

    def _read_calls(self, tools: ToolFormat, opened_by: str) -> Reading:
        """What turns out not to be a call is left as text."""
        if not (yield from self._read_call(tools, is_announced=bool(opened_by))):
            self._add("text", opened_by)
            return
        while (yield from self._skip(",")) or (yield from self._skip(";")):
            if not (yield from self._read_call(tools, is_announced=True)):
                break
        yield from self._skip("]")
        if tools.closer:
            yield from self._skip(tools.closer)
        yield from self._skip_space()

    def _read_call(self, tools: ToolFormat, is_announced: bool) -> Generator[None, None, bool]:
        whole = _JsonScanner()
        while not (head := tools.head.match(self._buffer, 0, MAX_HEAD)):
            # With its keys in another order, or no arguments, a call is read once it is whole.
            start = len(self._buffer) - len(self._buffer.lstrip("[ \t\r\n"))
            if self._buffer.startswith("{", start, MAX_HEAD):
                if end := whole.scan(self._buffer, max(start, whole.position)):
                    return self._take_whole_call(start, end, is_announced)
            elif len(self._buffer) >= MAX_HEAD:
                return False
            if self._has_ended:
                return False
            yield

        if head["name"] not in self._functions:
            return False
        self._begin_call(head["name"])
        self._buffer = self._buffer[head.end() :]
        if tools.convert:
            searched = 0
            while (at := self._buffer.find(tools.closer, searched)) < 0 and not self._has_ended:
                searched = max(0, len(self._buffer) - len(tools.closer))
                yield
            text, self._buffer = (
                (self._buffer, "") if at < 0 else (self._buffer[:at], self._buffer[at:])
            )
            converted = tools.convert(text, self._functions[head["name"]].get("parameters"))
            self._add("call", json.dumps(converted, ensure_ascii=False))
            return True
        arguments = _JsonScanner(breaks_at=tools.closer[:1])
        while (end := arguments.scan(self._buffer, 0)) is None and not self._has_ended:
            self._move(len(self._buffer), "call")
            yield
        self._move(len(self._buffer) if end is None else end, "call")
        if tools.head is JSON_HEAD:
            yield from self._skip_rest_of_call()
        return True

    def _skip_rest_of_call(self) -> Reading:
        """Any keys after the arguments, such as Mistral's `id`, and the closing brace."""
        if not (yield from self._comes_next(",")):
            yield from self._skip("}")
            return
        rest = _JsonScanner(depth=1)
        while not (end := rest.scan(self._buffer, rest.position)) and not self._has_ended:
            yield
        self._buffer = self._buffer[end or 0 :]

    def _take_whole_call(self, start: int, end: int, is_announced: bool) -> bool:
        try:
            call = read_model_json(self._buffer[start:end])
        except ValueError:
            return False
        # With no opener and no arguments, it is more likely an answer that has a name in it.
        is_call = is_announced or call.keys() & {"arguments", "parameters"}
        if not (is_call and str(call.get("name")) in self._functions and call.keys() <= _CALL_KEYS):
            return False
        arguments = call.get("arguments") or call.get("parameters") or {}
        if not isinstance(arguments, dict | str):
            return False
        self._begin_call(str(call["name"]))
        self._add("call", arguments if isinstance(arguments, str) else json.dumps(arguments))
        self._buffer = self._buffer[end:]
        return True

    def _copy_until(self, marker: str, kind: Kind) -> Generator[None, None, bool]:
        """Returns whether the marker came before the reply's end. An empty one never does."""
        while not marker or (at := self._buffer.find(marker)) < 0:
            if self._has_ended:
                self._move(len(self._buffer), kind)
                return False
            # Hold back what may be the marker's start, and the space before it.
            begun = (n for n in range(len(marker), 0, -1) if self._buffer.endswith(marker[:n]))
            settled = self._buffer[: len(self._buffer) - next(begun, 0)]
            self._move(len(settled.rstrip() if marker else settled), kind)
            yield
        self._add(kind, self._buffer[:at].rstrip())
        self._buffer = self._buffer[at + len(marker) :]
        return True

    def _comes_next(self, marker: str) -> Generator[None, None, bool]:
        while not (rest := self._buffer.lstrip()).startswith(marker):
            if self._has_ended or not marker.startswith(rest):
                return False
            yield
        return True

    def _skip(self, marker: str) -> Generator[None, None, bool]:
        if found := (yield from self._comes_next(marker)):
            self._buffer = self._buffer.lstrip().removeprefix(marker)
        return found

    def _skip_space(self) -> Reading:
        while not self._buffer.strip() and not self._has_ended:
            yield
        self._buffer = self._buffer.lstrip()

    def _begin_call(self, name: str) -> None:
        self._is_surplus = bool(self.calls) and not self._is_parallel
        if self._is_surplus:
            return
        # Mistral's templates accept only ids of nine letters and digits.
        id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
        self.parts.append(Part("call", name, id))
        self._deltas.append(Delta(self.parts[-1], "", is_first=True))

    def _move(self, length: int, kind: Kind) -> None:
        self._add(kind, self._buffer[:length])
        self._buffer = self._buffer[length:]

    def _add(self, kind: Kind, text: str) -> None:
        if not text or (kind == "call" and self._is_surplus):
            return
        is_first = not self.parts or self.parts[-1].kind != kind
        if is_first:
            self.parts.append(Part(kind))
        self.parts[-1].pieces.append(text)
        self._deltas.append(Delta(self.parts[-1], text, is_first))


class _JsonScanner:
    """Finds where a JSON object ends, in text that comes in pieces."""

    def __init__(self, depth: int = 0, breaks_at: str = "") -> None:
        """`breaks_at`, outside a string, ends an object that was never closed."""
        self._breaks_at = breaks_at
        self.position = 0  # in the last text given
        self._depth = depth
        self._in_string = self._is_escaped = False

    def scan(self, text: str, start: int) -> int | None:
        """The index after the object's end, or None if that is still to come."""
        for index in range(start, len(text)):
            letter = text[index]
            if self._in_string:
                self._in_string = self._is_escaped or letter != '"'
                self._is_escaped = letter == "\\" and not self._is_escaped
            elif letter == '"':
                self._in_string = True
            elif letter == self._breaks_at:
                return index
            elif letter in "{}":
                self._depth += 1 if letter == "{" else -1
                if not self._depth:
                    return index + 1
        self.position = len(text)
        return None
