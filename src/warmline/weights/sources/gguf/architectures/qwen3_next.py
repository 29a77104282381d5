"""Qwen3-Next: Qwen3.5's mixture, but the converter leaves its value heads in order."""

from dataclasses import replace

from warmline.weights.sources.gguf.architecture import Architecture, Stored, Table
from warmline.weights.sources.gguf.architectures.qwen3_5 import MOE
from warmline.weights.sources.gguf.metadata import Fields, Metadata


def _qwen3_next(m: Metadata) -> Fields:
    return MOE.config(m) | {"model_type": "qwen3_next"}


_IN_ORDER: Table = {
    name: replace(entry, rows=None, columns=None) if isinstance(entry, Stored) else entry
    for name, entry in MOE.tensors.items()
}
# The first files have `ssm_in` where later ones have `attn_qkv` and `attn_gate`.
_FUSED: Table = {"linear_attn.in_proj_qkvz": "ssm_in", "linear_attn.in_proj_ba": "ssm_ba"}
QWEN3_NEXT = Architecture(_qwen3_next, {**_IN_ORDER, **_FUSED}, pre_tokenizer="qwen2")
