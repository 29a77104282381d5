"""Float weights for the texts on which an int8 encoder strays furthest.

Pooling averages the rounding errors of a text's tokens. A text of a word or two, or of one word
repeated, has too few for that, so by default it runs on a second copy of the linears, in 16 bits.
The choice depends on the text alone, so its bits are still the same in any batch.
"""

from dataclasses import replace
from types import MappingProxyType

from warmline.weights.network import Network

MIN_DISTINCT_TOKENS = 8  # for int8, special ones included
FLOAT_PROGRAM = 1  # as `Step.program` counts


def float_network(target: Network) -> Network | None:
    """It borrows every module that is not int8. None if that is all of them."""
    floats = {
        module.name: "bfloat16"
        if target.checkpoint.dtype(module.weight) == "bfloat16"
        else "float16"
        for module in target.modules
        if target.precision[module.name] == "int8"
    }
    precision = MappingProxyType({**target.precision, **floats})
    borrowed = frozenset(target.precision.keys() - floats.keys())
    return replace(target, precision=precision, borrowed=borrowed) if floats else None


def is_short(tokens: list[int]) -> bool:
    return len(set(tokens)) < MIN_DISTINCT_TOKENS
