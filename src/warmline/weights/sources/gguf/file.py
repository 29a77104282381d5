"""A GGUF file, or all the shards of a split one."""

import math
import re
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  # teaches NumPy the name "bfloat16"
import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128, xxh3_128_digest

from warmline.errors import LoadError
from warmline.system.machine import usable_cores
from warmline.weights.checkpoint import stamp_of
from warmline.weights.formats.format import WeightFormat
from warmline.weights.formats.ggml import GGML_FORMATS
from warmline.weights.sources.gguf.header import TensorInfo
from warmline.weights.sources.gguf.shard import Shard

_HASHED_CHUNK_BYTES = 2**24
_HASHED_PIECE_BYTES = 2**18  # read at a time, so that it is hashed while still in the CPU's cache
_SHARD_NAME = re.compile(r"(.*)-\d{5}-of-\d{5}(\.gguf)", re.IGNORECASE)


def _decode_floats(dtype: str, data: NDArray[np.uint8]) -> NDArray[np.float32]:
    return data.view(dtype).astype(np.float32)


# A float type is a format whose blocks hold one weight.
_TYPES = GGML_FORMATS | {
    type_id: WeightFormat(dtype, 1, np.dtype(dtype).itemsize, partial(_decode_floats, dtype))
    for type_id, dtype in {0: "float32", 1: "float16", 30: "bfloat16"}.items()
}
FLOAT32 = _TYPES[0]


@dataclass(frozen=True, eq=False)
class GGUFTensor:
    name: str
    format: WeightFormat
    blocks: NDArray[np.uint8]  # a view of the file; the last two axes are a row's blocks and bytes

    @property
    def shape(self) -> tuple[int, ...]:
        *outer, blocks, _ = self.blocks.shape
        return (*outer, blocks * self.format.block_inputs)

    def read(self) -> NDArray[np.float32]:
        rows = self.blocks.reshape(-1, math.prod(self.blocks.shape[-2:]))
        return self.format.decode(rows).reshape(self.shape)


class GGUFFile:
    def __init__(self, path: Path) -> None:
        """`path` is any shard. The first has the metadata."""
        given = Shard(path)
        self.paths = _shard_paths(path, given.header.metadata)
        self._shards = [given if other == path else Shard(other) for other in self.paths]
        self.metadata: Mapping[str, Any] = self._shards[0].header.metadata
        self.tensors: dict[str, GGUFTensor] = {}
        for index, shard in enumerate(self._shards):
            if len(self.paths) > 1 and shard.header.metadata.get("split.no") != index:
                raise LoadError(
                    f"{shard.path} is not the shard that its name says; download it again"
                )
            for tensor in _tensors(shard):
                if self.tensors.setdefault(tensor.name, tensor) is not tensor:
                    raise LoadError(f"{shard.path} has the tensor {tensor.name:.80} a second time")
        self.stamp = stamp_of(shard.status for shard in self._shards)
        listed = self.metadata.get("split.tensors.count")
        if len(self.paths) > 1 and listed != len(self.tensors):
            raise LoadError(
                f"the shards of {path} have {len(self.tensors)} tensors, not {listed!r:.20}; "
                "check that all are from one download"
            )

    def copy(self, view: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """The bytes that a view of a tensor's blocks shows. Refused if the file has changed."""
        for shard in self._shards:
            if (offset := shard.offset_of(view)) is not None:
                shard.read_into(copied := np.empty_like(view), offset)
                return copied
        return view

    def read(self, tensor: GGUFTensor) -> NDArray[np.float32]:
        return replace(tensor, blocks=self.copy(tensor.blocks)).read()

    def digest(self) -> bytes:
        """A hash of the hashes of all its chunks, so that threads can share the work."""
        step = _HASHED_CHUNK_BYTES
        chunks = [(s, start) for s in self._shards for start in range(0, len(s.mapped), step)]
        with ThreadPoolExecutor(usable_cores()) as pool:
            return xxh3_128_digest(b"".join(pool.map(_hash_chunk, *zip(*chunks, strict=True))))


def _hash_chunk(shard: Shard, start: int) -> bytes:
    digest, buffer = xxh3_128(), np.empty(_HASHED_PIECE_BYTES, np.uint8)
    end = min(start + _HASHED_CHUNK_BYTES, len(shard.mapped))
    for offset in range(start, end, len(buffer)):
        shard.read_into(piece := buffer[: end - offset], offset)
        digest.update(piece.data)
    return digest.digest()


def _shard_paths(path: Path, metadata: Mapping[str, Any]) -> tuple[Path, ...]:
    """Shards find each other by name, so links, as in the hub's cache, are not followed."""
    count = metadata.get("split.count", 1)
    if count in (0, 1):
        return (path,)
    if type(count) is not int or not 0 < count < 10**4:
        raise LoadError(f"{path} claims {count!r:.20} shards")
    if not (named := _SHARD_NAME.fullmatch(path.name)):
        raise LoadError(
            f"{path} is one of {count} shards, which must keep their names, "
            f"such as model-00001-of-{count:05}.gguf"
        )
    paths = tuple(
        path.with_name(f"{named[1]}-{number:05}-of-{count:05}{named[2]}")
        for number in range(1, count + 1)
    )
    if missing := next((shard for shard in paths if not shard.exists()), None):
        raise LoadError(f"the shard {missing} is missing; download all {count} into one folder")
    return paths


def _tensors(shard: Shard) -> Iterator[GGUFTensor]:
    path, mapped, header = shard.path, shard.mapped, shard.header
    end = 0  # of the tensor before
    for info in sorted(header.tensors, key=lambda info: info.offset):
        format, about = _format(path, info), f"the tensor {info.name:.80}"
        shape = (*info.shape[:-1], info.shape[-1] // format.block_inputs, format.block_bytes)
        start, size = header.size + info.offset, math.prod(shape)
        if start < end:
            raise LoadError(f"{path} is damaged: {about} overlaps another")
        if (end := start + size) > len(mapped):
            raise LoadError(
                f"{path} is cut short or damaged: it has {len(mapped):,} bytes, but {about} "
                f"ends at {end:,}; download or copy it again"
            )
        blocks = np.frombuffer(mapped, np.uint8, size, start).reshape(shape)
        yield GGUFTensor(info.name, format, blocks)


def _format(path: Path, info: TensorInfo) -> WeightFormat:
    if (format := _TYPES.get(info.type_id)) is None:
        raise LoadError(
            f"{path} stores {info.name:.80} as GGML type {info.type_id}, which is not supported; "
            "choose another quantisation, such as Q4_K_M"
        )
    if 0 in info.shape or info.shape[-1] % format.block_inputs:
        raise LoadError(
            f"{path} is damaged: the tensor {info.name:.80} has the shape {list(info.shape)}, "
            f"which is not whole blocks of {format.name}"
        )
    return format
