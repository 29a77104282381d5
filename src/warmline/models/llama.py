"""Llama 1 to 3, and the models that share its layout, such as SmolLM2 and TinyLlama."""

from warmline.models.family import MAX_LAYERS, Config, Family
from warmline.models.rope import read_rope
from warmline.program.ops import Program, Value
from warmline.program.tracer import Tracer


def trace(config: Config) -> Program:
    vocabulary, hidden = config.size("vocab_size"), config.size("hidden_size")
    heads = config.size("num_attention_heads")
    key_heads = config.size("num_key_value_heads", heads)
    if heads % key_heads:
        raise config.refuse("num_key_value_heads", "it must divide num_attention_heads")
    head_size = config.size("head_dim", hidden // heads)
    epsilon = config.number("rms_norm_eps", 1e-6)
    tied = config.flag("tie_word_embeddings", False)
    rope = read_rope(config, head_size)

    t = Tracer()

    def attention(x: Value, name: str) -> Value:
        bias = config.flag("attention_bias", False)
        q = t.linear(x, f"{name}.q_proj", heads * head_size, bias=bias)
        k = t.linear(x, f"{name}.k_proj", key_heads * head_size, bias=bias)
        v = t.linear(x, f"{name}.v_proj", key_heads * head_size, bias=bias)
        mixed = t.attention(t.rope(q, angles), t.rope(k, angles), v, head_size, head_size**-0.5)
        return t.linear(mixed, f"{name}.o_proj", hidden, bias=bias)

    def mlp(x: Value, name: str) -> Value:
        width, bias = config.size("intermediate_size"), config.flag("mlp_bias", False)
        gate = t.linear(x, f"{name}.gate_proj", width, bias=bias)
        up = t.linear(x, f"{name}.up_proj", width, bias=bias)
        active = t.activate(gate, config.activation("hidden_act", "silu"), times=up)
        return t.linear(active, f"{name}.down_proj", hidden, bias=bias)

    angles = t.angles(rope.frequencies, rope.factor)
    x = t.embed("model.embed_tokens", vocabulary, hidden, tied_to="lm_head" if tied else None)
    for index in range(config.size("num_hidden_layers", most=MAX_LAYERS)):
        layer = f"model.layers.{index}"
        normed = t.rms_norm(x, f"{layer}.input_layernorm", epsilon)
        x = t.add(x, attention(normed, f"{layer}.self_attn"))
        normed = t.rms_norm(x, f"{layer}.post_attention_layernorm", epsilon)
        x = t.add(x, mlp(normed, f"{layer}.mlp"))
    x = t.rms_norm(x, "model.norm", epsilon)
    t.linear(x, "lm_head", vocabulary, tied_to="model.embed_tokens" if tied else None)
    return t.program(rope.context_length)


FAMILY = Family(trace, base_prefix="model.")
