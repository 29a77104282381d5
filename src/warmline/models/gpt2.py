"""GPT-2 and distilgpt2."""

from warmline.models.family import MAX_LAYERS, Config, Family
from warmline.program.ops import Value
from warmline.program.program import Program
from warmline.program.tracer import Tracer


def trace(config: Config) -> Program:
    vocabulary, hidden = config.size("vocab_size", 50257), config.size("n_embd", 768)
    positions = config.size("n_positions", 1024)
    head_size, remainder = divmod(hidden, config.size("n_head", 12))
    if remainder:
        raise config.refuse("n_head", "it must divide n_embd")
    if config.flag("add_cross_attention", False):
        raise config.refuse("add_cross_attention", "only decoder-only models are supported")
    epsilon = config.number("layer_norm_epsilon", 1e-5)
    tied = config.flag("tie_word_embeddings", True)

    t = Tracer()

    def conv1d(x: Value, name: str, width: int) -> Value:
        return t.linear(x, name, width, bias=True, transposed=True)

    def attention(x: Value, name: str, index: int) -> Value:
        scale = head_size**-0.5 if config.flag("scale_attn_weights", True) else 1.0
        if config.flag("scale_attn_by_inverse_layer_idx", False):
            scale /= index + 1
        q, k, v = t.split(conv1d(x, f"{name}.c_attn", 3 * hidden), hidden, hidden, hidden)
        return conv1d(t.attention(q, k, v, head_size, scale), f"{name}.c_proj", hidden)

    def mlp(x: Value, name: str) -> Value:
        x = conv1d(x, f"{name}.c_fc", config.size("n_inner", 4 * hidden))
        x = t.activate(x, config.activation("activation_function", "gelu_new"))
        return conv1d(x, f"{name}.c_proj", hidden)

    x = t.embed("transformer.wte", vocabulary, hidden, tied_to="lm_head" if tied else None)
    x = t.add(x, t.embed("transformer.wpe", positions, hidden, by="position"))
    for index in range(config.size("n_layer", 12, most=MAX_LAYERS)):
        t.begin_layer(x)
        layer = f"transformer.h.{index}"
        x = t.add(x, attention(t.layer_norm(x, f"{layer}.ln_1", epsilon), f"{layer}.attn", index))
        x = t.add(x, mlp(t.layer_norm(x, f"{layer}.ln_2", epsilon), f"{layer}.mlp"))
    t.begin_layer(x)
    x = t.layer_norm(x, "transformer.ln_f", epsilon)
    t.linear(x, "lm_head", vocabulary, tied_to="transformer.wte" if tied else None)
    return t.program(config.context_length(positions, positions))


FAMILY = Family(trace, base_prefix="transformer.")
