"""The MLP speculator: each draft step mixes the last state with the last token's embedding."""

import math

from warmline.program.program import Program
from warmline.program.tracer import Tracer
from warmline.spec_decode.heads.head import HIDDEN, STATE, Head, HeadSource

EPSILON = 1e-6


def is_in(source: HeadSource) -> bool:
    return "proj.0.weight" in source.tensors


def trace(source: HeadSource) -> Head:
    config = source.config
    inner, hidden = source.shape("proj.0.weight", 0), source.shape("proj.0.weight", 1)
    source.check_hidden_size(hidden)
    steps = config.size("n_predict", source.count(r"proj\.(\d+)\."), most=15)
    # So that half of the last step's state still comes from the target's.
    state_weight = 0.5 ** (0.5 / steps)
    token_weight = math.sqrt((1 - state_weight**2) * inner / 2)

    def draft_step(index: int) -> Program:
        def name(part: str) -> str:
            """Of tied modules, a checkpoint holds any one. `proj.0` is never tied."""
            first = int(part == "proj")
            if not config.flag("tie_weights", False) or index < first:
                return f"{part}.{index}"
            names = [f"{part}.{other}" for other in range(first, steps)]
            return next((n for n in names if f"{n}.weight" in source.tensors), names[0])

        t = Tracer()
        x = t.recall(STATE, inner, lag=1) if index else t.recall(HIDDEN, hidden, lag=1)
        if not index and config.flag("scale_input", False):
            x = t.rms_norm(x, "ln0", EPSILON, fill=math.sqrt(0.5))
        token = t.embed(name("emb"), source.target.logits.width, inner)
        x = t.add(
            t.linear(x, name("proj"), inner), t.concat(token, factor=token_weight / state_weight)
        )
        x = t.activate(t.rms_norm(x, name("ln"), EPSILON, bias=True), "gelu")
        t.keep(x, STATE)
        t.linear(x, name("head"), source.target.logits.width)
        return t.program(source.target.context_length)

    return Head([*map(draft_step, range(steps))], False, {HIDDEN: source.target.hidden})
