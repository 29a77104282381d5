"""Medusa: for each draft token, residual layers and an LM head, over one hidden state."""

from warmline.errors import check_integer
from warmline.program.program import Program
from warmline.program.tracer import Tracer
from warmline.spec_decode.heads.head import HIDDEN, Head, HeadSource


def is_in(source: HeadSource) -> bool:
    return bool(source.count(r"(?:blocks\.)?(\d+)\.(?:layers\.0|0\.linear)\.weight"))


def trace(source: HeadSource) -> Head:
    is_vllms = "blocks.0.layers.0.weight" in source.tensors
    layer_name = "blocks.{}.layers.{}" if is_vllms else "{}.{}.linear"
    hidden = source.shape(f"{layer_name.format(0, 0)}.weight", 1)
    source.check_hidden_size(hidden)
    heads = source.count(layer_name.format(r"(\d+)", 0))
    check_integer("its number of heads", heads, 1, 64)
    layers = source.count(layer_name.format(0, r"(\d+)"))

    def draft_step(index: int) -> Program:
        t = Tracer()
        x = t.recall(HIDDEN, hidden, lag=index + 1)
        for layer in range(layers):
            x = t.add(
                x, t.activate(source.linear(t, x, layer_name.format(index, layer), hidden), "silu")
            )
        own = f"lm_heads.{index}" if is_vllms else f"{index}.{layers}"
        name = own if f"{own}.weight" in source.tensors else "lm_head"
        return source.logits(t, x, name, source.integers("token_map"))

    return Head([*map(draft_step, range(heads))], False, {HIDDEN: source.target.hidden})
