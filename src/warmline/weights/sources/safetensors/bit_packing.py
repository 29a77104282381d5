"""Rearranges small codes within their 32-bit words, many times quicker than unpacking them.

Codes are a little-endian stream of `bits` each, so every 32 codes fill `bits` whole words.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

_TILE = 16  # rows transposed at a time, so that the cache lines being read stay in the cache


def word_count(codes: int, bits: int) -> int:
    return math.ceil(codes * bits / 32)


def word_span(start: int, stop: int, bits: int) -> tuple[slice, slice]:
    """The whole words that hold these codes, and the codes' places among those words' codes."""
    first, end = start // 32, math.ceil(stop / 32)
    return slice(first * bits, end * bits), slice(start - first * 32, stop - first * 32)


def as_bytes(words: NDArray[Any]) -> NDArray[np.uint8]:
    return np.ascontiguousarray(words).view(np.uint8)


def transposed(matrix: NDArray[Any]) -> NDArray[Any]:
    result = np.empty(matrix.shape[::-1], matrix.dtype)
    for start in range(0, len(matrix), _TILE):
        result[:, start : start + _TILE] = matrix[start : start + _TILE].T
    return result


def pair_nibbles(a: NDArray[Any], b: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Bytes of a's and b's low nibbles, and bytes of their high ones. a's is the lower in each."""
    low = a.dtype.type(int("0F" * a.itemsize, 16))
    return a & low | (b & low) << 4, a >> 4 & low | b & ~low


def take_codes(rows: NDArray[np.uint8], order: NDArray[np.int32], bits: int) -> NDArray[np.uint8]:
    """Code i of each row of the result is code `order[i]` of that row."""
    if bits == 8:
        return rows.take(order, axis=1)
    words = transposed(rows.view(np.uint32))  # so that each gather moves a whole row
    taken = np.zeros_like(words)
    for place in range(32):
        source, offset = np.divmod(order[place::32].astype(np.uint32) * bits, 32)
        codes = words[source] >> offset[:, None]
        if 32 % bits:  # a code may run on into the next word
            codes |= words.take(source + 1, axis=0, mode="clip") << (32 - offset[:, None])
        codes &= 2**bits - 1
        word, shift = divmod(place * bits, 32)
        taken[word::bits][: len(codes)] |= codes << shift
        if shift + bits > 32:
            taken[word + 1 :: bits][: len(codes)] |= codes >> (32 - shift)
    return as_bytes(transposed(taken))
