"""Nomic BERT: BERT with RoPE, SwiGLU and no biases."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial

from warmline.models import bert
from warmline.models.family import Config, Family
from warmline.models.layers.encoder import Encoder, LayerNames
from warmline.models.layers.rope import read_rope
from warmline.program.ops import Value
from warmline.program.program import Program

# Switches of the publisher's own code, and how its embedding models have them.
_FIXED = {
    "activation_function": "swiglu",
    "rotary_emb_fraction": 1,
    **dict.fromkeys(("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "prenorm", "causal"), False),
    **dict.fromkeys(("rotary_emb_interleaved", "use_rms_norm", "parallel_block"), False),
    **dict.fromkeys(("moe_every_n_layers", "rotary_emb_scale_base"), 0),
}


class NomicBert(Encoder):
    prefix = "nomic_bert."
    names = LayerNames(
        layers="encoder.layers",
        out="attn.out_proj",
        attention_norm="norm1",
        down="mlp.fc2",
        mlp_norm="norm2",
    )
    has_bias = False
    embedding_norm = "emb_ln"

    @property
    def positions(self) -> int:
        if self.config.get("rotary_scaling_factor"):  # which changes RoPE for longer texts
            return self.config.size("max_trained_positions", 2048)
        return self.config.size("n_positions", self.config.size("max_position_embeddings", 2048))

    @cached_property
    def rope_table(self) -> Value:
        rope = read_rope(replace(self.config, max_model_len=None), self.head_size)
        return self.t.rope_table(rope.frequencies, rope.factor)

    def add_positions(self, x: Value, name: str) -> Value:
        return x

    def qkv(self, x: Value, layer: str) -> Sequence[Value]:
        fused = self.linear(x, f"{layer}.attn.Wqkv", 3 * self.hidden)
        q, k, v = self.t.split(fused, *[self.hidden] * 3)
        return [*(self.t.rope(part, self.rope_table, self.head_size) for part in (q, k)), v]

    def expand(self, x: Value, layer: str) -> Value:
        width = self.config.size("intermediate_size")
        gate, up = (self.linear(x, f"{layer}.mlp.{name}", width) for name in ("fc12", "fc11"))
        return self.t.activate(gate, self.config.activation("hidden_act", "silu"), times=up)


def trace(config: Config) -> Program:
    for name, value in _FIXED.items():
        if config.get(name, value) != value:
            raise config.refuse(name, "it changes the arithmetic, and is not implemented")
    return NomicBert.trace(
        config.with_aliases(
            hidden_size="n_embd",
            intermediate_size="n_inner",
            num_hidden_layers="n_layer",
            num_attention_heads="n_head",
            layer_norm_eps="layer_norm_epsilon",
            rope_theta="rotary_emb_base",
        )
    )


FAMILY = Family(
    trace,
    {"rope_theta": 1000},
    base_prefix="nomic_bert.",
    spare=bert.SPARE,
    classifier=partial(bert.classifier, prefix="nomic_bert."),
)
