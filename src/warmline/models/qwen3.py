"""Qwen3: a norm on each head of the queries and keys."""

from warmline.models.family import Family
from warmline.models.qwen2 import DEFAULTS, Qwen


class Qwen3(Qwen):
    norms_heads = True


FAMILY = Family(Qwen3.trace, DEFAULTS | {"head_dim": 128})
