"""Llama 1 to 3, and the models that share its layout, such as SmolLM2 and TinyLlama."""

from warmline.models.family import Family
from warmline.models.layers.decoder import Decoder

FAMILY = Family(Decoder.trace)
