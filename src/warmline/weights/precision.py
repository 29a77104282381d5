"""Resolves `dtype`, `keep_in_fp32` and `precision` into one dtype for each module."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from types import MappingProxyType

from warmline.errors import LoadError
from warmline.program.ops import Embed, Experts, Linear, Module
from warmline.weights.checkpoint import Checkpoint

PrecisionPlan = Mapping[str, str]
QUANTIZED = ("int4", "int8")


@dataclass(frozen=True)
class PrecisionConfig:
    dtype: str
    overrides: tuple[tuple[str, str], ...] = ()  # a pattern of modules, and their dtype


def plan_precision(
    modules: Sequence[Module],
    checkpoint: Checkpoint,
    config: PrecisionConfig,
    family_fp32: Sequence[str],
) -> PrecisionPlan:
    """Later rules win: `dtype`, the family's float32 list, the overrides in order."""
    dtype = config.dtype
    plan = {module.name: _nearest(dtype, module, checkpoint) for module in modules}
    if dtype == "int4":
        plan |= dict.fromkeys(_hurt_most_by_4_bits(plan), "int8")
    for module in modules:
        if any(matches(pattern, module.name) for pattern in family_fp32):
            plan[module.name] = "float32"

    for pattern, dtype in config.overrides:
        matched = [module for module in modules if matches(str(pattern), module.name)]
        if not matched:
            raise LoadError(
                f"the pattern {pattern!r} matches no module; a pattern is whole dotted parts of "
                f"a name such as {modules[len(modules) // 2].name}"
            )
        chosen = {module.name: _nearest(dtype, module, checkpoint) for module in matched}
        if dtype not in chosen.values():
            raise LoadError(
                f"no module that matches {pattern!r} can be {dtype}: "
                "norms are always float32, and embeddings are quantised only beside int4"
            )
        plan |= chosen
    return MappingProxyType(plan)


def matches(pattern: str, name: str) -> bool:
    """Whether the pattern's dotted parts are a run of the name's. A part may have wildcards."""
    wanted, parts = pattern.split("."), name.split(".")
    return any(
        all(map(fnmatchcase, parts[start:], wanted))
        for start in range(len(parts) - len(wanted) + 1)
    )


def _hurt_most_by_4_bits(plan: PrecisionPlan) -> list[str]:
    """For the bytes saved. In a shallow model, the outer layers would be too much of it."""
    layers = {name: int(found[1]) for name in plan if (found := re.search(r"\.(\d+)\.", name))}
    last = max(layers.values(), default=0)
    outer = (0, last) if last >= 11 else ()
    return [
        name
        for name, dtype in plan.items()
        if dtype == "int4"
        and (name.split(".")[-1] in ("lm_head", "v_proj") or layers.get(name) in outer)
    ]


def _nearest(dtype: str, module: Module, checkpoint: Checkpoint) -> str:
    """Only linears are read in full for each token, so only they gain speed from quantising.

    At 4 bits memory is the point too, and an int8 embedding shares the array of a tied head.
    """
    if isinstance(module, Linear | Experts):
        return dtype
    if isinstance(module, Embed):
        return {"int8": checkpoint.dtype(module.weight), "int4": "int8"}.get(dtype, dtype)
    return "float32"
