"""Parses a GGUF header: metadata, and where each tensor lies.

All is little-endian: "GGUF", the version, two counts, the key-value pairs, the tensors'
descriptions, padding, and the tensors' data. Every count is checked before it is acted on, so a
damaged file costs bounded time and memory.
"""

import struct
from dataclasses import dataclass
from mmap import mmap
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from warmline.errors import LoadError

MAGIC = b"GGUF"
MAX_HEADER_BYTES = 2**27
MAX_KEYS, MAX_TENSORS = 2**14, 2**17
MAX_ARRAY_ITEMS = 2**21  # of all arrays together; Gemma 4's vocabulary takes 1.3 million

_STRING, _ARRAY = 8, 9
# The other value types, by id, as `struct` and NumPy both spell them.
_NUMBERS = {**dict(enumerate("BbHhIif?")), 10: "Q", 11: "q", 12: "d"}


class CutShort(LoadError):
    """The header goes on past the bytes that were given."""


class TensorInfo(NamedTuple):
    name: str
    shape: tuple[int, ...]  # outermost axis first, as in NumPy; the file has them the other way
    type_id: int
    offset: int  # in bytes, from the end of the header


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: list[TensorInfo]
    size: int  # in bytes, with its padding


def is_gguf(file: Path) -> bool:
    """By its first bytes, since Ollama's blobs and the hub's have no extension."""
    try:
        with file.open("rb") as opened:
            return opened.read(len(MAGIC)) == MAGIC
    except OSError:
        return False


def parse_header(data: bytes | mmap) -> Header:
    cursor = _Cursor(data)
    if cursor.take(len(MAGIC)) != MAGIC:
        raise LoadError(
            f"it begins with {data[:24]!r}, not {MAGIC!r}; a web page or a Git LFS pointer may "
            "have been saved in its place"
        )
    if (version := cursor.number("I")) not in (2, 3):
        found = "is big-endian" if version in (2 << 24, 3 << 24) else f"has version {version}"
        raise LoadError(f"it {found}; only little-endian GGUF versions 2 and 3 are supported")
    tensor_count, key_count = cursor.count("tensors", MAX_TENSORS), cursor.count("keys", MAX_KEYS)

    metadata: dict[str, Any] = {}
    for _ in range(key_count):
        if (key := cursor.name()) in metadata:
            raise LoadError(f"it has the key {key!r:.80} twice")
        metadata[key] = cursor.value(key)
    tensors = [cursor.tensor() for _ in range(tensor_count)]

    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise LoadError(f"its general.alignment of {alignment!r:.80} is not a power of two")
    for tensor in tensors:
        if tensor.offset % alignment:
            raise LoadError(
                f"the tensor {tensor.name:.80} has the misaligned offset {tensor.offset}"
            )
    return Header(metadata, tensors, cursor.position + -cursor.position % alignment)


class _Cursor:
    def __init__(self, data: bytes | mmap) -> None:
        self._data, self.position = data, 0
        self._end = min(len(data), MAX_HEADER_BYTES)
        self._items_left = MAX_ARRAY_ITEMS

    def take(self, size: int) -> bytes:
        start, self.position = self.position, self.position + size
        if self.position > self._end:
            raise self._overrun(self.position)
        return self._data[start : self.position]

    def number(self, code: str) -> Any:
        (value,) = struct.unpack(f"<{code}", self.take(struct.calcsize(code)))
        # The shortest decimal that rounds to it: 1e-05, as the original config had it.
        return float(str(np.float32(value))) if code == "f" else value

    def count(self, what: str, most: int) -> int:
        count: int = self.number("Q")
        if count > most:
            raise LoadError(f"it claims {count:,} {what}, and the limit is {most:,}")
        return count

    def name(self) -> str:
        return self.take(self.count("bytes in a name", 2**16)).decode(errors="replace")

    def value(self, key: str) -> Any:
        type_id = self.number("I")
        if type_id == _ARRAY:
            return self._array(key)
        return self._strings(1)[0] if type_id == _STRING else self.number(_code(type_id, key))

    def tensor(self) -> TensorInfo:
        name, axes = self.name(), self.number("I")
        if not 1 <= axes <= 4:
            raise LoadError(f"the tensor {name:.80} claims {axes:,} axes")
        *sizes, type_id, offset = struct.unpack(f"<{axes}QIQ", self.take(8 * axes + 12))
        return TensorInfo(name, tuple(sizes[::-1]), type_id, offset)

    def _array(self, key: str) -> list[Any]:
        type_id = self.number("I")
        count = self.count(f"items in {key:.80}", self._items_left)
        self._items_left -= count
        if type_id == _STRING:
            return self._strings(count)
        code = _code(type_id, key)
        return list(struct.unpack(f"<{count}{code}", self.take(count * struct.calcsize(code))))

    def _strings(self, count: int) -> list[str]:
        """A vocabulary has up to a million, so this loop does without `take`."""
        data, end, stop, length_at = self._data, self._end, self.position, struct.Struct("<Q")
        strings = []
        for _ in range(count):
            start = stop + 8
            if start > end or (stop := start + length_at.unpack_from(data, stop)[0]) > end:
                raise self._overrun(max(start, stop))
            strings.append(data[start:stop].decode("utf-8", "replace"))
        self.position = stop
        return strings

    def _overrun(self, position: int) -> LoadError:
        if position > MAX_HEADER_BYTES:
            return LoadError(
                f"its header claims {position:,} bytes, and the limit is {MAX_HEADER_BYTES:,}"
            )
        return CutShort(f"it is cut short, inside its header, at {len(self._data):,} bytes")


def _code(type_id: int, key: str) -> str:
    if type_id not in _NUMBERS:
        raise LoadError(f"the key {key!r:.80} has the unknown value type {type_id}")
    return _NUMBERS[type_id]
