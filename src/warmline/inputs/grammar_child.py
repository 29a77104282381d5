"""Compiles a new grammar on trial, in a sandbox process that may crash without harm.

llguidance can't be interrupted, and its own limits miss grammars that overflow its stack or take
any amount of time and memory to compile.
"""

import json
import resource
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from llguidance.gbnf_to_lark import any_to_lark

# For the trial and the reply alike. A row's items are the alternatives at one point, and each
# optional property of an object makes four.
LIMITS = LLParserLimits(max_items_in_row=16_000, verbose_errors=False)


def as_lark(grammar: str) -> str:
    return any_to_lark(grammar)


def problem_with(source: str, outline: str) -> str:
    """Empty if it compiles, for the vocabulary that is outlined."""
    problem = _short_stack().submit(_compile, source, outline).result()
    # The trial's vocabulary is partial, so it can't show that no token fits.
    return "" if problem.startswith("NoExtensionBias") else problem


def _compile(source: str, outline: str) -> str:
    matcher = LLMatcher(_stand_in(outline), source, log_level=0, limits=LIMITS)
    matcher.compute_bitmask()
    return matcher.get_error()


@cache
def _short_stack() -> ThreadPoolExecutor:
    """A thread with half of what the engine's have, which is 2 MiB where no limit is set."""
    stack, _ = resource.getrlimit(resource.RLIMIT_STACK)
    threading.stack_size(2**20 * (min(stack // 2**21, 4) if stack >= 2**21 else 1))
    return ThreadPoolExecutor(1)


@lru_cache(maxsize=1)
def _stand_in(outline: str) -> LLTokenizer:
    size, spelled, special, eos = json.loads(outline)
    known = {id: bytes.fromhex(token) for id, token in spelled}

    class Vocabulary:
        tokens = tuple(known.get(id, b"") for id in range(size))
        special_token_ids, eos_token_id, bos_token_id = special, eos, None

    return LLTokenizer(TokenizerWrapper(Vocabulary), slices=[])
