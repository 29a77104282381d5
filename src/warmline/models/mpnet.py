"""MPNet: RoBERTa with T5's relative position bias, which all layers share."""

import math
from functools import cached_property

from warmline.models import roberta
from warmline.models.bert import SPARE
from warmline.models.family import Family
from warmline.models.layers.encoder import Encoder, LayerNames
from warmline.program.ops import Value

_MAX_DISTANCE = 128


def _bucket(ahead: int) -> int:
    """16 for each direction: one for each distance below 8, then on a logarithmic scale."""
    distance = abs(ahead)
    if distance >= 8:
        distance = min(15, 8 + int(2 * math.log2(distance / 8)))
    return distance + 16 * (ahead > 0)


class MPNet(Encoder):
    prefix = "mpnet."
    names = LayerNames(
        qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        out="attention.attn.o",
        attention_norm="attention.LayerNorm",
    )
    token_types = 0
    first_position = 2

    @cached_property
    def position_bias(self) -> Value:
        buckets = self.config.size("relative_attention_num_buckets", 32, least=32)
        name = f"{self.prefix}encoder.relative_attention_bias.weight"
        return self.t.vector(name, self.hidden // self.head_size, buckets, transposed=True)

    def attend(self, q: Value, k: Value, v: Value) -> Value:
        buckets = [*map(_bucket, range(-_MAX_DISTANCE, _MAX_DISTANCE + 1))]
        return self.t.encoder_attention(
            q, k, v, self.head_size, bias=self.position_bias, buckets=buckets
        )


FAMILY = Family(
    MPNet.trace,
    base_prefix="mpnet.",
    # Int8's error in these layers is amplified by later ones, to a cosine of 0.997 on some texts.
    keep_in_fp32=("layer.[0-2]",),
    spare=SPARE,
    classifier=roberta.classifier,
)
