"""What a model file declares, and the checked view of config.json that it reads."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from warmline.errors import LoadError
from warmline.program.ops import ActivationKind, Value
from warmline.program.program import Program
from warmline.program.tracer import Tracer

MAX_LAYERS = 1024

T = TypeVar("T")

# Fields that change the arithmetic in some implementation, and the value at which they don't.
_NEUTRAL: Mapping[str, object] = {
    "attention_chunk_size": None,
    "attn_logit_softcapping": None,
    "attn_output_gate": True,
    "block_use_swiglu": True,
    "clip_qkv": None,
    "dual_chunk_attention_config": None,
    "final_logit_softcapping": None,
    "is_causal": True,
    "llama_4_scaling": None,
    "normalization_function": "rmsnorm",
    "per_layer_config": {},
    "rope_interleaved": False,
    "use_bidirectional_attention": False,
    "use_pos_enc": True,
}

_ACTIVATIONS: Mapping[str, ActivationKind] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "relu2": "relu2",
}


@dataclass(frozen=True)
class Config:
    """A field that is null counts as absent. One with no default is required."""

    fields: Mapping[str, Any]
    max_model_len: int | None = None  # as the user asked
    file: str = "config.json"

    def get(self, name: str, default: Any = None) -> Any:
        value = self.fields.get(name)
        return default if value is None else value

    def size(
        self, name: str, default: int | None = None, most: int = 2**24 - 1, least: int = 1
    ) -> int:
        value = self.get(name, default)
        if type(value) is not int or not least <= value <= most:
            raise self.refuse(name, f"it must be an integer from {least} to {most:,}")
        return value

    def divisor(self, name: str, heads: int) -> int:
        if heads % (value := self.size(name, heads)):
            raise self.refuse(name, f"it must divide the {heads} heads")
        return value

    def experts(self, count: int, top_k: int) -> tuple[int, int]:
        """The number of experts, and the router's top k. The arguments are defaults."""
        name = "num_experts" if self.get("num_experts") else "num_local_experts"
        count = self.size(name, count, most=4096)
        return count, self.size("num_experts_per_tok", top_k, most=count)

    def for_layer(self, name: str, index: int, default: T, known: tuple[T, ...]) -> T:
        if (listed := self.get(name)) is None:
            return default
        if not isinstance(listed, list) or index >= len(listed) or listed[index] not in known:
            raise self.refuse(name, f"it must list one of {known} for each layer")
        return known[known.index(listed[index])]

    def section(self, name: str) -> "Config":
        if not isinstance(fields := self.get(name, {}), Mapping):
            raise self.refuse(name, "it must be an object")
        return Config(fields, file=self.file)

    def with_aliases(self, **aliases: str) -> "Config":
        """Gives fields the values that the checkpoint has under other names."""
        found = {name: self.get(other) for name, other in aliases.items() if self.get(other)}
        return replace(self, fields={**self.fields, **found})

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

    def choice(self, name: str, known: tuple[str, ...]) -> str:
        """The first is the default."""
        if (value := self.get(name, known[0])) not in known:
            raise self.refuse(name, f"the supported ones are {', '.join(known)}")
        return str(value)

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
        return LoadError(f"{self.file} {found}: {reason}")


@dataclass(frozen=True)
class Family:
    trace: Callable[[Config], Program]
    defaults: Mapping[str, Any] = field(default_factory=dict)  # of fields that a config leaves out
    base_prefix: str = "model."  # absent from the names in a checkpoint that has no LM head
    keep_in_fp32: tuple[str, ...] = ()
    implements: tuple[str, ...] = ()  # those of the `_NEUTRAL` fields that it supports
    spare: str = ""  # a regular expression for tensors that it is right to leave unused
    # From hidden states to the logits of so many labels. A decoder's is one linear, `score`.
    classifier: Callable[[Tracer, Config, Value, int], Value] | None = None

    def check(self, config: Config) -> None:
        for name, neutral in _NEUTRAL.items():
            if name not in self.implements and config.get(name, neutral) != neutral:
                raise config.refuse(name, "it changes the arithmetic, and is not implemented")
