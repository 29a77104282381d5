"""Reads an adapter's settings and tensors from a PEFT folder or a GGUF, and hashes its files."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, deserialize
from xxhash import xxh3_128_digest

from warmline.errors import LoadError
from warmline.lora.adapter import Adapter
from warmline.lora.gguf_adapter import read_gguf_adapter
from warmline.lora.patch import Array, Patch
from warmline.models.family import Config
from warmline.program.program import Program
from warmline.weights.sources.files import read_json
from warmline.weights.sources.locate import locate
from warmline.weights.sources.selection import ADAPTER_CONFIG, ADAPTER_WEIGHTS, select_adapter

_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float64"}


@dataclass(frozen=True)
class SavedAdapter:
    fields: Mapping[str, Any]  # of adapter_config.json
    tensors: Mapping[str, Array]  # in float32, by peft's names
    digest: bytes
    checksum: bytes


def find_adapter(name: str | Path) -> tuple[Path, str | Path]:
    """Its folder or GGUF, downloaded if need be, and a name that pins it."""
    location = locate(name, select_adapter).downloaded()
    if not location.ollama:
        return location.path, location.pinned
    if not location.ollama.adapter:
        raise LoadError(f"{name} is a whole model, with no adapter layer")
    return location.ollama.adapter, location.pinned


def read_peft_folder(folder: Path, known: Adapter | None) -> SavedAdapter:
    fields, file = read_json(folder / ADAPTER_CONFIG), folder / ADAPTER_WEIGHTS
    try:
        stored = file.read_bytes()
        digest, checksum = _identify(json.dumps(fields).encode(), stored, known)
        tensors = deserialize(stored)  # type: ignore[no-untyped-call]
    except (OSError, SafetensorError) as error:
        raise LoadError(f"{file} is missing, truncated or damaged ({error})") from error
    del stored
    return SavedAdapter(fields, {key: _floats(key, t) for key, t in tensors}, digest, checksum)


def read_gguf_file(
    file: Path, known: Adapter | None, program: Program, base_config: Config
) -> SavedAdapter:
    try:
        digest, checksum = _identify(b"", file.read_bytes(), known)
    except OSError as error:
        raise LoadError(f"{file} can't be read: {error}") from error
    return SavedAdapter(*read_gguf_adapter(file, program, base_config), digest, checksum)


def paging_bytes(path: Path, patches: list[Patch]) -> int:
    """The peak of reading: 16-bit tensors beside their float32, or the patches beside a copy."""
    stored = (path / ADAPTER_WEIGHTS if path.is_dir() else path).stat().st_size
    arrays = (x for patch in patches for x in vars(patch).values() if isinstance(x, np.ndarray))
    return max(3 * stored, 2 * sum(array.nbytes for array in arrays))


def _identify(settings: bytes, weights: bytes, known: Adapter | None) -> tuple[bytes, bytes]:
    """An `Adapter`'s digest and checksum. Of a `known` one, only the checksum is computed."""
    checksum = xxh3_128_digest(settings) + xxh3_128_digest(weights)
    if not known:
        return sha256(settings + sha256(weights).digest()).digest(), checksum
    if known.checksum != checksum:
        raise LoadError(f"the files at {known.path} have changed; load it again")
    return known.digest, checksum


def _floats(key: str, tensor: Mapping[str, Any]) -> Array:
    if tensor["dtype"] not in _DTYPES:
        raise LoadError(f"{key} is stored as {tensor['dtype']}, not as floats")
    values = np.frombuffer(tensor["data"], _DTYPES[tensor["dtype"]])
    return values.astype(np.float32, copy=False).reshape(tensor["shape"])
