"""Finds the quantised modules among a checkpoint's tensors, and lists each as one weight."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from warmline.errors import LoadError
from warmline.weights.sources.safetensors.files import FLOAT_TYPES, FileTensor
from warmline.weights.sources.safetensors.layouts import LAYOUTS
from warmline.weights.sources.safetensors.quantization_config import Scheme
from warmline.weights.sources.safetensors.quantized import Parts, QuantizedMatrix

# The last parts of the names of tensors that only a quantised module has.
_WEIGHT_ROLES = frozenset(
    {"qweight", "qzeros", "g_idx", "weight_packed", "weight_shape", "weight_g_idx"}
    | {"weight_scale", "weight_scale_inv", "weight_zero_point"}
)


@dataclass(frozen=True)
class QuantizedModule:
    """Stands for the `weight` that a float checkpoint would have."""

    parts: Parts
    schemes: Sequence[Scheme]  # all that the config names

    @property
    def name(self) -> str:
        return f"{self.parts.module}.weight"

    @property
    def files(self) -> set[Path]:
        return {tensor.file for tensor in self.parts.tensors.values()}

    @property
    def shape(self) -> tuple[int, ...]:
        """For a draft head, whose config gives no sizes: by the first scheme that fits."""
        for scheme in self.schemes:
            try:
                matrix = LAYOUTS[scheme.layout](self.parts, scheme, *self._shape_under(scheme))
            except (LoadError, KeyError, ValueError, ZeroDivisionError):
                continue
            return matrix.outputs, matrix.inputs
        raise LoadError(f"the tensors of {self.parts.module} fit no scheme that the config names")

    def read(self) -> NDArray[np.float32]:
        return self.matrix(self.shape).decode(0, self.shape[0])

    def matrix(self, shape: tuple[int, ...]) -> QuantizedMatrix:
        """Under the scheme by which its tensors are a matrix of this shape."""
        if len(shape) != 2:
            raise LoadError(f"{self.name} is stored quantised, but only a matrix can be")
        problems = []
        for scheme in self.schemes:
            try:
                return LAYOUTS[scheme.layout](self.parts, scheme, *shape)
            except LoadError as error:
                problems.append(str(error))
        raise LoadError("\nOr, by another scheme: ".join([*dict.fromkeys(problems)][:3]))

    def _shape_under(self, scheme: Scheme) -> tuple[int, int]:
        tensors = self.parts.tensors
        codes = tensors.get("qweight") or tensors.get("weight_packed") or tensors["weight"]
        rows, columns = codes.shape
        per_element = (32 if codes.dtype == "I32" else 8) / scheme.bits
        if scheme.layout == "awq":
            return round(columns * per_element), rows
        if scheme.layout in ("gptq", "gptq_v2"):
            return columns, round(rows * per_element)
        return rows, round(columns * per_element)


def join_quantized(
    tensors: Mapping[str, FileTensor], schemes: Sequence[Scheme]
) -> dict[str, FileTensor | QuantizedModule]:
    modules = defaultdict[str, dict[str, FileTensor]](dict)
    for name, tensor in tensors.items():
        module, _, role = name.rpartition(".")
        modules[module][role] = tensor
    joined: dict[str, FileTensor | QuantizedModule] = {}
    for module, own in modules.items():
        has_codes = "weight" in own and own["weight"].dtype not in FLOAT_TYPES
        if has_codes or _WEIGHT_ROLES & own.keys():
            roles = [role for role in own if role in _WEIGHT_ROLES or role in ("weight", "scales")]
            parts = Parts(module, {role: own.pop(role) for role in roles})
            joined[f"{module}.weight"] = QuantizedModule(parts, schemes)
        joined |= {tensor.name: tensor for tensor in own.values()}
    return joined
