"""Tensors from safetensors files, checked against what a program declares."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  # teaches NumPy the name "bfloat16"
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from xxhash import xxh3_128

from warmline.errors import LoadError
from warmline.program.ops import Tensor
from warmline.weights.checkpoint import Checkpoint
from warmline.weights.sources.hub import GGUF_ADVICE, INDEX, read_json

_FLOAT_TYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float32"}
# Constants that older versions of transformers saved beside the weights.
_BUFFERS = (".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq")
QUANTIZED_ADVICE = "pre-quantised checkpoints are not supported; use the original float model"


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    name: str
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]
    inside: tuple[str, int, int] | None = None  # in stacked experts: tensor, expert, first row

    def read(self, rows: slice = slice(None), *columns: slice) -> NDArray[np.float32]:
        name, index = self.name, list[int | slice]([rows, *columns])
        if self.inside:
            (name, expert, first), (start, stop, _) = self.inside, rows.indices(self.shape[0])
            index = [expert, slice(first + start, first + stop)]
        # Opened for each read, or the mapped file would come to count as resident memory.
        with safe_open(self.file, "numpy") as file:
            values = np.ascontiguousarray(file.get_slice(name)[tuple(index)], np.float32)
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
    listed = (tensor for file in _weight_files(folder) for tensor in list_tensors(file).values())
    return {tensor.name: tensor for stored in listed for tensor in _unstacked(stored)}


def _unstacked(stored: StoredTensor) -> Iterator[StoredTensor]:
    """Some checkpoints stack a layer's experts in one tensor, with gate and up together."""
    experts, _, last = stored.name.rpartition(".")
    parts = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}.get(last)
    if not (parts and experts.endswith(".experts") and len(stored.shape) == 3 and stored.shape[2]):
        yield stored
        return
    count, rows = stored.shape[0], stored.shape[1] // len(parts)
    for expert in range(count if rows else 0):
        for index, part in enumerate(parts):
            name, inside = f"{experts}.{expert}.{part}.weight", (stored.name, expert, index * rows)
            yield replace(stored, name=name, shape=(rows, stored.shape[2]), inside=inside)


class SafetensorsCheckpoint(Checkpoint):
    def __init__(
        self,
        folder: Path,
        stored: Mapping[str, StoredTensor],
        tensors: Iterable[Tensor],
        base_prefix: str,
    ) -> None:
        self.files = sorted({entry.file for entry in stored.values()})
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

    def digest(self) -> bytes:
        digest = xxh3_128()
        for file in self.files:
            with file.open("rb") as opened:
                hashlib.file_digest(opened, lambda: digest)
        return digest.digest()

    def stored_name(self, tensor: Tensor) -> str:
        return self._stored[tensor.name].name if tensor.fill is None else tensor.name

    def dtype(self, tensor: Tensor) -> str:
        return _FLOAT_TYPES[self._stored[tensor.name].dtype]

    def read_stored(self, whole: Tensor, start: int, stop: int) -> NDArray[np.float32]:
        stored, rows = self._stored[whole.name], slice(start, stop)
        return (
            np.ascontiguousarray(stored.read(slice(None), rows).T)
            if whole.transposed
            else stored.read(rows)
        )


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
