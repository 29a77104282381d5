"""RoBERTa, XLM-RoBERTa and CamemBERT: BERT, whose positions start after the padding token's id."""

from warmline.models.bert import SPARE
from warmline.models.family import Config, Family
from warmline.models.layers.encoder import Encoder
from warmline.program.ops import Value
from warmline.program.tracer import Tracer


class Roberta(Encoder):
    prefix = "roberta."

    @property
    def first_position(self) -> int:
        return self.config.size("pad_token_id", 1, least=-1) + 1


def classifier(t: Tracer, config: Config, x: Value, labels: int) -> Value:
    x = t.activate(t.linear(x, "classifier.dense", x.width, bias=True), "tanh")
    return t.linear(x, "classifier.out_proj", labels, bias=True)


FAMILY = Family(Roberta.trace, base_prefix="roberta.", spare=SPARE, classifier=classifier)
