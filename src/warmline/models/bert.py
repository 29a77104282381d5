"""BERT, and with it MiniLM, E5, BGE and GTE."""

from warmline.models.family import Config, Family
from warmline.models.layers.encoder import Encoder
from warmline.program.ops import Value
from warmline.program.tracer import Tracer


def classifier(t: Tracer, config: Config, x: Value, labels: int, prefix: str = "bert.") -> Value:
    x = t.activate(t.linear(x, f"{prefix}pooler.dense", x.width, bias=True), "tanh")
    return t.linear(x, "classifier", labels, bias=True)


# The pooler and the heads of pre-training, and a table of positions that old versions saved.
SPARE = r"(\w+\.)?(pooler|cls|lm_head)\..*|.*\.position_ids"
FAMILY = Family(Encoder.trace, base_prefix="bert.", spare=SPARE, classifier=classifier)
