"""What an adapter does to one module."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmline.program.ops import Embed, Experts, Linear, Module, Norm
from warmline.weights.checkpoint import Checkpoint

Array = NDArray[Any]


@dataclass(frozen=True)
class Expert(Linear):
    """One expert of the `Experts` module named `of`. An adapter patches it as any other linear."""

    of: str
    index: int

    @classmethod
    def each_of(cls, module: Experts) -> list["Expert"]:
        output = replace(module.output, width=module.weight.shape[0])
        return [
            cls((), output, module.name.replace("*", str(index)), weight, bias, module.name, index)
            for index, (weight, bias) in enumerate(zip_longest(module.weights, module.biases))
        ]


@dataclass
class Patch:
    """Turns the module's output y for input x into (y + up @ down @ x) * scale + shift.

    `down` and `up` are LoRA's A and B. `weight` replaces the module's own, as `modules_to_save`
    does. Matrices are laid out as the module's weight is: an embedding's `down` has a row per id.
    """

    module: Module
    weight: Array | None = None
    bias: Array | None = None  # in place of the module's own
    down: Array | None = None
    up: Array | None = None  # already multiplied by alpha / rank, as is `up_bias`
    up_bias: Array | None = None
    magnitude: Array | None = None  # DoRA: the L2 norm that each output's weights are scaled to

    @property
    def has_scale(self) -> bool:
        return (self.weight if isinstance(self.module, Norm) else self.magnitude) is not None

    @property
    def has_shift(self) -> bool:
        if self.bias is not None or self.up_bias is not None:
            return True
        disturbs_bias = self.magnitude is not None or self.weight is not None
        return disturbs_bias and bool(self.module.bias) and not isinstance(self.module, Norm)

    @property
    def traced_name(self) -> str:
        """Of the program's module that it changes."""
        return self.module.of if isinstance(self.module, Expert) else self.module.name

    def own_module(self, shards: Mapping[str, Module]) -> Module:
        """One tensor-parallel rank's shard of the module, given that rank's modules by name."""
        own = shards[self.traced_name]
        if not isinstance(self.module, Expert):
            return own
        weight = replace(self.module.weight, shape=own.weight.shape, part=own.weight.part)
        output = replace(own.output, width=weight.shape[0])
        return replace(self.module, weight=weight, output=output)

    def matrices(self, own: Module) -> dict[str, Array]:
        """By field name, cut to `own`: one tensor-parallel rank's shard of the module."""
        found = (
            {}
            if isinstance(own, Norm)
            else {"weight": self.weight, "down": self.down, "up": self.up}
        )
        return {
            r: m if r == "down" else own_rows(m, own) for r, m in found.items() if m is not None
        }

    def scale_and_shift(self, checkpoint: Checkpoint) -> tuple[Array | None, Array | None]:
        """Per output channel. For a normalisation layer, they are its new weight and bias."""
        if isinstance(self.module, Norm):
            return self.weight, self.bias
        scale = None if self.magnitude is None else self.magnitude / self._norms(checkpoint)
        if not self.has_shift:
            return scale, None
        old = checkpoint.read(self.module.bias) if self.module.bias else np.zeros(1)
        shift = old if self.bias is None else self.bias
        if self.weight is None:  # then y has the old bias in it, which is scaled with the rest
            shift = shift - old * (1 if scale is None else scale)
        return scale, shift if self.up_bias is None else shift + self.up_bias

    def _norms(self, checkpoint: Checkpoint) -> Array:
        """L2 norm of each output's merged weights, in float64 so that BLAS can't alter bits."""
        assert self.down is not None and self.up is not None
        down, up = self.down.astype(np.float64), self.up.astype(np.float64)
        is_table = isinstance(self.module, Embed)
        squares = np.zeros(self.module.output.width)
        for rows in row_runs(self.module):
            base = (
                checkpoint.read(self.module.weight, rows)
                if self.weight is None
                else self.weight[rows]
            )
            if is_table:
                squares += np.square(base + down[rows] @ up.T).sum(axis=0)
            else:
                squares[rows] = np.square(base + up[rows] @ down).sum(axis=1)
        return np.sqrt(squares)


def own_rows(values: Array, own: Module) -> Array:
    part = own.weight.part
    return np.concatenate([values[run.start : run.stop] for run in part.runs]) if part else values


def row_runs(module: Module) -> list[slice]:
    """Splits the weight's rows into slices of about a million values, to bound memory."""
    rows, height = module.weight.shape[0], max(1, 2**20 // module.weight.shape[-1])
    return [slice(start, start + height) for start in range(0, rows, height)]
