"""Resolves `dtype`, `keep_in_fp32` and `precision` into one dtype for each module."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from types import MappingProxyType

from warmline.errors import LoadError
from warmline.program.ops import Embed, Experts, Linear, Module
from warmline.weights.checkpoint import Checkpoint
from warmline.weights.formats.format import WeightFormat

PrecisionPlan = Mapping[str, str]  # by module: a dtype, or the name of its stored format
QUANTIZED = ("int4", "int8")


@dataclass(frozen=True)
class PrecisionConfig:
    dtype: str
    overrides: tuple[tuple[str, str], ...] = ()  # a pattern of modules, and their dtype
    keeps_stored: bool = False  # `dtype` then applies only to checkpoints that are all floats


def plan_precision(
    modules: Sequence[Module],
    checkpoint: Checkpoint,
    config: PrecisionConfig,
    family_fp32: Sequence[str],
) -> PrecisionPlan:
    """Later rules win: `dtype`, the family's float32 list, the overrides in order."""
    dtype = config.dtype
    if config.keeps_stored and any(checkpoint.format(module.weight) for module in modules):
        plan = {module.name: _as_stored(module, checkpoint) for module in modules}
    else:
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


def stored_format(
    module: Module, plan: PrecisionPlan, checkpoint: Checkpoint
) -> WeightFormat | None:
    """The format of a module that the plan runs as its checkpoint stores it."""
    format = checkpoint.format(module.weight)
    return format if format and format.name == plan[module.name] else None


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


def _as_stored(module: Module, checkpoint: Checkpoint) -> str:
    if not isinstance(module, Linear | Experts | Embed):
        return "float32"
    format, *others = {checkpoint.format(tensor) for tensor in module.weights}
    if others or (format and not format.has_kernel(module.weight.shape[1])):
        return "float32"
    # Columns out of order are put right as the input is quantised, and these two never do that.
    reads_floats = format and (isinstance(module, Embed) or format.name == "fp8")
    if reads_floats and any(checkpoint.input_order(t) is not None for t in module.weights):
        return "float32"
    return format.name if format else checkpoint.dtype(module.weight)


def _nearest(dtype: str, module: Module, checkpoint: Checkpoint) -> str:
    """Only linears are read in full for each token, so only they gain speed from quantising.

    At 4 bits memory is the point too, and an int8 embedding shares the array of a tied head.
    """
    if isinstance(module, Linear | Experts):
        return dtype
    if isinstance(module, Embed):
        return {"int8": _as_stored(module, checkpoint), "int4": "int8"}.get(dtype, dtype)
    return "float32"
