"""Translates the Go templates of Ollama's models to Jinja, which then runs in the usual sandbox.

Go's variables are fields of one namespace, `v`, since Jinja can't otherwise assign inside a loop.
"""

import json
import re
from collections import deque
from dataclasses import dataclass, field
from itertools import count

from warmline.errors import LoadError

_STRING = r'"(?:[^"\\\n]|\\.)*+"|`[^`]*+`'
_INSIDE = rf"/\*.*?\*/|(?!/\*)(?:{_STRING}|[^\"`])*?"  # a comment, or up to the first bare "}}"
_ACTION = re.compile(rf"\{{\{{(-\s)?+({_INSIDE})(\s-)?\}}\}}", re.DOTALL)
_TOKEN = re.compile(rf"{_STRING}|:=|\)[.\w]*|[(|,=]|[$.\w-]+|\S", re.ASCII)
_OPERATORS = {"ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "and": "and", "or": "or"}
_CONSTANTS = {"true": "true", "false": "false", "nil": "none"}
MAX_CHARACTERS = 2**15

# As Ollama does, this joins consecutive messages of one role, and gathers the system's.
_PRELUDE = """\
{% set v = namespace(messages=[], is_last=false) %}
{% macro show(x) %}{{ x if x is string else "" if x is undefined or x is none \
else x|tojson(separators=(",", ":")) }}{% endmacro %}
{% for m in messages %}
{% if v.messages and v.messages[-1].role == m.role != "tool" %}
{% set joined = v.messages[-1].content ~ "\\n\\n" ~ m.content %}
{% set v.messages = v.messages[:-1] + [dict(v.messages[-1], content=joined)] %}
{% else %}
{% set v.messages = v.messages + [dict(m, thinking=m.reasoning_content, tool_name=m.name)] %}
{% endif %}
{% endfor %}
{% set settings = {"think": enable_thinking is not false, "is_think_set": enable_thinking is \
defined, "think_level": reasoning_effort or "", "system": "", "prompt": "", "response": ""} %}
"""
_WHOLE_CONVERSATION = """\
{% set system = messages|selectattr("role", "eq", "system")|join("\\n\\n", attribute="content") %}
{{ body(dict(settings, system=system, messages=v.messages, tools=tools or [])) }}"""
# An older template writes one turn: .System, .Prompt and .Response.
_TURN_BY_TURN = """\
{% set v.turn = settings %}
{% for m in v.messages %}
{% set part = {"system": "system", "assistant": "response"}.get(m.role, "prompt") %}
{% if (part != "response" and v.turn.response) or (part == "system" and v.turn.prompt) %}
{{ body(v.turn) }}{% set v.turn = settings %}
{% endif %}
{% set v.turn = dict(v.turn, **{part: m.content}) %}
{% endfor %}
{% set v.is_last = true %}
{{ body(v.turn) }}"""


def to_jinja(template: str) -> str:
    if len(template) > MAX_CHARACTERS:
        raise LoadError(f"its Go template has more than {MAX_CHARACTERS:,} characters")
    is_by_turn = not re.search(r"\.Messages\b", template)
    if is_by_turn and not re.search(r"\.Response\b", template):
        template += "{{ .Response }}"
    try:
        body = _Translator(is_by_turn).translate(template)
    except IndexError as error:
        raise LoadError("its Go template has an action that ends too soon") from error
    except (ValueError, RecursionError) as error:
        raise LoadError(f"its Go template can't be translated: {error}") from error
    ending = _TURN_BY_TURN if is_by_turn else _WHOLE_CONVERSATION
    return f"{_PRELUDE}{{% macro body(root) %}}{body}{{% endmacro %}}{ending}".replace("}\n", "}")


@dataclass
class _Block:
    end: str  # the Jinja tags that close it
    dot: str  # the Jinja expression for Go's "."
    variables: dict[str, str] = field(default_factory=dict)


class _Translator:
    def __init__(self, is_by_turn: bool) -> None:
        self._is_by_turn, self._is_past_response = is_by_turn, False
        self._blocks = [_Block("", "root", {"$": "root"})]
        self._numbers = count()
        self._tokens = deque[str]()

    def translate(self, template: str) -> str:
        pieces, position, trims_next = [], 0, False
        while (start := template.find("{{", position)) >= 0:
            if not (action := _ACTION.match(template, start)):
                raise ValueError("an action is not closed")
            text = template[position:start]
            text = text.lstrip(" \t\r\n") if trims_next else text
            pieces.append(self._text(text.rstrip(" \t\r\n") if action[1] else text))
            if not action[2].startswith("/*"):
                pieces.append(self._action(action[2]))
                self._is_past_response |= self._is_by_turn and ".Response" in action[2]
            position, trims_next = action.end(), bool(action[3])
        if len(self._blocks) != 1:
            raise ValueError("a block has no end")
        rest = template[position:]
        return "".join(pieces) + self._text(rest.lstrip(" \t\r\n") if trims_next else rest)

    def _text(self, text: str) -> str:
        return self._output(json.dumps(text, ensure_ascii=False)) if text else ""

    def _output(self, value: str) -> str:
        """The last turn stops at its response, which the model is to write."""
        return f"{{{{ {value}{' if not v.is_last' * self._is_past_response} }}}}"

    def _action(self, source: str) -> str:
        self._tokens = tokens = deque(_TOKEN.findall(source))
        keyword = tokens[0]
        if keyword in ("end", "else") and len(self._blocks) == 1:
            raise ValueError(f"an {keyword} is outside any block")
        if keyword in ("break", "continue"):
            return f"{{% {keyword} %}}"
        if keyword == "end":
            return self._blocks.pop().end
        if keyword == "else":
            tokens.popleft()
            self._blocks[-1].dot = self._blocks[-2].dot
            if not tokens:
                return "{% else %}"
            # "else if" is a block inside the else, which the same "end" closes.
            opening, inner = self._open(tokens.popleft()), self._blocks.pop()
            outer = self._blocks[-1]
            outer.end, outer.dot = inner.end + outer.end, inner.dot
            outer.variables |= inner.variables
            return "{% else %}" + opening
        if keyword in ("if", "with", "range"):
            return self._open(tokens.popleft())
        names, is_new = self._targets()
        value = self._whole_pipeline()
        return self._assign(names[0], value, is_new) if names else self._output(f"show({value})")

    def _open(self, keyword: str) -> str:
        names, is_new = self._targets()
        value, number = self._whole_pipeline(), next(self._numbers)
        held, item = f"v.held{number}", f"item{number}"
        opening = f"{{% set {held} = {value} %}}"
        if keyword != "range":
            dot = held if keyword == "with" else self._blocks[-1].dot
            self._blocks.append(_Block("{% endif %}", dot))
            assignments = "".join(self._assign(name, held, is_new) for name in names)
            return f"{opening}{assignments}{{% if {held} %}}"
        is_map = f"{held} is mapping"
        element = f"({item}[1] if {is_map} else {item})"
        self._blocks.append(_Block("{% endfor %}", element))
        opening += f"{{% for {item} in ({held}|dictsort(true) if {is_map} else {held} or []) %}}"
        values = (element, f"({item}[0] if {is_map} else loop.index0)")
        pairs = zip(reversed(names), values, strict=False)
        return opening + "".join(self._assign(name, value, is_new) for name, value in pairs)

    def _targets(self) -> tuple[list[str], bool]:
        """Takes `$x =` or `$i, $x :=` off the front. The flag is true for a declaration."""
        tokens = self._tokens
        for length in (2, 4):
            if len(tokens) > length and tokens[length - 1] in (":=", "="):
                taken = [tokens.popleft() for _ in range(length)]
                return taken[::2], taken[-1] == ":="
        return [], False

    def _assign(self, name: str, value: str, is_new: bool) -> str:
        if is_new:
            self._blocks[-1].variables[name] = f"v.variable{next(self._numbers)}"
        return f"{{% set {self._variable(name)} = {value} %}}"

    def _variable(self, name: str) -> str:
        for block in reversed(self._blocks):
            if name in block.variables:
                return block.variables[name]
        raise ValueError(f"{name:.40} is not defined")

    def _whole_pipeline(self) -> str:
        value = self._pipeline()
        if self._tokens:
            raise ValueError(f"{self._tokens[0]:.40} is out of place")
        return value

    def _pipeline(self) -> str:
        """In `a | f b`, the value of `a` is the last argument of `f`."""
        value = self._command([])
        while self._tokens and self._tokens[0] == "|":
            self._tokens.popleft()
            value = self._command([value])
        return value

    def _command(self, piped: list[str]) -> str:
        tokens = self._tokens
        if not tokens[0].isidentifier() or tokens[0] in _CONSTANTS:
            return self._operand()
        function, arguments = tokens.popleft(), []
        while tokens and tokens[0][0] not in "|)":
            arguments.append(self._operand())
        return f"({_call(function, arguments + piped)})"

    def _operand(self) -> str:
        token = self._tokens.popleft()
        if token == "(":
            return _fields(self._pipeline(), self._tokens.popleft().split(".")[1:])
        if token[0] in '"`':
            text = json.loads(token, strict=False) if token[0] == '"' else token[1:-1]
            return json.dumps(text, ensure_ascii=False)
        if token[0] in "$.":
            head, *names = token.split(".")
            return _fields(self._variable(head) if head else self._blocks[-1].dot, names)
        if token.isidentifier():
            return _CONSTANTS.get(token) or _call(token, [])
        return str(int(token))


def _fields(value: str, names: list[str]) -> str:
    """Go's `.ToolCalls` is a message's `tool_calls`. Like Go, this finds no field in nothing."""
    for name in filter(None, names):
        key = re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()
        value = f'({value} or {{}}).get("{key}")'
    return value


def _call(function: str, arguments: list[str]) -> str:
    match function, arguments:
        case "eq", [first, *others]:
            return f"{first} in [{', '.join(others)}]"
        case _, [_, _, *_] if function in _OPERATORS:
            return f" {_OPERATORS[function]} ".join(arguments)
        case "not", [value]:
            return f"not {value}"
        case "len", [value]:
            return f"({value} or [])|length"
        case "slice", [value, *bounds] if len(bounds) <= 2:
            return f"{value}[{':'.join([*bounds, '', ''][:2])}]"
        case "index", [value, *keys]:
            return value + "".join(f"[{key}]" for key in keys)
        case "json", [value]:
            return f'{value}|tojson(separators=(",", ":"))'
        case "print", [_, *_]:
            return " ~ ".join(f"show({value})" for value in arguments)
        case "printf", [text, *values] if re.fullmatch('"(?:[^%]|%[svd%])*"', text):
            shown = ", ".join(f"show({value})" for value in values)
            return re.sub("%(%)|%.", lambda verb: f"%{verb[1] or 's'}", text) + f"|format({shown})"
        case "currentDate", _:
            return 'strftime_now("%Y-%m-%d")'
    raise ValueError(f"the function {function:.40} is not supported with these arguments")
