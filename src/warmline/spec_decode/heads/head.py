"""A draft head's checkpoint, and the programs that it is traced into."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from warmline.errors import LoadError
from warmline.models.family import Config
from warmline.program.ops import Concat, Embed, Module, Value
from warmline.program.program import Program
from warmline.program.tracer import Tracer
from warmline.weights.sources.gguf.file import GGUFTensor
from warmline.weights.sources.safetensors import StoredTensor

HIDDEN = "hidden"  # the store of the target's last hidden state, after its final norm
STATE = "state"  # the store in which a head leaves its own, for its next draft token


@dataclass(frozen=True)
class Head:
    programs: list[Program]  # one for each draft token
    repeats_last: bool  # whether the last program also drafts any further tokens
    reads: Mapping[str, Value]  # the target's hidden states, by store


@dataclass(frozen=True)
class HeadSource:
    """A head's files. Sizes come from its tensors where they can, since configs are often wrong."""

    config: Config
    tensors: Mapping[str, StoredTensor | GGUFTensor]
    target: Program
    borrowed: set[str] = field(default_factory=set)  # the target's modules that it uses, so far

    def count(self, pattern: str) -> int:
        """How many distinct values the pattern's group matches in the tensors' names."""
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
        """Embeds the token by the head's own table, or else by the target's."""
        if f"{name}.weight" in self.tensors:
            return t.embed(name, self.target.logits.width, self.shape(f"{name}.weight", 1))
        table = next(m for m in self.target.modules if isinstance(m, Embed) and m.by == "token")
        x = self._borrow(t, table)
        # Some families scale the embedding, and their heads were trained on that.
        after = self.target.ops[self.target.ops.index(table) + 1]
        return t.concat(x, factor=after.factor) if isinstance(after, Concat) else x

    def logits(self, t: Tracer, x: Value, name: str, ids: list[int] | None = None) -> Program:
        """Ends the program with its own LM head, which may cover only `ids`, or the target's."""
        vocabulary = self.target.logits.width
        if f"{name}.weight" not in self.tensors:
            self._borrow(t, self.target.head, x)
        elif ids is None or self.shape(f"{name}.weight", 0) == vocabulary != len(ids):
            self.linear(t, x, name, vocabulary)
        elif not 0 <= min(ids) <= max(ids) < vocabulary:
            raise LoadError("its vocabulary is not the model's: was it made for another tokenizer?")
        else:
            t.scatter_logits(self.linear(t, x, name, len(ids)), ids, vocabulary)
        return t.program(self.target.context_length)

    def integers(self, name: str) -> list[int] | None:
        if name not in self.tensors:
            return None
        return [int(value) for value in self.tensors[name].read().ravel()] or None

    def _borrow(self, t: Tracer, module: Module, *inputs: Value) -> Value:
        self.borrowed.add(module.name)
        return t.borrow(module, *inputs)
