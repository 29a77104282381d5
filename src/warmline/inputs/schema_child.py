"""Reads JSON Schemas and checks values against them, in a sandbox process.

A client's pattern may backtrack for ever, and nested alternatives may take exponential time.
No reference is ever fetched: the registry holds only the schema itself.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from functools import lru_cache
from typing import Any

import regex
from jsonschema import Draft202012Validator, FormatChecker, ValidationError, validators
from llguidance import LLMatcher
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

_TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
_WITH_ONE_SCHEMA = (
    *("additionalProperties", "propertyNames", "unevaluatedProperties", "items", "contains"),
    *("unevaluatedItems", "not", "if", "then", "else"),
)
_WITH_A_LIST = ("allOf", "anyOf", "oneOf", "prefixItems")
_WITH_A_MAPPING = ("properties", "patternProperties", "dependentSchemas")
_ASSERTIONS = {*Draft202012Validator.VALIDATORS, "then", "else", "minContains", "maxContains"}
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"


def for_grammars(sources: list[str], are_loose: list[bool]) -> str:
    """Each schema without what no grammar can hold, and whether that is all of it."""
    results: list[Any] = []
    for source, is_loose in zip(sources, are_loose, strict=True):
        try:
            whole = _normal(source, is_loose)
            schema = _relaxed(whole)
            schema = {} if is_loose and _grammar_problem(json.dumps(schema)) else schema
            results.append((schema, schema == whole))
        except (AttributeError, TypeError, RecursionError) as error:
            if not is_loose:
                raise ValueError(f"a keyword has the wrong kind of value: {error}") from error
            results.append(({}, False))
    return json.dumps(results)


def problem_with(source: str, text: str) -> str:
    """Empty if the JSON text is valid under the schema."""
    error = next(_validator(source, False).iter_errors(json.loads(text)), None)
    return f"at {error.json_path}, {error.message[-200:]}" if error else ""


def best_readings(source: str, readings: dict[str, list[Any]]) -> str:
    """For each key of an object, the index of the first of its readings that fits best."""
    validator = _validator(source, True)
    value, chosen = {key: options[0] for key, options in readings.items()}, {}
    for key, options in readings.items():
        costs = [0]
        if len(options) > 1:
            costs = [_misfit(validator.iter_errors(value | {key: option})) for option in options]
        chosen[key] = costs.index(min(costs))
        value[key] = options[chosen[key]]
    return json.dumps(chosen)


def _misfit(errors: Iterable[ValidationError]) -> int:
    """A wrong type for an argument outweighs other errors. Alternatives cost as their nearest."""
    total = 0
    for error in errors:
        branches = defaultdict(list)
        for inner in error.context or ():
            branches[inner.relative_schema_path[0]].append(inner)
        is_mistyped = error.validator == "type" and len(error.absolute_path) == 1
        total += min(map(_misfit, branches.values()), default=1000 if is_mistyped else 1)
    return total


def _pattern(_: Any, pattern: str, value: Any, schema: Any) -> Iterator[ValidationError]:
    """`regex` reads more of JavaScript's syntax than `re` does, such as \\p{L}."""
    if isinstance(value, str) and not regex.search(pattern, value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _multiple_of(_: Any, step: float, value: Any, schema: Any) -> Iterator[ValidationError]:
    """In decimal, since in binary 0.3 is no multiple of 0.1."""
    if type(value) in (int, float) and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError(f"{value} is not a multiple of {step}")


_Validator = validators.extend(
    Draft202012Validator, {"pattern": _pattern, "multipleOf": _multiple_of}
)
_FORMATS = FormatChecker(["date", "email", "ipv4", "ipv6", "uuid"])


@lru_cache(maxsize=256)
def _validator(source: str, is_loose: bool) -> Any:
    return _Validator(_normal(source, is_loose), registry=Registry(), format_checker=_FORMATS)


def _normal(source: str, is_loose: bool) -> dict[str, Any]:
    """In draft 2020-12, without annotations, and with each reference's target in the root's $defs.

    What can't be read in a loose schema is left out, so that the rest still types its arguments.
    """
    root = json.loads(source)
    resolver = Registry().resolver_with_root(DRAFT202012.create_resource(root))
    names: dict[str, str] = {}
    definitions: dict[str, Any] = {}

    def visit(schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema is not False if is_loose else schema
        node = _upgraded(schema)
        for keyword in ("$ref", "pattern", "type"):
            try:
                if keyword in node:
                    node[keyword] = readers[keyword](node[keyword])
            except (Unresolvable, regex.error, ValueError, TypeError, AttributeError) as error:
                if not is_loose:
                    raise ValueError(f"can't read {keyword} {schema[keyword]!r:.200}") from error
                del node[keyword]
        if node.get("not") in ({}, True):  # zod's way to say that a property may be absent
            return False
        node = _with_children(node, visit)
        return {"anyOf": [node, {"type": "null"}]} if schema.get("nullable") is True else node

    def define(reference: str) -> str:
        if reference not in names:
            target = resolver.lookup(reference).contents
            names[reference] = name = str(len(names))
            definitions[name] = visit(target)
        return f"#/$defs/{names[reference]}"

    readers: dict[str, Callable[[Any], Any]]
    readers = {"$ref": define, "pattern": _checked_pattern, "type": _checked_type}
    normal = visit(root)
    normal = normal if isinstance(normal, dict) else {"allOf": [normal]}
    return normal | {"$defs": definitions} if definitions else normal


def _checked_pattern(pattern: str) -> str:
    pattern = pattern.replace("[^]", r"[\s\S]")  # JavaScript's for any character
    regex.compile(pattern)
    return pattern


def _checked_type(types: Any) -> Any:
    """In any letter case, since Google's clients write capitals."""
    if isinstance(types, list):
        return [*map(_checked_type, types)]
    if types.lower() not in _TYPES:
        raise ValueError(types)
    return types.lower()


def _upgraded(schema: dict[str, Any]) -> dict[str, Any]:
    """One level's assertions, with the spellings of older drafts and of pydantic replaced."""
    node = {
        keyword: value
        for keyword, value in schema.items()
        # Go and PHP write null and [] for what is absent.
        if keyword in _ASSERTIONS and (value not in (None, []) or keyword == "const")
    }
    if isinstance(node.get("items"), list):
        node |= {"prefixItems": node["items"], "items": schema.get("additionalItems", True)}
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
            node[exclusive] = node.pop(bound)
    for key, needed in schema.get("dependencies", {}).items():
        keyword = "dependentRequired" if isinstance(needed, list) else "dependentSchemas"
        node[keyword] = node.get(keyword, {}) | {key: needed}
    if not isinstance(node.get("required", []), list):
        del node["required"]
    if uuid := re.fullmatch(r"uuid(\d)", str(node.get("format"))):
        node.setdefault("pattern", _UUID % uuid[1])
    return node


def _with_children(node: dict[str, Any], change: Callable[[Any], Any]) -> dict[str, Any]:
    changed = dict(node)
    for keyword, value in node.items():
        if keyword in _WITH_ONE_SCHEMA:
            changed[keyword] = change(value)
        elif keyword in _WITH_A_LIST:
            changed[keyword] = [*map(change, value)]
        elif keyword in (*_WITH_A_MAPPING, "$defs"):
            changed[keyword] = {name: change(child) for name, child in value.items()}
    return changed


def _relaxed(root: dict[str, Any]) -> Any:
    """Allows every value that the schema does, and as few others as llguidance can manage."""

    def relax(schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema
        node = _with_children(_with_keys_listed(schema, root), relax)
        if "oneOf" in node:
            node["allOf"] = [*node.get("allOf", ()), {"anyOf": node.pop("oneOf")}]
        # llguidance itself says what it can hold, asked about this level alone.
        level = _with_children({k: v for k, v in node.items() if k[0] != "$"}, lambda _: True)
        if _is_unsupported(level):
            held: dict[str, Any] = {}
            for keyword, value in level.items():
                held |= {} if _is_unsupported(held | {keyword: value}) else {keyword: value}
            node = {k: v for k, v in node.items() if k in held or k in ("$ref", "$defs")}
            if "patternProperties" in level and "patternProperties" not in held:
                node.pop("additionalProperties", None)
        return node

    return relax(root)


def _with_keys_listed(node: dict[str, Any], root: dict[str, Any]) -> dict[str, Any]:
    """Turns `propertyNames`, as of a mapping keyed by an enum, into keywords that grammars hold."""
    names, values = node.get("propertyNames"), node.get("additionalProperties", True)
    if not isinstance(names, dict) or node.keys() & {"properties", "patternProperties"}:
        return node
    if "$ref" in names:
        names = root["$defs"][names["$ref"].rpartition("/")[2]]
    if "enum" in names:
        listed = {"properties": dict.fromkeys(map(str, names["enum"]), values)}
    elif "pattern" in names:
        listed = {"patternProperties": {names["pattern"]: values}}
    else:
        return node
    return node | listed | {"additionalProperties": False}


def _is_unsupported(level: dict[str, Any]) -> bool:
    """A schema that no value fits is left for the compiler to refuse."""
    problem = _grammar_problem(json.dumps(level))
    return bool(problem) and "Unsatisfiable" not in problem


@lru_cache(maxsize=1024)
def _grammar_problem(source: str) -> str:
    return LLMatcher.validate_grammar(f"start: %json {source}")
