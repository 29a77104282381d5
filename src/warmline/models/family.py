"""What a model file declares, and the checked view of config.json that it reads."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from warmline.errors import LoadError
from warmline.program.ops import ActivationKind, Program

MAX_LAYERS = 1024

_ACTIVATIONS: Mapping[str, ActivationKind] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


@dataclass(frozen=True)
class Config:
    """A field that is null counts as absent. One with no default is required."""

    fields: Mapping[str, Any]
    max_model_len: int | None = None  # as the user asked

    def get(self, name: str, default: Any = None) -> Any:
        value = self.fields.get(name)
        return default if value is None else value

    def size(self, name: str, default: int | None = None, most: int = 2**24 - 1) -> int:
        value = self.get(name, default)
        if type(value) is not int or not 0 < value <= most:
            raise self.refuse(name, f"it must be an integer from 1 to {most:,}")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        value = self.get(name, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self.refuse(name, "it must be a positive number")
        return float(value)

    def flag(self, name: str, default: bool) -> bool:
        value = self.get(name, default)
        if value not in (True, False):
            raise self.refuse(name, "it must be true or false")
        return bool(value)

    def activation(self, name: str, default: str) -> ActivationKind:
        if kind := _ACTIVATIONS.get(str(self.get(name, default))):
            return kind
        raise self.refuse(name, f"the supported ones are {', '.join(_ACTIVATIONS)}")

    def context_length(self, default: int, most: int) -> int:
        if self.max_model_len and self.max_model_len > most:
            raise LoadError(
                f"max_model_len is {self.max_model_len:,}, "
                f"but this model has only {most:,} positions; lower it"
            )
        return self.max_model_len or default

    def refuse(self, name: str, reason: str) -> LoadError:
        found = (
            f"has {name} = {self.fields[name]!r:.80}" if name in self.fields else f"lacks {name}"
        )
        return LoadError(f"config.json {found}: {reason}")


@dataclass(frozen=True)
class Family:
    trace: Callable[[Config], Program]
    base_prefix: str  # which checkpoints saved without the head leave off their names
    keep_in_fp32: tuple[str, ...] = ()
