"""ModernBERT: a pre-norm encoder with RoPE, GeGLU, and two local layers to each global one."""

from functools import cache

from warmline.models.family import MAX_LAYERS, Config, Family
from warmline.models.layers.decoder import FULL, SLIDING
from warmline.models.layers.rope import read_rope
from warmline.program.ops import Value
from warmline.program.program import Program
from warmline.program.tracer import Tracer

_THETAS = {FULL: ("global_rope_theta", 160_000), SLIDING: ("local_rope_theta", 10_000)}


def _norm(t: Tracer, config: Config, x: Value, name: str) -> Value:
    epsilon, bias = config.number("norm_eps", 1e-5), config.flag("norm_bias", False)
    return t.layer_norm(x, name, epsilon, bias=bias)


def trace(config: Config) -> Program:
    hidden, width = config.size("hidden_size"), config.size("intermediate_size")
    head_size, rest = divmod(hidden, config.size("num_attention_heads"))
    if rest:
        raise config.refuse("num_attention_heads", "it must divide the hidden size")
    t = Tracer()

    @cache
    def rope_table(kind: str) -> Value:
        settings = {
            "rope_theta": config.number(*_THETAS[kind]),
            **config.section("rope_scaling").fields,
            **config.section("rope_parameters").section(kind).fields,
        }
        fields = {"rope_parameters": settings, "max_position_embeddings": positions}
        rope = read_rope(Config(fields), head_size)
        return t.rope_table(rope.frequencies, rope.factor)

    def attention(x: Value, name: str, index: int) -> Value:
        usual = SLIDING if index % config.size("global_attn_every_n_layers", 3) else FULL
        kind = config.for_layer("layer_types", index, usual, (FULL, SLIDING))
        radius = config.size("local_attention", 128) // 2 if kind == SLIDING else None
        bias = config.flag("attention_bias", False)
        q, k, v = t.split(t.linear(x, f"{name}.Wqkv", 3 * hidden, bias=bias), *[hidden] * 3)
        q, k = (t.rope(part, rope_table(kind), head_size) for part in (q, k))
        x = t.encoder_attention(q, k, v, head_size, window=(radius, radius))
        return t.linear(x, f"{name}.Wo", hidden, bias=bias)

    def mlp(x: Value, name: str) -> Value:
        bias = config.flag("mlp_bias", False)
        gate, up = t.split(t.linear(x, f"{name}.Wi", 2 * width, bias=bias), width, width)
        x = t.activate(gate, config.activation("hidden_activation", "gelu"), times=up)
        return t.linear(x, f"{name}.Wo", hidden, bias=bias)

    positions = config.size("max_position_embeddings", 8192)
    x = t.embed("model.embeddings.tok_embeddings", config.size("vocab_size"), hidden)
    x = _norm(t, config, x, "model.embeddings.norm")
    for index in range(config.size("num_hidden_layers", most=MAX_LAYERS)):
        layer = f"model.layers.{index}"
        normed = _norm(t, config, x, f"{layer}.attn_norm") if index else x
        x = t.add(x, attention(normed, f"{layer}.attn", index))
        x = t.add(x, mlp(_norm(t, config, x, f"{layer}.mlp_norm"), f"{layer}.mlp"))
    _norm(t, config, x, "model.final_norm")
    return t.program(config.context_length(positions, positions), "every_row")


def classifier(t: Tracer, config: Config, x: Value, labels: int) -> Value:
    if config.choice("classifier_pooling", ("cls", "mean")) == "mean":
        x = t.pool(x, "mean")
    x = t.linear(x, "head.dense", x.width, bias=config.flag("classifier_bias", False))
    x = t.activate(x, config.activation("classifier_activation", "gelu"))
    return t.linear(_norm(t, config, x, "head.norm"), "classifier", labels, bias=True)


FAMILY = Family(trace, spare=r"(head|decoder)\..*", classifier=classifier)
