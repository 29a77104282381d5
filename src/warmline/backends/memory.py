"""The memory plan, made before anything is allocated."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from warmline.engine.kv_cache.groups import Reach
from warmline.engine.step import BLOCK_TOKENS
from warmline.errors import LoadError
from warmline.runtime.options import Options

MARGIN = 300 * 10**6  # Python, the tokenizer and requests


@dataclass(frozen=True)
class MemoryPlan:
    """In bytes. Cache blocks become resident only as they are first used."""

    weights: int
    drafter: int  # its weights; its cache and scratch are counted with the target's
    adapters: int  # the largest that can be resident together
    scratch: int
    block: int
    passing_block: int
    free: int = 0
    margin: int = MARGIN
    cache_share: float = 0.25  # of what the rest leaves free, by default
    blocks: int = 0
    passing_blocks: int = 0

    @property
    def cache(self) -> int:
        return self.blocks * self.block + self.passing_blocks * self.passing_block

    @property
    def cache_tokens(self) -> int:
        return self.blocks * BLOCK_TOKENS

    @property
    def parts(self) -> dict[str, int]:
        names = ("weights", "drafter", "adapters", "cache", "scratch", "margin")
        return {name: getattr(self, name) for name in names}

    @property
    def total(self) -> int:
        return sum(self.parts.values())

    def check(self) -> None:
        if self.total > self.free:
            parts = ", ".join(f"{n} {size_text(size)}" for n, size in self.parts.items() if size)
            raise LoadError(
                f"this model needs {size_text(self.total)} of memory ({parts}), but only "
                f"{size_text(self.free)} is free; use a smaller model or dtype, or lower "
                "kv_cache_memory_bytes, max_model_len, max_cpu_loras or max_num_batched_tokens"
            )


def side_by_side(plans: Sequence[MemoryPlan]) -> MemoryPlan:
    """Of ranks that draw on the same memory, beside their driver."""
    sizes = ("weights", "drafter", "adapters", "scratch", "block", "passing_block", "margin")
    total = replace(
        plans[0], **{name: sum(getattr(plan, name) for plan in plans) for name in sizes}
    )
    return replace(total, margin=total.margin + MARGIN * (len(plans) > 1))


def plan_cache(plan: MemoryPlan, context_length: int, reach: Reach, options: Options) -> MemoryPlan:
    """Gives blocks to a plan that has none. Passing ones take up to half, or what is left over."""
    context = math.ceil(context_length / BLOCK_TOKENS)
    most, given = context * max(options.max_num_seqs, 64), options.kv_cache_memory_bytes
    spare = max(0, plan.free - plan.total)
    budget = int(spare * plan.cache_share) if given is None else given
    if reach.blocks:
        least = reach.share(context_length)
        least += reach.spare(options.max_num_batched_tokens) if given is None else 0
        count = max(budget // 2, budget - most * plan.block) // plan.passing_block
        plan = replace(plan, passing_blocks=max(least, min(count, most)))
    budget, spare = budget - plan.cache, spare - plan.cache

    if given is not None:
        if budget < plan.block:
            raise LoadError(
                f"kv_cache_memory_bytes must hold at least one block, "
                f"which takes {plan.cache + plan.block:,} bytes"
            )
        return replace(plan, blocks=budget // plan.block)
    # A context that the user asked for must fit. The model's own may be cut to what does.
    least = context if options.max_model_len else min(context, max(1, spare // plan.block * 3 // 4))
    return replace(plan, blocks=max(least, min(budget // plan.block, most)))


def size_text(size: int) -> str:
    return f"{size / 1e9:,.2f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"
