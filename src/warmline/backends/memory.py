"""The memory plan, made before anything is allocated."""

import math
from dataclasses import dataclass, replace

from warmline.engine.step import BLOCK_TOKENS
from warmline.errors import LoadError
from warmline.options import Options

MARGIN = 300 * 10**6  # Python, the tokenizer and requests
DEFAULT_CACHE_SHARE = 0.25  # of what the rest leaves free


@dataclass(frozen=True)
class MemoryPlan:
    """In bytes. Cache blocks become resident only as they are first used."""

    free: int
    weights: int
    drafter: int  # its weights; its cache and scratch are counted with the target's
    adapters: int  # the largest that can be resident together
    scratch: int
    block: int
    blocks: int = 0

    @property
    def cache(self) -> int:
        return self.blocks * self.block

    @property
    def cache_tokens(self) -> int:
        return self.blocks * BLOCK_TOKENS

    @property
    def parts(self) -> dict[str, int]:
        names = ("weights", "drafter", "adapters", "cache", "scratch")
        return {name: getattr(self, name) for name in names} | {"margin": MARGIN}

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


def plan_cache(plan: MemoryPlan, context_length: int, options: Options) -> MemoryPlan:
    """Gives blocks to a plan that has none."""
    if options.kv_cache_memory_bytes is not None:
        if options.kv_cache_memory_bytes < plan.block:
            raise LoadError(
                f"kv_cache_memory_bytes must hold at least one block, of {plan.block:,} bytes"
            )
        return replace(plan, blocks=options.kv_cache_memory_bytes // plan.block)

    spare = max(0, plan.free - plan.total) // plan.block
    context = math.ceil(context_length / BLOCK_TOKENS)
    # A context that the user asked for must fit. The model's own may be cut to what does.
    least = context if options.max_model_len else min(context, max(1, spare * 3 // 4))
    share = min(int(spare * DEFAULT_CACHE_SHARE), context * max(options.max_num_seqs, 64))
    return replace(plan, blocks=max(least, share))


def size_text(size: int) -> str:
    return f"{size / 1e9:,.2f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"
