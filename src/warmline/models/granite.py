"""Granite 3: Llama with multipliers on the embeddings, scores, residual branches and logits."""

from warmline.models.family import Family
from warmline.models.layers.decoder import Decoder
from warmline.program.ops import Value


class Granite(Decoder):
    def embed(self) -> Value:
        return self.t.scale(super().embed(), self.config.number("embedding_multiplier", 1))

    def attention_scale(self, index: int) -> float:
        return self.config.number("attention_multiplier", 1)

    def residual(self, x: Value, branch: Value) -> Value:
        return self.t.add(x, self.t.scale(branch, self.config.number("residual_multiplier", 1)))

    def logits(self, x: Value) -> Value:
        return self.t.scale(super().logits(x), 1 / self.config.number("logits_scaling", 1))


FAMILY = Family(Granite.trace)
