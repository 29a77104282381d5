"""Qwen3: Qwen2 with QK-norm, and without biases."""

from warmline.models.family import Family
from warmline.models.qwen2 import DEFAULTS, Qwen


class Qwen3(Qwen):
    has_qk_norm = True


FAMILY = Family(Qwen3.trace, DEFAULTS | {"head_dim": 128})
VL_FAMILY = Family(Qwen3.trace, {**FAMILY.defaults, "rope_theta": 5e5})
