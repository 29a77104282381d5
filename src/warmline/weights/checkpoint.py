"""Tensors from safetensors files, checked against what a program declares."""

import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import ml_dtypes  # noqa: F401  # teaches NumPy the name "bfloat16"
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from warmline.errors import LoadError
from warmline.program.ops import Tensor
from warmline.weights.folder import GGUF_ADVICE, INDEX, read_json

_FLOAT_TYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float32"}
# Constants that older versions of transformers saved beside the weights.
_BUFFERS = (".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq")
QUANTIZED_ADVICE = "pre-quantised checkpoints are not supported; use the original float model"


class Checkpoint(Protocol):
    @property
    def stamp(self) -> str | None:
        """Changes whenever the weights may have. None if they come from no file."""

    def stored_name(self, tensor: Tensor) -> str:
        """The same for tensors that are tied."""

    def dtype(self, tensor: Tensor) -> str: ...

    def read(self, tensor: Tensor, rows: slice = slice(None)) -> NDArray[np.float32]: ...


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    name: str
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]

    def read(self, index: slice | tuple[slice, ...] = slice(None)) -> NDArray[np.float32]:
        # Opened for each read, or the mapped file would come to count as resident memory.
        with safe_open(self.file, "numpy") as file:
            values = np.ascontiguousarray(file.get_slice(self.name)[index], np.float32)
        if not np.isfinite(values).all():
            raise LoadError(f"{self.name} in {self.file} has values that are not finite")
        return values

    def check(self, shape: tuple[int, ...]) -> None:
        if self.dtype not in _FLOAT_TYPES:
            raise LoadError(f"{self.name} is stored as {self.dtype}: {QUANTIZED_ADVICE}")
        if self.shape != shape:
            raise LoadError(
                f"{self.name} has shape {list(self.shape)}, but the config implies {list(shape)}; "
                "check that the config and the weights are of the same model"
            )


def list_tensors(file: Path) -> dict[str, StoredTensor]:
    try:
        with safe_open(file, "numpy") as opened:
            slices: dict[str, Any] = {name: opened.get_slice(name) for name in opened.offset_keys()}
            return {
                name: StoredTensor(file, name, stored.get_dtype(), tuple(stored.get_shape()))
                for name, stored in slices.items()
            }
    except (OSError, SafetensorError) as error:
        raise LoadError(
            f"{file} is missing, truncated or damaged ({error}); download or copy it again"
        ) from error


def stored_tensors(folder: Path) -> dict[str, StoredTensor]:
    return {name: t for file in _weight_files(folder) for name, t in list_tensors(file).items()}


class SafetensorsCheckpoint:
    def __init__(
        self,
        folder: Path,
        stored: Mapping[str, StoredTensor],
        tensors: Iterable[Tensor],
        base_prefix: str,
    ) -> None:
        files = sorted({entry.file for entry in stored.values()})
        self.stamp: str | None = repr(
            [(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(Path.stat, files)]
        )
        self._stored: dict[str, StoredTensor] = {}
        for tensor in (tensor for tensor in tensors if tensor.fill is None):
            names = [name for name in (tensor.name, tensor.tied_to) if name]
            names += [name.removeprefix(base_prefix) for name in names]
            entry = next((stored[name] for name in names if name in stored), None)
            if entry is None:
                raise LoadError(
                    f"the tensor {tensor.name} is missing from {folder}; check that the download "
                    "is whole, and that the config and the weights are of the same model"
                )
            entry.check(tensor.shape[::-1] if tensor.transposed else tensor.shape)
            self._stored[tensor.name] = entry
        used = {entry.name for entry in self._stored.values()}
        self.unused = [
            e.name for e in stored.values() if e.name not in used and not e.name.endswith(_BUFFERS)
        ]

    def stored_name(self, tensor: Tensor) -> str:
        return self._stored[tensor.name].name if tensor.fill is None else tensor.name

    def dtype(self, tensor: Tensor) -> str:
        return _FLOAT_TYPES[self._stored[tensor.name].dtype]

    def read(self, tensor: Tensor, rows: slice = slice(None)) -> NDArray[np.float32]:
        if tensor.fill is not None:
            return np.full(tensor.shape, tensor.fill, np.float32)[rows]
        rows = slice(*rows.indices(tensor.shape[0]))
        if tensor.transposed:
            return np.ascontiguousarray(self._stored[tensor.name].read((slice(None), rows)).T)
        return self._stored[tensor.name].read(rows)


class RandomCheckpoint:
    """Repeatable random weights, of a size that keeps activations in a trained model's range."""

    stamp = None

    def stored_name(self, tensor: Tensor) -> str:
        return min(tensor.name, tensor.tied_to or tensor.name)

    def dtype(self, tensor: Tensor) -> str:
        return "bfloat16"

    def read(self, tensor: Tensor, rows: slice = slice(None)) -> NDArray[np.float32]:
        start, stop, _ = rows.indices(tensor.shape[0])
        random = np.random.default_rng([zlib.crc32(self.stored_name(tensor).encode()), start])
        values = random.random((stop - start, *tensor.shape[1:]), np.float32) - np.float32(0.5)
        values *= tensor.shape[-1] ** -0.5
        return values + 1 if tensor.name.endswith("weight") and values.ndim == 1 else values


def _weight_files(folder: Path) -> list[Path]:
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    if shards := read_json(folder / INDEX).get("weight_map"):
        if not isinstance(shards, dict) or any(Path(str(s)).name != s for s in shards.values()):
            raise LoadError(f"{folder / INDEX} must map tensors to files in its own folder")
        return [folder / shard for shard in sorted(set(shards.values()))]
    if any(folder.glob("*.gguf")):
        raise LoadError(f"{folder}: {GGUF_ADVICE}")
    raise LoadError(
        f"{folder} has neither model.safetensors nor {INDEX}. Pickled weights (.bin, .pt) can run "
        "code, so they are never read: convert them to safetensors with transformers' "
        "save_pretrained"
    )
