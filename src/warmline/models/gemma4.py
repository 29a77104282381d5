"""Gemma 4: Gemma 3 with wider heads in full layers and, by size: per-layer embeddings, cross-layer
KV sharing, one projection for both keys and values, and a mixture of experts beside the MLP."""

from dataclasses import replace
from typing import Any

from warmline.models import gemma3
from warmline.models.family import Config, Family
from warmline.models.layers import moe
from warmline.models.layers.decoder import FULL, SLIDING
from warmline.program.ops import Routing, Value
from warmline.program.tracer import Tracer


class Gemma4(gemma3.Gemma3):
    norm_weight_offset = 0.0

    def __init__(self, config: Config, t: Tracer | None = None, lag: int = 0) -> None:
        super().__init__(config, t, lag)
        if config.get("use_bidirectional_attention", "vision") != "vision":
            raise config.refuse("use_bidirectional_attention", "only causal attention is supported")
        shared = config.size("num_kv_shared_layers", 0, least=0, most=self.layers - 1)
        self._first_sharing = self.layers - shared
        self._latest: dict[int | None, Value] = {}  # the last layer to write a KV cache, by window
        self._layer_embeddings: list[Value] = []

    def embed(self) -> Value:
        t, x = self.t, super().embed()
        if size := self.config.size("hidden_size_per_layer_input", 256, least=0):
            rows, width = self.config.size("vocab_size_per_layer_input", 262144), self.layers * size
            if rows < self.config.size("vocab_size"):
                raise self.config.refuse("vocab_size_per_layer_input", "it must cover vocab_size")
            own = t.concat(t.embed("model.embed_tokens_per_layer", rows, width), factor=size**0.5)
            shared = t.linear(x, "model.per_layer_model_projection", width)
            shared = t.concat(shared, factor=self.hidden**-0.5)
            both = t.add(self.norm(shared, "model.per_layer_projection_norm", size), own)
            self._layer_embeddings = t.split(t.concat(both, factor=0.5**0.5), *[size] * self.layers)
        return x

    def layer(self, x: Value, normed: Value, name: str, index: int) -> Value:
        t, x = self.t, super().layer(x, normed, name, index)
        if self._layer_embeddings:
            embedding = self._layer_embeddings[index]
            gate = t.linear(x, f"{name}.per_layer_input_gate", embedding.width)
            gated = t.activate(gate, self.activation, times=embedding)
            added = t.linear(gated, f"{name}.per_layer_projection", self.hidden)
            x = t.add(x, self.norm(added, f"{name}.post_per_layer_input_norm"))
        return t.multiply(x, t.vector(f"{name}.layer_scalar", 1))

    def token_mixer(self, x: Value, layer: str, index: int) -> Value:
        t, name, size, window = (
            self.t,
            f"{layer}.self_attn",
            self.head_size(index),
            self.window(index),
        )

        def project(part: str, heads: int) -> Value:
            bias = self.config.flag("attention_bias", False)
            return t.linear(x, f"{name}.{part}_proj", heads * size, bias=bias)

        q = project("q", self.heads)
        if index >= self._first_sharing:
            if window not in self._latest:
                raise self.config.refuse("num_kv_shared_layers", "a layer has none to share with")
            q = self.apply_rope(self.norm(q, f"{name}.q_norm", size), index)
            return self.o_proj(t.attention_as(q, self._latest[window]), name)
        k = project("k", self.kv_heads(index))
        v = k if self._keys_are_values(index) else project("v", self.kv_heads(index))
        v = t.rms_norm(v, f"{name}.v_norm", self.epsilon, head_size=size, fill=1)
        self._latest[window] = self.attend(q, k, v, name, index)
        return self.o_proj(self._latest[window], name)

    def feed_forward(self, x: Value, layer: str, index: int) -> Value:
        t, config, dense = self.t, self.config, super().feed_forward(x, layer, index)
        if not config.flag("enable_moe_block", False):
            return dense
        count, router = config.size("num_experts"), f"{layer}.router"
        normed = t.rms_norm(x, f"{router}.norm", self.epsilon, fill=self.hidden**-0.5)
        scaled = t.multiply(normed, t.vector(f"{router}.scale", self.hidden))
        route = t.route(
            t.linear(scaled, f"{router}.proj", count),
            Routing(count, config.size("top_k_experts", most=count)),
            expert_scales=t.vector(f"{router}.per_expert_scale", count),
        )
        normed = self.norm(x, f"{layer}.pre_feedforward_layernorm_2")
        width = config.size("moe_intermediate_size")
        sparse = moe.routed_experts(self, normed, route, layer, count, width)
        return t.add(
            self.norm(dense, f"{layer}.post_feedforward_layernorm_1"),
            self.norm(sparse, f"{layer}.post_feedforward_layernorm_2"),
        )

    def mlp_width(self, index: int) -> int:
        is_double = self.config.flag("use_double_wide_mlp", False) and index >= self._first_sharing
        return super().mlp_width(index) * (1 + is_double)

    def head_size(self, index: int) -> int:
        return self._own_fields(index).size("head_dim", super().head_size(index), most=4096)

    def kv_heads(self, index: int) -> int:
        own = self._own_fields(index)
        return (
            own.divisor("num_key_value_heads", self.heads)
            if own.get("num_key_value_heads")
            else super().kv_heads(index)
        )

    def attention_scale(self, index: int) -> float:
        return 1

    def window(self, index: int) -> int | None:
        return None if index == self.layers - 1 else super().window(index)

    def default_rope(self, kind: str) -> dict[str, Any]:
        if kind == SLIDING or self.config.section("rope_parameters").get(FULL):
            return {}
        return {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}

    def _keys_are_values(self, index: int) -> bool:
        return self.config.flag("attention_k_eq_v", False) and not self.window(index)

    def _own_fields(self, index: int) -> Config:
        """Newer configs list them by layer. Older ones give those of the full layers."""
        config = self.config
        if config.get("per_layer_config") is not None:
            listed = config.section("per_layer_config")
            key = next((key for key in listed.fields if key.isdecimal() and int(key) == index), "")
            if set(listed.section(key).fields) - {"head_dim", "num_key_value_heads"}:
                raise config.refuse(
                    "per_layer_config", "it may set head_dim and num_key_value_heads"
                )
            return listed.section(key)
        if self.window(index):
            return Config({})
        heads = config.get("num_global_key_value_heads") if self._keys_are_values(index) else None
        return Config(
            {"head_dim": config.size("global_head_dim", 512), "num_key_value_heads": heads}
        )


FAMILY = Family(
    Gemma4.trace,
    gemma3.DEFAULTS | {"vocab_size": 262144, "num_hidden_layers": 30, "sliding_window": 512},
    keep_in_fp32=("router",),
    implements=("final_logit_softcapping", "use_bidirectional_attention", "per_layer_config"),
    spare=r".*\.self_attn\.[kv]_(proj|norm)\..*",  # in layers that share a KV cache
)
# The 12B model: the same text model, with no per-layer embeddings.
UNIFIED_FAMILY = replace(
    FAMILY,
    defaults={
        **FAMILY.defaults,
        "hidden_size_per_layer_input": 0,
        "max_position_embeddings": 262144,
        "sliding_window": 1024,
    },
)
