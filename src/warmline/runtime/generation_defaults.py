"""A model's end tokens and default sampling settings, from its generation config."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from warmline.inputs.tokenizer import Tokenizer
from warmline.sampling_params import SamplingParams


def with_overrides(generation: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    # The model's do_sample=False would otherwise silence the user's temperature.
    sampled = {"do_sample": True} if "temperature" in overrides else {}
    return {**generation, **sampled, **overrides}


def end_tokens(
    tokenizer: Tokenizer, special: Mapping[str, str], configs: Iterable[Mapping[str, Any]]
) -> frozenset[int]:
    """All that the tokenizer's settings or any of the configs name."""
    ends: list[Any] = [tokenizer.id_of(special.get(f"{n}_token")) for n in ("eos", "eot")]
    for config in configs:
        listed = config.get("eos_token_id")
        ends += listed if isinstance(listed, list) else [listed]
        ends += _stops(config, tokenizer).values()
    return frozenset(token for token in ends if isinstance(token, int) and token >= 0)


def default_params(generation: Mapping[str, Any], tokenizer: Tokenizer) -> SamplingParams:
    stop = [text for text, token in _stops(generation, tokenizer).items() if token is None]
    return replace(SamplingParams.from_generation_config(generation), stop=stop or None)


def with_chat_defaults(params: SamplingParams, defaults: SamplingParams) -> SamplingParams:
    """For the terminal and the page. At the APIs' temperature of 1, a small model often strays."""
    params = params.filled_from(defaults)
    if params.temperature is not None:
        return params
    return params.filled_from(SamplingParams(temperature=0.5, top_p=0.9, min_p=0.1))


def _stops(config: Mapping[str, Any], tokenizer: Tokenizer) -> dict[str, int | None]:
    """Each stop string, with its id if it is a special token, which a reply's text never shows."""
    texts = SamplingParams(stop=config.get("stop_strings")).stop_strings
    ids = {text: tokenizer.id_of(text) for text in texts}
    return {text: id if id in tokenizer.special_ids else None for text, id in ids.items()}
