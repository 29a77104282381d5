"""The memory plan, made before anything is allocated."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from warmline.engine.kv_cache.spec import WindowSpec
from warmline.engine.step import BLOCK_TOKENS
from warmline.errors import LoadError
from warmline.program.ops import CacheGroup

MARGIN = 300 * 10**6  # Python, the tokenizer and requests


@dataclass(frozen=True)
class MemoryConfig:
    kv_cache_memory_bytes: int | None
    max_model_len: int | None  # if the user named one
    max_num_seqs: int
    max_num_batched_tokens: int


@dataclass(frozen=True)
class MemoryBudget:
    """What a server's models may take together."""

    size: int
    is_shared: bool  # so one model's long context must leave room for others


@dataclass(frozen=True)
class MemoryPlan:
    """In bytes. KV cache blocks become resident only as they are first used."""

    weights: int
    drafter: int  # its weights; its KV cache and scratch are counted with the target's
    adapters: int  # the largest that can be resident together
    scratch: int
    block_bytes: tuple[int, ...]  # by KV cache group
    paging: int = 0  # to read one adapter's files, while it is paged into a LoRA slot
    free: int = 0
    margin: int = MARGIN
    cache_share: float = 0.25  # the KV cache's default share of what the rest leaves free
    num_blocks: tuple[int, ...] = (0,) * len(CacheGroup)

    @property
    def cache(self) -> int:
        return sum(n * size for n, size in zip(self.num_blocks, self.block_bytes, strict=True))

    @property
    def cache_tokens(self) -> int:
        return self.num_blocks[CacheGroup.FULL] * BLOCK_TOKENS

    @property
    def parts(self) -> dict[str, int]:
        names = ("weights", "drafter", "adapters", "paging", "cache", "scratch", "margin")
        return {name: getattr(self, name) for name in names}

    @property
    def total(self) -> int:
        return sum(self.parts.values())

    def with_blocks(self, group: CacheGroup, count: int) -> "MemoryPlan":
        counts = (count if g is group else self.num_blocks[g] for g in CacheGroup)
        return replace(self, num_blocks=tuple(counts))

    def check(self) -> None:
        if self.total > self.free:
            parts = ", ".join(f"{n} {size_text(size)}" for n, size in self.parts.items() if size)
            raise LoadError(
                f"this model needs {size_text(self.total)} of memory ({parts}), but only "
                f"{size_text(self.free)} is free; use a smaller model or dtype, or lower "
                "kv_cache_memory_bytes, max_model_len, max_cpu_loras or max_num_batched_tokens"
            )


def sum_over_ranks(plans: Sequence[MemoryPlan]) -> MemoryPlan:
    """For ranks that draw on the same memory, with a margin for their driver's process."""
    return replace(
        plans[0],
        weights=sum(plan.weights for plan in plans),
        drafter=sum(plan.drafter for plan in plans),
        adapters=sum(plan.adapters for plan in plans),
        scratch=sum(plan.scratch for plan in plans),
        block_bytes=tuple(sum(plan.block_bytes[group] for plan in plans) for group in CacheGroup),
        margin=sum(plan.margin for plan in plans) + MARGIN * (len(plans) > 1),
    )


def plan_kv_cache(
    plan: MemoryPlan,
    context_length: int,
    specs: Sequence[WindowSpec],
    config: MemoryConfig,
    is_shared: bool = False,
) -> MemoryPlan:
    """Gives blocks to a plan that has none.

    The window and recurrent groups share half of the budget, or all that full attention can't use.
    """
    context, block = math.ceil(context_length / BLOCK_TOKENS), plan.block_bytes[CacheGroup.FULL]
    most, given = context * max(config.max_num_seqs, 64), config.kv_cache_memory_bytes
    spare = max(0, plan.free - plan.total)
    budget = int(spare * plan.cache_share) if given is None else given
    for spec in specs:
        least = spec.reserved_blocks(context_length)
        least += spec.prefill_blocks(config.max_num_batched_tokens) if given is None else 0
        count = (
            max(budget // 2, budget - most * block) // len(specs) // plan.block_bytes[spec.group]
        )
        plan = plan.with_blocks(spec.group, max(least, min(count, most)))
    budget, spare = budget - plan.cache, spare - plan.cache

    if given is not None:
        if budget < block:
            raise LoadError(
                f"kv_cache_memory_bytes must hold at least one block, "
                f"which takes {plan.cache + block:,} bytes"
            )
        return plan.with_blocks(CacheGroup.FULL, budget // block)
    # Room is planned for a context that the user asked for. The model's own is cut to what fits.
    affordable = budget // block if is_shared else spare // block * 3 // 4
    least = context if config.max_model_len else min(context, max(1, affordable))
    return plan.with_blocks(CacheGroup.FULL, max(least, min(budget // block, most)))


def size_text(size: int) -> str:
    return f"{size / 1e9:,.2f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"
