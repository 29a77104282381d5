"""Reads the options whose values have a syntax of their own."""

import json
import math
import os
import re
from collections.abc import Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any

from warmline.errors import InputError, check_integer
from warmline.sampling_params import SamplingParams

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,20})?) ?(?:([kmgt])(i?b|i)?|b)?", re.IGNORECASE | re.ASCII)
_DURATION_PART = r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})(ns|us|µs|ms|s|m|h|d|$)"
_UNIT_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "m": 60, "h": 3600, "d": 86400}
_GENERATION_FIELDS = (
    *("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "max_new_tokens"),
    *("do_sample", "stop_strings", "eos_token_id"),
)
_GENERATION_ALIASES = {"max_tokens": "max_new_tokens", "stop": "stop_strings"}


def parse_size(name: str, text: str) -> int:
    """In bytes. 2GB is decimal and 2GiB binary; as in vLLM, 2g is decimal and 2G binary."""
    if not (size := _SIZE.fullmatch(text.strip().replace("_", ""))):
        raise InputError(f"{name} must be a size, such as 2GB or 512MiB, not {text!r:.80}")
    number, prefix, unit = size.groups("")
    is_binary = "i" in unit.lower() if unit else prefix.isupper()
    power: int = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(Fraction(number) * (1024 if is_binary else 1000) ** power)


def parse_duration(name: str, given: object) -> float:
    """In seconds, from a number or Go's form, such as 1h30m. As in Ollama, below 0 is for ever."""
    if isinstance(given, int | float) and not isinstance(given, bool):
        return float(given) if 0 <= given < 2**32 else math.inf
    text = given.strip() if isinstance(given, str) and len(given) < 100 else ""
    if not re.fullmatch(f"-?(?:{_DURATION_PART})+", text):
        raise InputError(f"{name} must be seconds, or a time such as 5m or 24h, not {given!r:.80}")
    parts = re.findall(_DURATION_PART, text)
    seconds = sum(float(number) * _UNIT_SECONDS.get(unit, 1) for number, unit in parts)
    return parse_duration(name, -seconds if text.startswith("-") else seconds)


def parse_generation_overrides(given: object) -> dict[str, Any]:
    """A mapping or its JSON, in generation_config.json's names."""
    name = "override_generation_config"
    fields = _from_json(name, given)
    if not isinstance(fields, Mapping):
        raise InputError(f"{name} must map settings to values, not {given!r:.200}")
    overrides = {_GENERATION_ALIASES.get(str(k), str(k)): v for k, v in fields.items()}
    if unknown := [key for key in overrides if key not in _GENERATION_FIELDS]:
        raise InputError(f"{name} takes {', '.join(_GENERATION_FIELDS)}, not {unknown[0]!r:.80}")
    ends = overrides.get("eos_token_id", [])
    try:
        SamplingParams.from_generation_config(overrides)
        SamplingParams(
            stop=overrides.get("stop_strings"),
            stop_token_ids=ends if isinstance(ends, list) else [ends],
        )
    except InputError as error:
        raise InputError(f"in {name}, {error}") from error
    return overrides


def parse_media_limits(given: object) -> dict[str, int]:
    """Video and audio are never taken, so a limit on them is met."""
    limits = _from_json("limit_mm_per_prompt", given)
    if not isinstance(limits, Mapping) or not set(limits) <= {"image", "video", "audio"}:
        raise InputError(f'limit_mm_per_prompt must be like {{"image": 4}}, not {given!r:.200}')
    for kind, count in limits.items():
        check_integer(f"limit_mm_per_prompt[{kind!r}]", count, 0)
    return dict(limits)


def parse_processor_overrides(given: object) -> dict[str, Any]:
    """In preprocessor_config.json's names."""
    known = ("size", "min_pixels", "max_pixels", "do_image_splitting", "max_soft_tokens")
    settings = _from_json("mm_processor_kwargs", given)
    if not isinstance(settings, Mapping) or not set(settings) <= set(known):
        raise InputError(f"mm_processor_kwargs takes {', '.join(known)}, not {given!r:.200}")
    return dict(settings)


def parse_domains(given: object) -> tuple[str, ...]:
    domains = [given] if isinstance(given, str) else given
    if not isinstance(domains, list | tuple) or not all(
        isinstance(domain, str) and domain and "/" not in domain for domain in domains
    ):
        raise InputError(f"allowed_media_domains must list hosts' names, not {given!r:.200}")
    return tuple(domains)


def read_chat_template(given: object) -> str:
    """A Jinja template's text, from itself or from its file."""
    if not isinstance(given, str | os.PathLike):
        raise InputError(f"chat_template must be a template or its file, not {given!r:.80}")
    if isinstance(given, str) and _is_jinja(given):
        return given
    try:
        text = Path(given).expanduser().read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise InputError(
            f"chat_template is neither a Jinja template nor a UTF-8 file: {error}"
        ) from error
    if Path(given).suffix.lower() == ".json":  # a tokenizer_config.json, or chat_template.json
        fields = _from_json(str(given), text)
        text = fields.get("chat_template", "") if isinstance(fields, dict) else ""
    if not isinstance(text, str) or not _is_jinja(text):
        raise InputError(f"{given} holds no Jinja template")
    return text


def parse_speculative_config(given: object) -> dict[str, Any]:
    """From vLLM's one option to our two."""
    config = _from_json("speculative_config", given)
    # The kind is read from the drafter's files, and n-gram lookup tries every match length.
    hints = ("method", "prompt_lookup_min", "prompt_lookup_max", "draft_tensor_parallel_size")
    known = ("model", "num_speculative_tokens", *hints)
    if not isinstance(config, Mapping) or not set(config) <= set(known):
        raise InputError(f"speculative_config takes {', '.join(known)}, not {given!r:.200}")
    if not config.get("model") and str(config.get("method")).endswith("mtp"):
        config = {**config, "model": "mtp"}
    if not config.get("model") and config.get("method") not in ("ngram", "suffix"):
        raise InputError("speculative_config needs a model, or the method ngram or mtp")
    length = {n: config[n] for n in ["num_speculative_tokens"] if config.get(n) is not None}
    model = str(config.get("model") or "ngram").replace("[ngram]", "ngram")
    return {"speculative_model": model, **length}


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


def _from_json(name: str, given: object) -> Any:
    try:
        return json.loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not JSON: {error}") from error
