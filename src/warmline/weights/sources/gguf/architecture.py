"""How an architecture's GGUFs are described: what llama.cpp's converter did, so it can be undone.

A table maps transformers' names to GGUF's. A name within a layer leaves out the layer's prefix
(`model.layers.3.`, `blk.3.`), `*` is an expert's number, and `.weight` and `.bias` carry over. In
GGUF's names, `a|b` is whichever the file has, and `a+b` is the rows of `a`, then those of `b`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmline.models.family import Config
from warmline.weights.sources.gguf.metadata import Fields, Metadata

# Given the config and how many rows (or columns) transformers' tensor has: where each is stored.
Order = Callable[[Config, int], NDArray[Any]]


@dataclass(frozen=True)
class Stored:
    """A tensor that the converter rearranged. The 1 that it adds to some norms needs no entry."""

    name: str
    rows: Order | None = None
    columns: Order | None = None
    values: Callable[[NDArray[np.float32]], NDArray[np.float32]] | None = None  # from the stored


Table = Mapping[str, str | Stored]


@dataclass(frozen=True)
class Architecture:
    config: Callable[[Metadata], Fields]  # with the `model_type`
    tensors: Table
    spare: str = ""  # a regular expression for GGUF tensors that it is right to leave unused
    pre_tokenizer: str = ""  # for files that name none, as Ollama's may not


def rope_pairs(config: Config, rows: int) -> NDArray[Any]:
    """GGML rotates neighbouring channels of a head, where transformers rotates its two halves."""
    return np.arange(rows).reshape(-1, config.size("head_dim") // 2, 2).transpose(0, 2, 1).ravel()


DECODER: Table = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
PERMUTED_QK: Table = {
    "self_attn.q_proj": Stored("attn_q", rows=rope_pairs),
    "self_attn.k_proj": Stored("attn_k", rows=rope_pairs),
}
EXPERTS: Table = {
    "mlp.gate": "ffn_gate_inp",
    "mlp.experts.*.gate_proj": "ffn_gate_exps",
    "mlp.experts.*.up_proj": "ffn_up_exps",
    "mlp.experts.*.down_proj": "ffn_down_exps",
}
