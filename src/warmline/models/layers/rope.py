"""RoPE frequencies, for each `rope_type`.

transformers changes the `dynamic` and `longrope` frequencies as a sequence grows, which would make
a stored key depend on later tokens. Here they are fixed at load, at what it uses for a sequence of
`max_model_len`. That defaults to the length below which they never change.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from warmline.models.family import Config

Frequencies = NDArray[np.float64]


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # radians per position
    factor: float  # multiplies the cosines and sines: YaRN's attention factor
    context_length: int


def read_rope(
    config: Config, head_size: int, may_be_partial: bool = False, scales_queries: bool = False
) -> Rope:
    """The flags say that the caller honours partial_rotary_factor and llama_4_scaling_beta."""
    rope = rope_fields(config)
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind != "proportional" and (share := rope.number("partial_rotary_factor", 1)) != 1:
        if not may_be_partial or share > 1:
            raise rope.refuse("partial_rotary_factor", "this architecture rotates whole heads")
        head_size = int(head_size * share)
    if head_size % 2 or not head_size:
        raise config.refuse("head_dim", "rotary embeddings need an even head size")
    if rope.get("llama_4_scaling_beta") and not scales_queries:
        raise rope.refuse(
            "llama_4_scaling_beta", "it changes the arithmetic, and is not implemented"
        )
    positions = config.size("max_position_embeddings", 2048)
    original = rope.size("original_max_position_embeddings", positions)
    theta = rope.number("rope_theta", 10_000)
    exponents = np.arange(0, head_size, 2) / head_size
    frequencies: Frequencies = theta**-exponents
    factor = 1.0

    stretched = {"linear": positions, "dynamic": positions, "yarn": original}.get(str(kind), 0)
    longest = max(positions, int(stretched * rope.number("factor", 1)))
    length = config.context_length(original if kind == "longrope" else positions, longest)

    match kind:
        case "default" | "mrope":  # whose three axes agree on text
            pass
        case "linear":
            frequencies /= rope.number("factor")
        case "dynamic":
            growth = 1 + rope.number("factor") * max(0, length / positions - 1)
            frequencies = (theta * growth ** (head_size / (head_size - 2))) ** -exponents
        case "llama3":
            low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
            rotations = original * frequencies / math.tau
            frequencies = _blend(frequencies, rope.number("factor"), _ramp(rotations, high, low))
        case "yarn":
            stretch = rope.number("factor", positions / original)
            frequencies = _blend(frequencies, stretch, _yarn_ramp(rope, theta, original, head_size))
            factor = rope.number("attention_factor", _yarn_factor(rope, stretch))
        case "longrope":
            name = "long_factor" if length > original else "short_factor"
            if np.shape(rope.get(name)) != frequencies.shape:
                raise rope.refuse(name, f"it must be a list of {len(frequencies)} numbers")
            frequencies /= rope.get(name)
            stretch = max(1, rope.number("factor", positions / original))
            factor = rope.number("attention_factor", math.sqrt(1 + math.log(stretch, original)))
        case "proportional":
            frequencies /= rope.number("factor", 1)
            frequencies[int(rope.number("partial_rotary_factor", 1) * head_size // 2) :] = 0
        case _:
            raise rope.refuse(
                "rope_type" if "rope_type" in rope.fields else "type",
                "the supported rope types are default, linear, dynamic, llama3, yarn, longrope "
                "and proportional",
            )
    return Rope(tuple(frequencies.astype(np.float32).tolist()), factor, length)


def rope_fields(config: Config) -> Config:
    """Newer configs gather these in `rope_parameters`; older ones spread them out."""
    name = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    nested = config.get(name, {})
    if not isinstance(nested, dict) or any(isinstance(value, dict) for value in nested.values()):
        raise config.refuse(name, "it must be one object of rope settings")

    def top_level(*names: str) -> dict[str, object]:
        return {name: config.get(name) for name in names if config.get(name) is not None}

    return Config(
        top_level("rope_theta", "partial_rotary_factor")
        | nested
        | top_level("original_max_position_embeddings"),
        file=config.file,
    )


def _ramp(x: Frequencies, zero_at: float, one_at: float) -> Frequencies:
    return np.clip((x - zero_at) / (one_at - zero_at or 1e-3), 0, 1)


def _blend(frequencies: Frequencies, stretch: float, share: Frequencies) -> Frequencies:
    """NTK-by-parts: interpolates a frequency by `stretch` where its share is 1, not where 0."""
    return frequencies * (1 - share + share / stretch)


def _yarn_ramp(rope: Config, theta: float, original: int, head_size: int) -> Frequencies:
    def correction_dim(rotations: float) -> float:
        return head_size / 2 * math.log(original / (rotations * math.tau), theta)

    first = correction_dim(rope.number("beta_fast", 32))
    last = correction_dim(rope.number("beta_slow", 1))
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    pairs = np.arange(head_size // 2, dtype=np.float64)
    return _ramp(pairs, max(first, 0), min(last, head_size - 1))


def _yarn_factor(rope: Config, stretch: float) -> float:
    growth = 0.1 * math.log(max(1, stretch))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return (1 + growth * rope.number("mscale")) / (1 + growth * rope.number("mscale_all_dim"))
    return 1 + growth
