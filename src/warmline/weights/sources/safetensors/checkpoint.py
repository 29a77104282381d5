"""Tensors from safetensors files, checked against what a program declares."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128

from warmline.errors import LoadError
from warmline.program.ops import Tensor
from warmline.weights.checkpoint import Checkpoint, stamp_of
from warmline.weights.formats.format import WeightFormat
from warmline.weights.sources.files import INDEX, Files
from warmline.weights.sources.safetensors.files import FLOAT_TYPES, FileTensor, list_tensors
from warmline.weights.sources.safetensors.modules import QuantizedModule, join_quantized
from warmline.weights.sources.safetensors.quantization_config import read_schemes
from warmline.weights.sources.safetensors.quantized import QuantizedMatrix
from warmline.weights.sources.safetensors.stacked_experts import unstack_experts
from warmline.weights.sources.selection import safetensors_of

StoredTensor = FileTensor | QuantizedModule

_NOT_WEIGHTS = re.compile(
    # Constants that older versions of transformers saved beside the weights,
    r"\.(attn\.bias|attn\.masked_bias|rotary_emb\.inv_freq"
    # and a quantiser's static scales for activations and the KV cache.
    r"|(input|output|activation|q|k|v|kv|prob)_(scale|global_scale|zero_point))$"
)
_UNDECLARED = "it is pre-quantised, but config.json has no quantization_config to say how"


def stored_tensors(folder: Path) -> dict[str, StoredTensor]:
    """As a float checkpoint would name them, with a module for each expert."""
    schemes = read_schemes(folder)
    listed = {name: t for file in _weight_files(folder) for name, t in list_tensors(file).items()}
    tensors = unstack_experts(listed)
    return join_quantized(tensors, schemes) if schemes else dict(tensors)


class SafetensorsCheckpoint(Checkpoint):
    def __init__(
        self,
        folder: Path,
        stored: Mapping[str, StoredTensor],
        tensors: Iterable[Tensor],
        base_prefix: str,
    ) -> None:
        self.files = sorted({file for entry in stored.values() for file in entry.files})
        self.stamp = stamp_of(self.files)
        self._stored: dict[str, FileTensor | QuantizedMatrix] = {}
        for tensor in (tensor for tensor in tensors if tensor.fill is None):
            names = [name for name in (tensor.name, tensor.tied_to) if name]
            names += [name.removeprefix(base_prefix) for name in names]
            entry = next((stored[name] for name in names if name in stored), None)
            if entry is None:
                module = tensor.name.removesuffix(".weight")
                if f"{module}.qweight" in stored or f"{module}.weight_packed" in stored:
                    raise LoadError(f"{module} in {folder}: {_UNDECLARED}")
                raise LoadError(
                    f"the tensor {tensor.name} is missing from {folder}; check that the download "
                    "is whole, and that the config and the weights are of the same model"
                )
            self._stored[tensor.name] = _checked(entry, tensor)
        used = {entry.name for entry in self._stored.values()}
        # AutoGPTQ gives every linear a bias, of zeros where the model has none.
        used |= {
            f"{e.parts.module}.bias" for e in stored.values() if isinstance(e, QuantizedModule)
        }
        names = [entry.name for entry in stored.values()]
        self.unused = [name for name in names if name not in used and not _NOT_WEIGHTS.search(name)]

    def digest(self) -> bytes:
        digest = xxh3_128()
        with suppress(FileNotFoundError):
            for file in self.files:
                with file.open("rb") as opened:
                    hashlib.file_digest(opened, lambda: digest)
            if stamp_of(self.files) == self.stamp:
                return digest.digest()
        raise LoadError(f"{self.files[0].parent} has changed since it was opened; load it again")

    def stored_name(self, tensor: Tensor) -> str:
        return self._stored[tensor.name].name if tensor.fill is None else tensor.name

    def dtype(self, tensor: Tensor) -> str:
        stored = self._stored[tensor.name]
        return FLOAT_TYPES[stored.dtype] if isinstance(stored, FileTensor) else "float32"

    def read_stored(self, whole: Tensor, start: int, stop: int) -> NDArray[np.float32]:
        stored = self._stored[whole.name]
        if isinstance(stored, QuantizedMatrix):
            return stored.decode(start, stop)
        return stored.finite((stored.array().T if whole.transposed else stored.array())[start:stop])

    def read_stored_floats(self, whole: Tensor, start: int, stop: int) -> NDArray[Any]:
        stored = self._stored[whole.name]
        if isinstance(stored, QuantizedMatrix) or stored.dtype == "F64":
            return self.read_stored(whole, start, stop)
        return (stored.array().T if whole.transposed else stored.array())[start:stop]

    def format(self, tensor: Tensor) -> WeightFormat | None:
        stored = self._stored.get(tensor.name)
        return stored.format if isinstance(stored, QuantizedMatrix) else None

    def read_stored_blocks(self, whole: Tensor, start: int, stop: int) -> NDArray[np.uint8]:
        stored = self._stored[whole.name]
        assert isinstance(stored, QuantizedMatrix)
        return stored.blocks(start, stop)

    def input_order(self, tensor: Tensor) -> NDArray[np.int32] | None:
        stored = self._stored.get(tensor.name)
        return stored.input_order() if isinstance(stored, QuantizedMatrix) else None


def _checked(entry: StoredTensor, tensor: Tensor) -> FileTensor | QuantizedMatrix:
    if isinstance(entry, QuantizedModule):
        return entry.matrix(tensor.shape)  # quantisers undo any transposition
    if entry.dtype not in FLOAT_TYPES:
        raise LoadError(f"{entry.name} is stored as {entry.dtype}: {_UNDECLARED}")
    entry.check_shape(tensor.shape[::-1] if tensor.transposed else tensor.shape)
    return entry


def _weight_files(folder: Path) -> list[Path]:
    if not (names := safetensors_of(Files(folder))):
        raise LoadError(f"{folder} has neither model.safetensors nor {INDEX}")
    return [folder / name for name in names]
