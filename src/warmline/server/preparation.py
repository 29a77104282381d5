"""Threads on which requests' prompts and grammars are made, so that quick ones pass slow ones."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from warmline.server.wire import Json, T

SMALL_BODY_BYTES = 2**13
SIZE_CLASS_BITS = 2  # so that bodies in one class differ by less than four times
# Where any of the APIs takes something that may become a grammar.
_GRAMMAR_FIELDS = (
    "tools", "response_format", "text", "output_config", "output_format", "structured_outputs",
    "grammar", "json_schema",
)  # fmt: skip


class PreparationPools:
    """A request waits only behind those of about its size, and with a grammar only if it has one.

    Size alone would not do: a short schema can be slow to compile.
    """

    def __init__(self) -> None:
        self.pending = Counter[str]()  # by model
        self._pools: defaultdict[tuple[int, bool], ThreadPoolExecutor] = defaultdict(
            lambda: ThreadPoolExecutor(2, "warmline-prepare")
        )

    async def run(self, make: Callable[[], T], body: Json, body_bytes: int, model: str) -> T:
        size_class = -(-(body_bytes // SMALL_BODY_BYTES).bit_length() // SIZE_CLASS_BITS)
        pool = self._pools[size_class, any(body.get(name) for name in _GRAMMAR_FIELDS)]
        self.pending[model] += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(pool, make)
        finally:
            self.pending[model] -= 1
