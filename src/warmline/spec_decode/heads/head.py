"""What a head's file is given, and what it gives back."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from warmline.errors import LoadError
from warmline.models.family import Config
from warmline.program.ops import Embed, Join, Module, Value
from warmline.program.program import Program
from warmline.program.tracer import Tracer
from warmline.weights.sources.safetensors import StoredTensor

HIDDEN = "hidden"  # the store of the target's last hidden state, after its final norm
STATE = "state"  # the store in which a head leaves its own, for its next guess


@dataclass(frozen=True)
class Head:
    programs: list[Program]  # one for each guess
    repeats_last: bool  # for any further guesses
    reads: Mapping[str, Value]  # of the target, by store


@dataclass(frozen=True)
class HeadSource:
    """Sizes come from the tensors where they can, since configs are often wrong."""

    config: Config
    tensors: Mapping[str, StoredTensor]
    target: Program
    borrowed: set[str] = field(default_factory=set)  # grows as the head is traced

    def count(self, pattern: str) -> int:
        """How many numbers the pattern's group takes, over the tensors' names."""
        return len({found[1] for name in self.tensors if (found := re.match(pattern, name))})

    def shape(self, name: str, axis: int) -> int:
        if name not in self.tensors or len(self.tensors[name].shape) <= axis:
            raise LoadError(f"its layout is not known: it has no matrix {name}")
        return self.tensors[name].shape[axis]

    def check_hidden_size(self, size: int) -> None:
        if size != self.target.hidden.width:
            raise LoadError(
                f"it reads a hidden size of {size}, but the model's is {self.target.hidden.width}"
            )

    def linear(self, t: Tracer, x: Value, name: str, width: int) -> Value:
        return t.linear(x, name, width, bias=f"{name}.bias" in self.tensors)

    def embed(self, t: Tracer, name: str) -> Value:
        """Its own table, or else the target's."""
        if f"{name}.weight" in self.tensors:
            return t.embed(name, self.target.logits.width, self.shape(f"{name}.weight", 1))
        table = next(m for m in self.target.modules if isinstance(m, Embed) and not m.by_position)
        x = self._borrow(t, table)
        # Some families scale it at once, and their heads were trained on that.
        after = self.target.ops[self.target.ops.index(table) + 1]
        return t.join(x, factor=after.factor) if isinstance(after, Join) else x

    def logits(self, t: Tracer, x: Value, name: str, ids: list[int] | None = None) -> Program:
        """By its own matrix, which may cover only `ids`, or else by the target's."""
        vocabulary = self.target.logits.width
        if f"{name}.weight" not in self.tensors:
            self._borrow(t, self.target.head, x)
        elif ids is None or self.shape(f"{name}.weight", 0) == vocabulary != len(ids):
            self.linear(t, x, name, vocabulary)
        elif not 0 <= min(ids) <= max(ids) < vocabulary:
            raise LoadError("its vocabulary is not the model's: was it made for another tokenizer?")
        else:
            t.spread(self.linear(t, x, name, len(ids)), ids, vocabulary)
        return t.program(self.target.context_length)

    def integers(self, name: str) -> list[int] | None:
        if name not in self.tensors:
            return None
        return [int(value) for value in self.tensors[name].read().ravel()] or None

    def _borrow(self, t: Tracer, module: Module, *inputs: Value) -> Value:
        self.borrowed.add(module.name)
        return t.borrow(module, *inputs)
