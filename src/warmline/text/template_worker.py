"""Renders Jinja templates as transformers does, a line of JSON in and a line out.

This runs as a program, and imports nothing of Warmline, so that it starts quickly.
"""

import json
import resource
import signal
import sys
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

MAX_MEMORY_BYTES = 2**29
MAX_CHARACTERS = 2**25


def main() -> None:
    with suppress(ValueError):  # a lower limit is in force, or the system has none
        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    for ending in (signal.SIGPROF, signal.SIGPIPE):
        signal.signal(ending, signal.SIG_DFL)
    for line in sys.stdin:
        print(json.dumps(_answer(line)), flush=True)


def _answer(line: str) -> dict[str, str]:
    try:
        job = json.loads(line)
        # The signal ends this process, even in the middle of one long operation.
        signal.setitimer(signal.ITIMER_PROF, job["seconds"])
        template = _environment(tuple(job["sources"].items())).get_template(job["name"])
        text = template.render(
            job["context"] | {"strftime_now": datetime.fromisoformat(job["now"]).strftime}
        )
    except MemoryError:
        return {"limit": f"needs more than {MAX_MEMORY_BYTES:,} bytes of memory"}
    except Exception as error:  # a template can fail in any way that Python can
        return {"refusal": f"{error!s:.2000}"}
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    if len(text) > MAX_CHARACTERS:
        return {"limit": f"writes more than {MAX_CHARACTERS:,} characters"}
    return {"text": text}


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
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


if __name__ == "__main__":
    main()
