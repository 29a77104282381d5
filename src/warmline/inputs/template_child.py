"""Renders Jinja templates as transformers does, in a sandboxed process.

Jinja's sandbox keeps a checkpoint's template from running code, but not from running for ever or
filling the memory.
"""

import json
from datetime import datetime
from functools import lru_cache
from types import GeneratorType
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment


def render(sources: dict[str, str], name: str, context: dict[str, Any], now: str, most: int) -> str:
    """Up to `most` characters."""
    template = _environment(tuple(sources.items())).get_template(name)
    return template.render(context | {"strftime_now": datetime.fromisoformat(now).strftime})[:most]


@lru_cache(maxsize=16)
def _environment(sources: tuple[tuple[str, str], ...]) -> jinja2.Environment:
    environment = ImmutableSandboxedEnvironment(
        loader=jinja2.DictLoader(dict(sources)),
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=[loopcontrols, _GenerationTag],
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    return environment


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and prints what it encloses."""

    def __init__(self, environment: jinja2.Environment) -> None:
        super().__init__(environment)
        self.tags = {"generation"}

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, default=_listed, **options)


def _listed(value: object) -> list[Any]:
    """Filters such as `map` give generators, where llama.cpp's Jinja gives lists."""
    if not isinstance(value, GeneratorType):
        raise TypeError(f"{type(value).__name__} can't be written as JSON")
    return list(value)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
