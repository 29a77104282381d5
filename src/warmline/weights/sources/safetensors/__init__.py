"""Weights in safetensors files: floats, or pre-quantised (AWQ, GPTQ, FP8, MXFP4 and the like)."""

from warmline.weights.sources.safetensors.checkpoint import (
    SafetensorsCheckpoint,
    StoredTensor,
    stored_tensors,
)
from warmline.weights.sources.safetensors.files import list_tensors
from warmline.weights.sources.safetensors.quantization_config import read_schemes

__all__ = [
    "SafetensorsCheckpoint",
    "StoredTensor",
    "list_tensors",
    "read_schemes",
    "stored_tensors",
]
