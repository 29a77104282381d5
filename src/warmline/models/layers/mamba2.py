"""The Mamba-2 mixer: a short convolution, the selective scan (SSD), and a gated RMSNorm."""

import math
from dataclasses import dataclass

from warmline.models.family import Config
from warmline.models.layers.decoder import FULL, LINEAR, Decoder
from warmline.program.ops import ActivationKind, Value

# Published configs have the first of each pair of names, and transformers now writes the second.
MAMBA, ATTENTION = ("mamba", LINEAR), ("attention", FULL)
MAX_TAPS = 16  # of a convolution: it reads no further back than the previous cache block


@dataclass(frozen=True)
class Mamba2:
    heads: int
    head_size: int
    state_size: int
    groups: int  # of heads that share B and C, and are normalised together
    taps: int
    has_conv_bias: bool
    has_projection_bias: bool
    activation: ActivationKind
    dt_limit: tuple[float, float]

    def __call__(self, decoder: Decoder, x: Value, name: str) -> Value:
        t, inner, bias = decoder.t, self.heads * self.head_size, self.has_projection_bias
        widths = (inner, self.groups * self.state_size, self.groups * self.state_size)
        projected = t.linear(x, f"{name}.in_proj", inner + sum(widths) + self.heads, bias=bias)
        z, *xbc, dt = t.split(projected, inner, *widths, self.heads)

        weights = t.vector(f"{name}.conv1d.weight", sum(widths), 1, self.taps)
        filters = t.split(weights, *(width * self.taps for width in widths))
        biases: list[Value] | list[None] = [None] * 3
        if self.has_conv_bias:
            biases = t.split(t.vector(f"{name}.conv1d.bias", sum(widths)), *widths)
        sizes = (self.head_size, self.state_size, self.state_size)
        convolved = [*map(t.causal_conv1d, xbc, filters, sizes, biases)]
        x, b, c = (t.activate(part, self.activation) for part in convolved)

        gates = [
            dt,
            *(t.vector(f"{name}.{part}", self.heads) for part in ("A_log", "dt_bias", "D")),
        ]
        y = t.activate(z, "silu", times=t.mamba2(x, gates, b, c, self.state_size, self.dt_limit))
        if self.groups == 1:
            y = decoder.norm(y, f"{name}.norm")
        else:
            size = inner // self.groups
            y = t.rms_norm(y, f"{name}.group_norm", decoder.epsilon, head_size=size, fill=1)
            y = t.multiply(y, t.vector(f"{name}.norm.weight", inner))
        return t.linear(y, f"{name}.out_proj", decoder.hidden, bias=bias)


def read_dt_limit(config: Config) -> tuple[float, float]:
    """JSON has no infinity, so transformers writes it as {"__float__": "Infinity"}."""
    match config.get("time_step_limit", [0, math.inf]):
        case [int() | float() as low, {"__float__": "Infinity"}] if low >= 0:
            return float(low), math.inf
        case [int() | float() as low, int() | float() as high] if 0 <= low <= high:
            return float(low), float(high)
    raise config.refuse("time_step_limit", "it must be the least and the greatest time step")
