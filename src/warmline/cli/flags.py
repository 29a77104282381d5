"""Flags that several commands share, made from `Options` and `SamplingParams`."""

import functools
import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import Field, fields
from typing import Annotated, Any, TypeVar

import typer

from warmline.errors import InputError
from warmline.runtime.options import SIZES, Options
from warmline.sampling_params import SamplingParams

Command = Callable[..., None]
T = TypeVar("T")

Model = Annotated[
    str, typer.Argument(help="A hub id (ORG/REPO[:Q4_K_M]), a folder, a GGUF, or ollama://NAME.")
]
Adapter = Annotated[str | None, typer.Option(help="A name from --lora-modules, to answer with.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
System = Annotated[str | None, typer.Option(help="A system message.")]
StateDir = Annotated[str | None, typer.Option(help="As it was given when chatting or serving.")]
Encoding = Annotated[str, typer.Option(help="Of the input file, such as cp1252 or utf-16.")]
Resume = Annotated[bool, typer.Option("--resume", help="Go on with an unfinished output file.")]

# Repeated flags stand for lists, and for maps as KEY=VALUE.
_MAPS = ("precision", "lora_modules")
_OPTION_TYPES = {
    **dict.fromkeys(("keep_in_fp32", "allowed_media_domains"), list[str]),
    **dict.fromkeys(
        ("mmproj", "limit_mm_per_prompt", "mm_processor_kwargs", "allowed_local_media_path"), str
    ),
    **dict.fromkeys(("state_dir", "speculative_model", "tokenizer", *SIZES), str),
    **dict.fromkeys(("speculative_config", "override_generation_config"), str),
} | dict.fromkeys(_MAPS, list[str])

SAMPLING_FLAGS: Mapping[str, tuple[Any, str]] = {
    "max_tokens": (int, "Most tokens in a reply. By default, until the model stops."),
    "min_tokens": (int, "Fewest tokens in a reply."),
    "temperature": (float, "0 always takes the likeliest token."),
    "top_p": (float, "Keep the likeliest tokens that have this much probability."),
    "top_k": (int, "Keep this many of the likeliest tokens."),
    "min_p": (float, "Drop tokens below this share of the likeliest's probability."),
    "seed": (int, "Makes sampling repeatable."),
    "stop": (list[str], "End a reply at this text."),
    "ignore_eos": (bool, "Go on past the end-of-turn token."),
    "repetition_penalty": (float, "Above 1, discourages tokens seen before."),
    "presence_penalty": (float, "Taken from the logit of each token in the reply."),
    "frequency_penalty": (float, "The same, for each time that it appears."),
}


def with_options(command: Command) -> Command:
    """Gives the command a flag for each field of `Options`, and passes them as `options`."""

    def describe(option: Field[Any]) -> tuple[Any, str]:
        return _OPTION_TYPES.get(option.name, option.type), option.metadata["help"]

    flags = {option.name: describe(option) for option in fields(Options)}
    return _with_flags(command, "options", flags, options_from_flags)


def options_from_flags(given: Mapping[str, Any], base: Options | None = None) -> Options:
    maps = {name: _read_pairs(name, given[name]) for name in _MAPS if name in given}
    return Options.from_keywords({**(vars(base) if base else {}), **given, **maps})


def with_sampling(command: Command) -> Command:
    """Gives the command the sampling flags, and passes them as `sampling`."""
    return _with_flags(command, "sampling", SAMPLING_FLAGS, lambda given: SamplingParams(**given))


def _with_flags(
    command: Command,
    parameter: str,
    flags: Mapping[str, tuple[Any, str]],
    build: Callable[[dict[str, Any]], object],
) -> Command:
    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        given = {name: value for name in flags if (value := arguments.pop(name)) is not None}
        command(**arguments, **{parameter: build(given)})

    kept = [p for p in inspect.signature(command).parameters.values() if p.name != parameter]
    added = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None,
            annotation=Annotated[kind | None, typer.Option(help=help)],
        )
        for name, (kind, help) in flags.items()
    ]
    wrapper.__signature__ = inspect.Signature(kept + added)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {p.name: p.annotation for p in kept + added}
    return wrapper


def _read_pairs(name: str, pairs: list[str]) -> dict[str, str]:
    if bare := [pair for pair in pairs if "=" not in pair]:
        raise InputError(f"--{name.replace('_', '-')} takes KEY=VALUE, not {bare[0]!r}")
    found = dict(pair.split("=", 1) for pair in pairs)
    if len(found) < len(pairs):
        raise InputError(f"--{name.replace('_', '-')} has the same key twice")
    return found


def repeat_map_flags(arguments: list[str]) -> list[str]:
    """Lets a map's flag be followed by several pairs, as in vLLM."""
    flags, result = [f"--{name.replace('_', '-')}" for name in _MAPS], list[str]()
    for argument in arguments:
        if len(result) > 1 and result[-2] in flags and re.fullmatch(r"[^-\s]\S*=.+", argument):
            result.append(result[-2])
        result.append(argument)
    return result
