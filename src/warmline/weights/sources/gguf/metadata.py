"""The checked view of an architecture's keys, and the config fields that all decoders share.

It notes each key that is read. One that no mapping has read may change the arithmetic, so the file
is then refused.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from warmline.errors import LoadError
from warmline.models.family import MAX_LAYERS, Config
from warmline.weights.sources.gguf.file import GGUFFile, GGUFTensor

Fields = dict[str, Any]  # as config.json has them

_OTHER_SPELLINGS = {  # Ollama's and early converters', and llama.cpp's names for them
    "attention.head_dim": "attention.key_length",
    "norm_top_k_prob": "expert_weights_norm",
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scale_linear": "rope.scaling.factor",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
}
# Keys that have no bearing on text. For text, all of M-RoPE's sections are at one position.
_WITHOUT_EFFECT = re.compile(
    r"(vision|audio|mm)\..*|spatial_merge_size|.*_token_(id|index)|vocab_size.*"
    r"|rope\.scaling\.finetuned|rope\.dimension_sections|(rope\.)?mrope_.*"
)
# The value at which a key does nothing. For all others, that is zero or false.
_NEUTRAL: Mapping[str, object] = {
    "attention.causal": True,
    "expert_group_count": 1,
    "expert_group_used_count": 1,
    "expert_weights_scale": 1,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
    "ssm.v_head_reordered": True,
    "tensor_data_layout": "Meta AI original pth",
}


@dataclass(frozen=True, kw_only=True)
class Metadata(Config):
    """Keys go by their names without the architecture's prefix, such as `block_count`."""

    architecture: str
    tensors: Mapping[str, GGUFTensor]
    keys_read: set[str] = field(default_factory=set)
    tensors_read: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, file: GGUFFile, architecture: str) -> "Metadata":
        prefix = f"{architecture}."
        own = {k.removeprefix(prefix): v for k, v in file.metadata.items() if k.startswith(prefix)}
        fields = {_OTHER_SPELLINGS.get(key, key): value for key, value in own.items()}
        metadata = cls(fields, architecture=architecture, tensors=file.tensors)
        metadata._check_expert_count()
        return metadata

    def get(self, name: str, default: Any = None) -> Any:
        self.keys_read.add(name)
        return super().get(name, default)

    def refuse(self, name: str, reason: str) -> LoadError:
        key = f"{self.architecture}.{name:.80}"
        found = f"has {key} = {self.fields[name]!r:.80}" if name in self.fields else f"lacks {key}"
        return LoadError(f"the GGUF {found}: {reason}")

    @property
    def layers(self) -> int:
        """`block_count` includes the layers of an MTP head, which come last."""
        blocks = self.size("block_count", most=MAX_LAYERS)
        return blocks - self.size("nextn_predict_layers", 0, least=0, most=blocks - 1)

    def named(self, **keys: str) -> Fields:
        """Config fields from the keys that hold them. One whose key is absent is left out."""
        return {name: self.get(key) for name, key in keys.items() if key in self.fields}

    def per_layer(self, name: str, default: int | None = None) -> list[int]:
        """Of a key that holds either one integer or flag for all layers, or a list of them."""
        value = self.get(name, default)
        values = value if isinstance(value, list) else [value] * self.layers
        if len(values) < self.layers or not all(isinstance(v, int) and v >= 0 for v in values):
            raise self.refuse(name, "it must be a whole number, or one for each layer")
        return values[: self.layers]

    def uniform(self, name: str) -> int | None:
        """The one value of the layers that have any. If they differ, the key is left unread."""
        was_read, values = name in self.keys_read, set(self.per_layer(name, 0)) - {0}
        if len(values) > 1 and not was_read:
            self.keys_read.remove(name)
        return values.pop() if len(values) == 1 else None

    def accept(self, name: str, *implied: object) -> None:
        """Counts a key as read, if it has a value that the config already implies."""
        if self.fields.get(name) in implied:
            self.keys_read.add(name)

    def has_tensor(self, name: str) -> bool:
        """Outside the layers, or in any of them."""
        names = (name, *(f"blk.{index}.{name}" for index in range(self.layers)))
        return any(name in self.tensors for name in names)

    def rows(self, name: str) -> int:
        if name not in self.tensors:
            raise LoadError(f"the GGUF lacks the tensor {name}, so it is not a whole model")
        return self.tensors[name].shape[0]

    def inputs(self, name: str) -> int | None:
        """The length of a matrix's rows, in the first layer that has it."""
        found = (self.tensors.get(f"blk.{index}.{name}") for index in range(self.layers))
        return next((tensor.shape[-1] for tensor in found if tensor), None)

    def rope_factors(self, name: str) -> list[float] | None:
        """A tensor of divisors, one for each RoPE frequency."""
        if (tensor := self.tensors.get(name)) is None:
            return None
        self.tensors_read.add(name)
        factors = tensor.read() if len(tensor.shape) == 1 and tensor.shape[0] < 2**12 else [np.nan]
        if not np.any(factors):  # in a copy of the header alone, such as `inspect` fetches
            return [1.0] * len(factors)
        if not all(0 < factor < np.inf for factor in factors):
            raise LoadError(f"the GGUF's {name} must be a list of positive numbers")
        return [*map(float, factors)]

    def _check_expert_count(self) -> None:
        """Before the model is traced, which takes time for each expert that the key claims."""
        routers = (t for name, t in self.tensors.items() if name.endswith("ffn_gate_inp.weight"))
        if (router := next(routers, None)) and router.shape[0] != self.fields.get("expert_count"):
            raise self.refuse("expert_count", f"its routers choose among {router.shape[0]:,}")

    def refuse_unread(self) -> None:
        for name, value in self.fields.items():
            is_neutral = value == _NEUTRAL[name] if name in _NEUTRAL else not value
            if not (name in self.keys_read or is_neutral or _WITHOUT_EFFECT.fullmatch(name)):
                raise self.refuse(name, "it may change the arithmetic, and is not implemented")


