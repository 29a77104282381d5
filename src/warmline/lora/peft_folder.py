"""Reads the files that peft saves."""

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
from warmline.lora.patch import Array
from warmline.weights.sources.files import read_json
from warmline.weights.sources.selection import ADAPTER_CONFIG, ADAPTER_WEIGHTS

_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float64"}


@dataclass(frozen=True)
class SavedAdapter:
    fields: Mapping[str, Any]  # of adapter_config.json
    tensors: Mapping[str, Array]  # in float32, by peft's names
    digest: bytes
    checksum: bytes


def read_peft_folder(folder: Path, known: Adapter | None) -> SavedAdapter:
    fields, file = read_json(folder / ADAPTER_CONFIG), folder / ADAPTER_WEIGHTS
    try:
        stored = file.read_bytes()
        digest, checksum = identify(json.dumps(fields).encode(), stored, known)
        tensors = deserialize(stored)  # type: ignore[no-untyped-call]
    except (OSError, SafetensorError) as error:
        raise LoadError(f"{file} is missing, truncated or damaged ({error})") from error
    del stored
    return SavedAdapter(fields, {key: _floats(key, t) for key, t in tensors}, digest, checksum)


def identify(settings: bytes, weights: bytes, known: Adapter | None) -> tuple[bytes, bytes]:
    """An `Adapter`'s digest and checksum. Of a `known` one, only the checksum is computed."""
    checksum = xxh3_128_digest(settings) + xxh3_128_digest(weights)
    if not known:
        return sha256(settings + sha256(weights).digest()).digest(), checksum
    if known.checksum != checksum:
        raise LoadError(f"the files in {known.path} have changed; load it again")
    return known.digest, checksum


def _floats(key: str, tensor: Mapping[str, Any]) -> Array:
    if tensor["dtype"] not in _DTYPES:
        raise LoadError(f"{key} is stored as {tensor['dtype']}, not as floats")
    values = np.frombuffer(tensor["data"], _DTYPES[tensor["dtype"]])
    return values.astype(np.float32, copy=False).reshape(tensor["shape"])
