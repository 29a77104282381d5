"""The grammar of one tool's arguments, in each style of writing them."""

import json
import re
from collections.abc import Callable
from typing import Any

from llguidance import regex_to_lark

from warmline.chat.calls.writer import literal, literal_key
from warmline.chat.grammar.branches import Branch, branches, standalone
from warmline.chat.grammar.rules import ANY, BARE_KEY, Rules, either, without
from warmline.inputs.call_format import CallFormat, LiteralArguments, TaggedArguments
from warmline.inputs.grammar import json_rule, quote

# llguidance knows string formats only within JSON.
_DATE = "[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_HOUR = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOUR}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_HOUR})"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_STRING_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": r"P([0-9]+[YMWD])+|P([0-9]+[YMD])*T([0-9]+[HMS])+",
    "email": r"[a-zA-Z0-9_%+-]+(\.[a-zA-Z0-9_%+-]+)*@([a-zA-Z0-9-]+\.)+[a-zA-Z]{2,}",
    "ipv4": rf"({_OCTET}\.){{3}}{_OCTET}",
    "uri": r"[a-zA-Z][a-zA-Z0-9+.-]*:[!#-;=?-\[\]_a-z~]+",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}
_NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")

# The rule for a key, or with None for any that the terminal matches, and a value of the schema.
Member = Callable[[str | None, str, Any], str]


