"""Llama 1 to 3, and the models that share its layout, such as SmolLM2 and TinyLlama."""

from warmline.models.family import MAX_LAYERS, Config, Family
from warmline.models.rope import read_rope
from warmline.program.ops import Program, Value
from warmline.program.tracer import Tracer


class Blocks:
    """The parts of a layer, which draft heads are made of too."""

    def __init__(self, config: Config, t: Tracer) -> None:
        self.config, self.t = config, t
        self.hidden, self.heads = config.size("hidden_size"), config.size("num_attention_heads")
        self.key_heads = config.size("num_key_value_heads", self.heads)
        if self.heads % self.key_heads:
            raise config.refuse("num_key_value_heads", "it must divide num_attention_heads")
        self.head_size = config.size("head_dim", self.hidden // self.heads)
        self.rope = read_rope(config, self.head_size)
        self.angles = t.angles(self.rope.frequencies, self.rope.factor)

    def norm(self, x: Value, name: str) -> Value:
        return self.t.rms_norm(x, name, self.config.number("rms_norm_eps", 1e-6))

    def attention(self, x: Value, name: str, lag: int = 0) -> Value:
        t, size, bias = self.t, self.head_size, self.config.flag("attention_bias", False)
        q = t.linear(x, f"{name}.q_proj", self.heads * size, bias=bias)
        k = t.linear(x, f"{name}.k_proj", self.key_heads * size, bias=bias)
        v = t.linear(x, f"{name}.v_proj", self.key_heads * size, bias=bias)
        q, k = t.rope(q, self.angles), t.rope(k, self.angles)
        mixed = t.attention(q, k, v, size, size**-0.5, lag)
        return t.linear(mixed, f"{name}.o_proj", self.hidden, bias=bias)

    def mlp(self, x: Value, name: str) -> Value:
        t, config = self.t, self.config
        width, bias = config.size("intermediate_size"), config.flag("mlp_bias", False)
        gate = t.linear(x, f"{name}.gate_proj", width, bias=bias)
        up = t.linear(x, f"{name}.up_proj", width, bias=bias)
        active = t.activate(gate, config.activation("hidden_act", "silu"), times=up)
        return t.linear(active, f"{name}.down_proj", self.hidden, bias=bias)

    def layer(self, x: Value, normed: Value, name: str, lag: int = 0) -> Value:
        x = self.t.add(x, self.attention(normed, f"{name}.self_attn", lag))
        normed = self.norm(x, f"{name}.post_attention_layernorm")
        return self.t.add(x, self.mlp(normed, f"{name}.mlp"))


def trace(config: Config) -> Program:
    vocabulary, tied = config.size("vocab_size"), config.flag("tie_word_embeddings", False)
    t = Tracer()
    blocks = Blocks(config, t)
    x = t.embed(
        "model.embed_tokens", vocabulary, blocks.hidden, tied_to="lm_head" if tied else None
    )
    for index in range(config.size("num_hidden_layers", most=MAX_LAYERS)):
        t.begin_layer(x)
        layer = f"model.layers.{index}"
        x = blocks.layer(x, blocks.norm(x, f"{layer}.input_layernorm"), layer)
    t.begin_layer(x)
    x = blocks.norm(x, "model.norm")
    t.linear(x, "lm_head", vocabulary, tied_to="model.embed_tokens" if tied else None)
    return t.program(blocks.rope.context_length)


FAMILY = Family(trace, base_prefix="model.")