def decoder_fields(m: Metadata) -> Fields:
    heads, hidden = m.uniform("attention.head_count"), m.size("embedding_length")
    head_size = m.size("attention.key_length", hidden // (heads or 1), most=4096)
    m.accept("attention.value_length", head_size)
    m.accept("attention.layer_norm_epsilon", m.get("attention.layer_norm_rms_epsilon"))
    fields = {
        "vocab_size": m.rows("token_embd.weight"),
        "tie_word_embeddings": not m.has_tensor("output.weight"),
        "hidden_size": hidden,
        "num_hidden_layers": m.layers,
        "intermediate_size": m.uniform("feed_forward_length"),
        "num_attention_heads": heads,
        "num_key_value_heads": m.uniform("attention.head_count_kv") or heads,
        "head_dim": head_size,
        "attention_bias": m.has_tensor("attn_q.bias") or m.has_tensor("attn_qkv.bias"),
        "mlp_bias": m.has_tensor("ffn_up.bias"),
        "max_position_embeddings": m.size("context_length"),
        "rope_parameters": rope_parameters(m, head_size),
    }
    return fields | m.named(
        rms_norm_eps="attention.layer_norm_rms_epsilon",
        original_max_position_embeddings="rope.scaling.original_context_length",
    )


def expert_fields(m: Metadata) -> Fields:
    width = m.uniform("expert_feed_forward_length")  # which Ollama's files and early ones lack
    return {
        "num_experts": m.size("expert_count"),
        "num_experts_per_tok": m.size("expert_used_count"),
        "moe_intermediate_size": width or m.inputs("ffn_down_exps.weight"),
    }


def rope_parameters(m: Metadata, head_size: int) -> Fields:
    rope = m.named(rope_theta="rope.freq_base")
    rope["partial_rotary_factor"] = m.size("rope.dimension_count", head_size) / head_size
    if isinstance(sections := m.get("rope.dimension_sections"), list):  # for images
        rope["mrope_section"] = sections[:3]
    kind = m.get("rope.scaling.type") or ("linear" if m.get("rope.scaling.factor") else "none")
    if kind not in ("none", "default", "linear", "yarn", "longrope"):
        raise m.refuse("rope.scaling.type", "the supported ones are linear, yarn and longrope")
    if long := m.rope_factors("rope_factors_long.weight"):
        short = m.rope_factors("rope_factors_short.weight")
        rope |= {"rope_type": "longrope", "long_factor": long, "short_factor": short}
        return rope | {"attention_factor": m.number("rope.scaling.attn_factor", 1)}
    if kind in ("none", "default"):
        m.get("rope.scaling.factor")  # which the type turns off
        if factors := m.rope_factors("rope_freqs.weight"):
            # Llama 3's scaling, already worked out. Only longrope takes a list of divisors.
            rope |= {"rope_type": "longrope", "long_factor": factors, "short_factor": factors}
            return rope | {"attention_factor": 1.0}
        return rope | {"rope_type": "default"}
    rope |= {"rope_type": kind, "factor": m.number("rope.scaling.factor")}
    # Below 1, it holds a config's `attn_factor`, such as DeepSeek-R1-0528-Qwen3's, which neither
    # transformers nor llama.cpp applies.
    key = "rope.scaling.yarn_attn_factor"
    if m.get(key) and m.number(key) >= 1:
        rope["attention_factor"] = m.number(key)
    return rope | m.named(
        original_max_position_embeddings="rope.scaling.original_context_length",
        beta_fast="rope.scaling.yarn_beta_fast",
        beta_slow="rope.scaling.yarn_beta_slow",
        truncate="rope.scaling.yarn_truncate",
    )