class ArgumentsGrammar:
    def __init__(self, rules: Rules, format: CallFormat, schema: dict[str, Any]) -> None:
        """The schema is one of `for_grammars`."""
        self._rules, self._format, self._schema = rules, format, schema
        self._definitions = schema.get("$defs", {})

    def rule(self) -> str:
        style, schema = self._format.arguments, self._schema
        if not isinstance(style, TaggedArguments | LiteralArguments):
            # No made-up arguments: where properties are listed, they are all that there are.
            is_listed = "properties" in schema and not schema.keys() & {"allOf", "anyOf", "$ref"}
            is_listed = is_listed and set(schema.get("required", ())) <= set(schema["properties"])
            closed = {"additionalProperties": False} if is_listed else {}
            return self._rules.rule(json_rule({"type": "object"} | closed | schema))
        member = self._tagged_member if isinstance(style, TaggedArguments) else self._keyword_member
        objects = [b for b in self._branches(schema) if "object" in b.types] or [Branch(())]
        options = (self._members(b, member, style.separator, style.is_sorted) for b in objects)
        return self._rules.rule(either(options))

    def _branches(self, schema: Any) -> list[Branch]:
        return branches(schema, self._definitions)

    def _members(self, branch: Branch, member: Member, separator: str, is_sorted: bool) -> str:
        """In the order that the template writes them, or a model would pass by the earlier ones."""
        rules, comma = self._rules, self._rules.spell(separator)
        keys = sorted(branch.keys, key=str.lower) if is_sorted else branch.keys
        if not keys:
            kinds = [
                (rules.terminal(f"{BARE_KEY} & {_searching(pattern)}"), schema)
                for patterns in branch.all("patternProperties")
                for pattern, schema in patterns.items()
            ] or [(BARE_KEY, branch.member(None))]
            options = [member(None, key, schema) for key, schema in kinds if self._branches(schema)]
            one = rules.rule(either(options)) if options else ""
            return f"({one} ({comma} {one})*)?" if one else '""'

        # Built from the last: `first` is what may follow if no member has come yet, else `later`.
        first, later, required = '""', '""', set(branch.required)
        for key in reversed(keys):
            if self._branches(branch.member(key)):
                one, is_optional = (
                    rules.rule(member(key, "", branch.member(key))),
                    key not in required,
                )
                first = rules.rule(f"{one} {later}" + f" | {first}" * is_optional)
                later = rules.rule(f"({comma} {one}){'?' * is_optional} {later}")
        return first

    def _tagged_member(self, key: str | None, any_key: str, schema: Any) -> str:
        rules, tags = self._rules, self._format.arguments
        assert isinstance(tags, TaggedArguments)
        found = self._branches(schema)
        strings = [_string(branch) for branch in found if "string" in branch.types]
        options = []
        if strings:
            text = rules.until(without(either(strings), self._format.ends_of_value), tags.closer)
            options.append(f"{rules.spell(tags.string_opener, key, any_key)} {text}")
        # Where tags don't name the type, any text already covers the other types' words.
        is_covered = ANY in strings and tags.string_opener == tags.value_opener
        others = {name for branch in found for name in branch.types} - {"string"}
        if others and not is_covered:
            value = self._json_or_constant({"type": sorted(others), "allOf": [schema]})
            opener = rules.spell(tags.value_opener, key, any_key)
            options.append(f"{opener} {value} {rules.spell(tags.closer)}")
        return either(options)

    def _keyword_member(self, key: str | None, any_key: str, schema: Any) -> str:
        style = self._format.arguments
        assert isinstance(style, LiteralArguments)
        name = any_key if key is None else self._rules.spell(literal_key(key, style.raw_quote))
        if style.raw_quote:
            value = self._raw_literal(schema, style.raw_quote)
        else:
            value = self._json_or_constant({"allOf": [schema]})
        return f"{name} {quote(style.assignment)} {value}"

    def _json_or_constant(self, schema: dict[str, Any]) -> str:
        """Many templates write Python's constants."""
        constants = [
            quote(str(value))
            for branch in self._branches(schema)
            for value, name in ((True, "boolean"), (False, "boolean"), (None, "null"))
            if name in branch.types and any(c is value for c in branch.choices or [value])
        ]
        return self._rules.rule(
            either([json_rule(standalone(schema, self._definitions)), *constants])
        )

    def _raw_literal(self, schema: Any, raw_quote: str) -> str:
        def body() -> str:
            found = self._branches(schema)
            return either(option for b in found for option in self._raw_options(b, raw_quote))

        return self._rules.named(f"literal {id(self._schema)} {json.dumps(schema)}", body)

    def _raw_options(self, branch: Branch, raw_quote: str) -> list[str]:
        rules, types = self._rules, branch.types
        options = []
        if "string" in types:
            text = rules.until(without(_string(branch), [raw_quote]), raw_quote)
            options.append(f"{rules.spell(raw_quote)} {text}")
        if branch.choices is not None:
            others = (choice for choice in branch.choices if not isinstance(choice, str))
            return options + [rules.spell(literal(choice, raw_quote)) for choice in others]
        if scalars := [name for name in types if name not in ("string", "array", "object")]:
            limits = [{k: value} for k in _NUMBER_KEYWORDS for value in branch.all(k)]
            options.append(rules.rule(json_rule({"allOf": [{"type": scalars}, *limits]})))
        if "array" in types:
            options.append(f'"[" {self._raw_items(branch, raw_quote)} "]"')
        if "object" in types:
            options.append(f'"{{" {self._members(branch, self._keyword_member, ",", True)} "}}"')
        return options

    def _raw_items(self, branch: Branch, raw_quote: str) -> str:
        """Built from the end: the repeated item, then each of those that have their own schema."""
        least = max(branch.all("minItems"), default=0)
        most = min(branch.all("maxItems"), default=None)
        fixed = max([1, *map(len, branch.all("prefixItems"))])
        items = '""'
        for index in range(fixed, -1, -1):
            if not self._branches(branch.item(index)) or (most is not None and index >= most):
                items = '""'
                continue
            item = '"," ' * bool(index) + self._raw_literal(branch.item(index), raw_quote)
            if index == fixed:
                items = (
                    f"({item}){{{max(0, least - fixed)},{'' if most is None else most - fixed}}}"
                )
            else:
                items = f"({item} {items}){'?' * (index >= least)}"
        return items


def _string(branch: Branch) -> str:
    """A terminal for its strings, unquoted."""
    if branch.choices is not None:
        return either(quote(choice) for choice in branch.choices if isinstance(choice, str))
    terms = [*map(_searching, branch.all("pattern"))]
    terms += [
        f"/{_STRING_FORMATS[name]}/" for name in branch.all("format") if name in _STRING_FORMATS
    ]
    if (length := branch.bounds("Length")) != "{0,}":
        terms.append(f"/(?s:.{length})/")
    return f"({' & '.join(terms)})" if terms else ANY


def _searching(pattern: str) -> str:
    """A schema's pattern may match anywhere, unless it is anchored."""
    syntax = re.sub(r"\\.|\[(\\.|[^\]])*\]", "", pattern)
    # As in JSON Schema, \d and \w are ASCII. A hyphen after one of them in a class is literal.
    spelled = regex_to_lark(re.sub(r"(\\[dws])-", r"\1\\-", pattern), "dw")
    before, after = (ANY * (anchor not in syntax) for anchor in "^$")
    return f"({before} /{spelled}/ {after})"
