"""Takes a schema apart into its alternatives, for formats whose values are not JSON.

The schemas here are those of `for_grammars`. Whatever this loosens is checked after the reply.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from warmline.chat.calls.writer import JSON_TYPES

MAX_STEPS = 2048  # in taking one schema apart; beyond them, a grammar allows any value

Node = dict[str, Any]


@dataclass(frozen=True)
class Branch:
    """One alternative: schemas without references or combinators, which must all hold."""

    nodes: tuple[Node, ...]

    def all(self, keyword: str) -> list[Any]:
        return [node[keyword] for node in self.nodes if keyword in node]

    def bounds(self, what: str) -> str:
        """As a repetition, for "Length" or "Items"."""
        least, most = (
            max(self.all(f"min{what}"), default=0),
            min(self.all(f"max{what}"), default=""),
        )
        return f"{{{least},{most}}}"

    @property
    def choices(self) -> list[Any] | None:
        """Its values, if it lists them."""
        lists = [*self.all("enum"), *([value] for value in self.all("const"))]
        if not lists:
            return None
        others = [{*map(json.dumps, values)} for values in lists[1:]]
        shared = [v for v in lists[0] if all(json.dumps(v) in other for other in others)]
        types = self._declared_types()
        return [value for value in shared if JSON_TYPES[type(value)] in types]

    @property
    def types(self) -> list[str]:
        if (choices := self.choices) is None:
            return self._declared_types()
        return [*dict.fromkeys(JSON_TYPES[type(value)] for value in choices)]

    @property
    def required(self) -> list[str]:
        return [key for keys in self.all("required") for key in keys]

    @property
    def keys(self) -> list[str]:
        declared = (key for properties in self.all("properties") for key in properties)
        return [*dict.fromkeys([*declared, *self.required])]

    def member(self, key: str | None) -> Any:
        """The schema of a property, or with None of those that are not listed."""
        return _all_of(
            node.get("properties", {}).get(key, node.get("additionalProperties", True))
            for node in self.nodes
            if key in node.get("properties", ()) or "patternProperties" not in node
        )

    def item(self, index: int) -> Any:
        return _all_of(
            [*node.get("prefixItems", ())[index:], node.get("items", True)][0]
            for node in self.nodes
        )

    def _declared_types(self) -> list[str]:
        allowed = [[types] if isinstance(types, str) else types for types in self.all("type")]
        return [
            name
            for name in JSON_TYPES.values()
            if all(name in types or (name == "integer" and "number" in types) for types in allowed)
        ]


def branches(schema: Any, definitions: Mapping[str, Any]) -> list[Branch]:
    """Those that some type fits."""
    found: list[Branch] = []
    stack: list[tuple[tuple[Node, ...], list[Any]]] = [((), [schema])]  # settled, and still to open
    for _ in range(MAX_STEPS):
        if not stack:
            return [branch for branch in found if branch.types]
        settled, pending = stack.pop()
        if not pending:
            found.append(Branch(settled))
        elif isinstance(node := pending[0], dict):
            rest = [*node.get("allOf", ()), *pending[1:]]
            rest += [definitions[_name_of(node["$ref"])]] if "$ref" in node else []
            own = {k: v for k, v in node.items() if k not in ("allOf", "anyOf", "$ref", "$defs")}
            options = [[option] for option in node["anyOf"]] if "anyOf" in node else [[]]
            stack += [((*settled, own), option + rest) for option in reversed(options)]
        elif node is not False:
            stack.append((settled, pending[1:]))
    return [Branch(())]


def standalone(schema: Node, definitions: Mapping[str, Any]) -> Node:
    """With only the definitions that it needs, since each argument's rule has its own copy."""
    needed, pending = {}, [*_references(schema)]
    while pending:
        if (name := pending.pop()) in definitions and name not in needed:
            needed[name] = definitions[name]
            pending += _references(needed[name])
    return schema | {"$defs": needed} if needed else schema


def _references(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        if isinstance(value.get("$ref"), str):
            yield _name_of(value["$ref"])
        value = list(value.values())
    for child in value if isinstance(value, list) else ():
        yield from _references(child)


def _name_of(reference: str) -> str:
    return reference.rpartition("/")[2]


def _all_of(schemas: Iterator[Any]) -> Any:
    distinct = list({json.dumps(s): s for s in schemas if s is not True}.values())
    return distinct[0] if len(distinct) == 1 else {"allOf": distinct} if distinct else True
