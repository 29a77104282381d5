"""How a request's tokens are chosen, and when they end."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from warmline.errors import InputError, check_choice, check_integer, check_number

MAX_CHOICES = 1024
MAX_STOP_STRINGS = 256
MAX_STOP_LENGTH = 1024
MAX_STOP_TOKENS = 1024


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """What a reply must be. Give exactly one."""

    json: Mapping[str, Any] | str | None = None  # a JSON schema
    json_object: bool | None = None  # any JSON object
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None  # in Lark or GBNF

    def __post_init__(self) -> None:
        if sum(value is not None and value is not False for value in vars(self).values()) != 1:
            raise InputError(f"structured_outputs needs exactly one of {', '.join(vars(self))}")
        if not isinstance(self.regex, str | None) or not isinstance(self.grammar, str | None):
            raise InputError("in structured_outputs, regex and grammar are strings")
        is_list = isinstance(self.choice, list | tuple) and len(self.choice) > 0
        if self.choice is not None and not (
            is_list and all(isinstance(c, str) for c in self.choice)
        ):
            raise InputError("in structured_outputs, choice is a list of strings")


@dataclass(kw_only=True)
class SamplingParams:
    """A setting left at `None` comes from the model's generation_config.json, if it is there."""

    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    n: int = 1
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    structured_outputs: StructuredOutputsParams | None = None  # or a dict of its fields
    skip_special_tokens: bool = True
    prediction: str | None = None  # a predicted output, used only for draft tokens

    def __post_init__(self) -> None:
        check_integer("n", self.n, 1, MAX_CHOICES)
        check_number("presence_penalty", self.presence_penalty, -2, 2)
        check_number("frequency_penalty", self.frequency_penalty, -2, 2)
        check_choice("ignore_eos", self.ignore_eos, (True, False))
        check_choice("skip_special_tokens", self.skip_special_tokens, (True, False))
        for name, least, most in (
            ("max_tokens", 0, 2**63),
            ("min_tokens", 0, 2**30),
            ("top_k", -1, 2**31 - 1),
            ("seed", -(2**63), 2**64 - 1),
            ("logprobs", -1, 2**31 - 1),
            ("prompt_logprobs", -1, 2**31 - 1),
        ):
            if getattr(self, name) is not None:
                check_integer(name, getattr(self, name), least, most)
        for name, lowest, highest in (
            ("temperature", 0, 1e6),
            ("top_p", 1e-12, 1),
            ("min_p", 0, 1),
            ("repetition_penalty", 1e-6, 1e6),
        ):
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name), lowest, highest)
        if self.max_tokens is not None and (self.min_tokens or 0) > self.max_tokens:
            raise InputError(f"min_tokens {self.min_tokens} is above max_tokens {self.max_tokens}")
        if not isinstance(self.prediction, str | None):
            raise InputError("prediction must be text")
        self._check_collections()
        if not isinstance(self.structured_outputs, StructuredOutputsParams | None):
            try:
                self.structured_outputs = StructuredOutputsParams(**self.structured_outputs)
            except TypeError as error:
                raise InputError(f"structured_outputs can't be read: {error}") from error

    def _check_collections(self) -> None:
        if not isinstance(self.stop, str | list | tuple | None):
            raise InputError("stop must be a string or a list of strings")
        if len(self.stop_strings) > MAX_STOP_STRINGS:
            raise InputError(f"stop has more than {MAX_STOP_STRINGS} strings")
        if not all(isinstance(s, str) and 0 < len(s) <= MAX_STOP_LENGTH for s in self.stop_strings):
            raise InputError(f"each stop must be a string of 1 to {MAX_STOP_LENGTH} characters")
        if not isinstance(self.stop_token_ids, list | tuple | None):
            raise InputError("stop_token_ids must be a list of token ids")
        if len(self.stop_token_ids or ()) > MAX_STOP_TOKENS:
            raise InputError(f"stop_token_ids has more than {MAX_STOP_TOKENS:,} ids")
        for token in self.stop_token_ids or ():
            check_integer("each of stop_token_ids", token, 0)
        if not isinstance(self.logit_bias, Mapping | None):
            raise InputError("logit_bias must map token ids to numbers")
        for token, bias in (self.logit_bias or {}).items():
            check_integer("each key of logit_bias", token, 0)
            check_number(f"logit_bias[{token}]", bias, -math.inf, math.inf)

    @property
    def stop_strings(self) -> Sequence[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or ()

    @classmethod
    def from_generation_config(cls, config: Mapping[str, Any]) -> Self:
        names = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
        settings: dict[str, Any] = {name: config.get(name) for name in names}
        if config.get("do_sample") is False:
            settings["temperature"] = 0
        return cls(max_tokens=config.get("max_new_tokens"), **settings)

    def filled_from(self, defaults: Self) -> Self:
        """A checked copy, with `defaults` where this has `None`."""
        unset = {name: value for name, value in vars(defaults).items() if vars(self)[name] is None}
        return replace(self, **unset)
