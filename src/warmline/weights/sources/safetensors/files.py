"""The tensors of one safetensors file, each read through a mapping of its own bytes."""

import json
import math
import mmap
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  # teaches NumPy the names of bfloat16 and the 8-bit floats
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from warmline.errors import LoadError

NUMPY_TYPES = {  # by safetensors' name
    "BF16": "bfloat16",
    "F16": "float16",
    "F32": "float32",
    "F64": "float64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E8M0": "float8_e8m0fnu",
    "U8": "uint8",
    "I8": "int8",
    "I16": "int16",
    "I32": "int32",
    "I64": "int64",
}
FLOAT_TYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float32"}


@dataclass(frozen=True)
class FileTensor:
    """A tensor in a file, or a view of some of it, such as one expert of a stack."""

    file: Path
    name: str
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]
    file_stamp: tuple[int, int]  # the size and time of the file in which `offset` was found
    offset: int  # in bytes
    whole_shape: tuple[int, ...]  # of what is stored at `offset`
    is_transposed: bool = False  # the view swaps that array's axes...
    rows: tuple[int, int] = (0, 1)  # ...and takes rows from this one on, at this step

    @property
    def files(self) -> set[Path]:
        return {self.file}

    def array(self) -> NDArray[Any]:
        """Mapped anew for each read, or the whole file would come to count as resident memory."""
        if self.dtype not in NUMPY_TYPES:
            raise LoadError(f"{self.name} is stored as {self.dtype}, which is not supported")
        dtype, count = np.dtype(NUMPY_TYPES[self.dtype]), math.prod(self.whole_shape)
        if not count:
            return np.empty(self.shape, dtype)
        skipped = self.offset % mmap.ALLOCATIONGRANULARITY
        try:
            with self.file.open("rb") as file:
                if _stamp(file.fileno()) != self.file_stamp:
                    raise LoadError(f"{self.file} has changed since it was opened; load it again")
                size, start = skipped + count * dtype.itemsize, self.offset - skipped
                mapped = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ, offset=start)
        except OSError as error:
            raise LoadError(f"{self.name} can't be read from {self.file}: {error}") from error
        whole = np.frombuffer(mapped, dtype, count, skipped).reshape(self.whole_shape or 1)
        first, step = self.rows
        return (whole.T if self.is_transposed else whole)[first::step][: (*self.shape, 1)[0]]

    def read(self, *index: slice) -> NDArray[np.float32]:
        return self.finite(self.array()[index])

    def finite(self, part: NDArray[Any]) -> NDArray[np.float32]:
        """Some of its array, as float32."""
        values = np.array(part, np.float32, order="C")
        if not np.isfinite(values).all():
            raise self.refuse("has values that are not finite")
        return values

    def refuse(self, problem: str) -> LoadError:
        return LoadError(f"{self.name} in {self.file} {problem}")

    def check_shape(self, shape: tuple[int, ...]) -> None:
        if self.shape != shape:
            raise LoadError(
                f"{self.name} has shape {list(self.shape)}, but the config implies {list(shape)}; "
                "check that the config and the weights are of the same model"
            )


def list_tensors(path: Path) -> dict[str, FileTensor]:
    """The library validates the header, but gives no offsets and has no FP8 for NumPy."""
    try:
        with safe_open(path, "numpy"), path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            data_start, stamp = file.tell(), _stamp(file.fileno())
    except (OSError, ValueError, SafetensorError) as error:
        raise LoadError(
            f"{path} is missing, truncated or damaged ({error}); download or copy it again"
        ) from error
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        shape, offset = tuple(entry["shape"]), data_start + entry["data_offsets"][0]
        tensors[name] = FileTensor(path, name, entry["dtype"], shape, stamp, offset, shape)
    return tensors


def _stamp(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns
