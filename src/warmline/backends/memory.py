"""The memory plan, made before anything is allocated."""

import math
from dataclasses import dataclass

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
    scratch: int
    block: int
    blocks: int

    @property
    def cache(self) -> int:
        return self.blocks * self.block

    @property
    def cache_tokens(self) -> int:
        return self.blocks * BLOCK_TOKENS

    @property
    def total(self) -> int:
        return self.weights + self.scratch + self.cache + MARGIN

    def check(self) -> None:
        if self.total > self.free:
            raise LoadError(
                f"this model needs {size_text(self.total)} of memory (weights "
                f"{size_text(self.weights)}, cache {size_text(self.cache)}, scratch "
                f"{size_text(self.scratch)}, margin {size_text(MARGIN)}), but only "
                f"{size_text(self.free)} is free; use a smaller model or dtype, or lower "
                "kv_cache_memory_bytes, max_model_len or max_num_batched_tokens"
            )


def plan_memory(
    *, free: int, weights: int, scratch: int, block: int, context_length: int, options: Options
) -> MemoryPlan:
    if options.kv_cache_memory_bytes is not None:
        blocks = options.kv_cache_memory_bytes // block
        if not blocks:
            raise LoadError(
                f"kv_cache_memory_bytes must hold at least one block, of {block:,} bytes"
            )
        return MemoryPlan(free, weights, scratch, block, blocks)

    spare = max(0, free - weights - scratch - MARGIN) // block
    context = math.ceil(context_length / BLOCK_TOKENS)
    # A context that the user asked for must fit. The model's own may be cut to what does.
    least = context if options.max_model_len else min(context, max(1, spare * 3 // 4))
    share = min(int(spare * DEFAULT_CACHE_SHARE), context * max(options.max_num_seqs, 64))
    return MemoryPlan(free, weights, scratch, block, max(least, share))


def size_text(size: int) -> str:
    return f"{size / 1e9:,.2f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"
