"""A benchmark's results as Markdown, with what a reader needs to compare them with their own."""

import math
import platform
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from statistics import median

from warmline.backends.memory import size_text
from warmline.runtime.loader import ModelPlan
from warmline.system.machine import all_cores, processor_name

COLUMN_WIDTH = 20


def describe(plan: ModelPlan) -> str:
    """A local model is named without its folder, which may hold the user's name."""
    summary, weights = plan.rank_plans[0].summary, Counter[str]()
    for module in plan.program.modules:
        weights[plan.precision[module.name]] += len(module.weights) * math.prod(module.weight.shape)
    shares = ((dtype, count / weights.total()) for dtype, count in weights.most_common())
    dtypes = ", ".join(f"{share:.0%} {dtype}" for dtype, share in shares if share >= 0.005)
    name = Path(plan.name).resolve().name if Path(plan.name).exists() else plan.name
    kernels = summary.get("instruction_set") or f"torch on {summary['device']}"
    ranks = f", {len(plan.rank_plans)} ranks" * (len(plan.rank_plans) > 1)
    return (
        f"- Warmline on {platform.system()}: {kernels}{ranks}\n"
        f"- {processor_name()}, {all_cores()} cores\n"
        f"- {name}: {size_text(plan.memory.weights)}, {dtypes}; {summary['cache_dtype']} KV cache"
    )


def header(names: Iterable[str]) -> str:
    titles = list(names)
    return f"{row('Threads', titles)}\n|{'-' * 8}:|" + f"{'-' * (COLUMN_WIDTH + 1)}:|" * len(titles)


def row(first: object, cells: Iterable[str]) -> str:
    return f"| {first:>7} |" + "".join(f" {cell:>{COLUMN_WIDTH}} |" for cell in cells)


def spread(runs: list[float]) -> str:
    digits = 0 if min(runs) >= 100 else 1
    return f"{median(runs):.{digits}f} ({min(runs):.{digits}f} to {max(runs):.{digits}f})"
