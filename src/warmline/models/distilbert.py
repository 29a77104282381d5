"""DistilBERT: BERT under other names, without token types."""

from warmline.models.family import Config, Family
from warmline.models.layers.encoder import Encoder, LayerNames
from warmline.program.ops import Value
from warmline.program.program import Program
from warmline.program.tracer import Tracer


class DistilBert(Encoder):
    prefix = "distilbert."
    names = LayerNames(
        layers="transformer.layer",
        qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        out="attention.out_lin",
        attention_norm="sa_layer_norm",
        up="ffn.lin1",
        down="ffn.lin2",
        mlp_norm="output_layer_norm",
    )
    token_types = 0


def trace(config: Config) -> Program:
    return DistilBert.trace(
        config.with_aliases(
            hidden_size="dim",
            intermediate_size="hidden_dim",
            num_hidden_layers="n_layers",
            num_attention_heads="n_heads",
            hidden_act="activation",
        )
    )


def classifier(t: Tracer, config: Config, x: Value, labels: int) -> Value:
    x = t.activate(t.linear(x, "pre_classifier", x.width, bias=True), "relu")
    return t.linear(x, "classifier", labels, bias=True)


_SPARE = r"vocab_.*|.*\.position_ids"
FAMILY = Family(trace, base_prefix="distilbert.", spare=_SPARE, classifier=classifier)
