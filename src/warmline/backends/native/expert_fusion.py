"""Fuses the ops of a layer's experts into one, which needs no buffers between them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from warmline.program.ops import Activate, Experts, Linear, Op


@dataclass(frozen=True)
class ExpertMlps(Op):
    """down(activation(gate(x), up(x))) for each chosen expert. It quantises down's input itself."""

    projections: tuple[Experts, ...]  # gate and up, or up alone
    activation: Activate
    down: Experts


def fuse_experts(ops: Sequence[Op]) -> Iterator[Op]:
    """Experts that are sharded over ranks stay apart, since an all-gather precedes `down`."""
    at = 0
    while at < len(ops):
        fused = _expert_mlps(ops[at : at + 5])
        if not fused:
            yield ops[at]
        else:
            yield fused
            at = ops.index(fused.down, at)
        at += 1


def matmuls(ops: Iterable[Op]) -> Iterator[Linear | Experts]:
    """Those that are fused into an `ExpertMlps` too."""
    for op in ops:
        if isinstance(op, ExpertMlps):
            yield from (*op.projections, op.down)
        elif isinstance(op, Linear | Experts):
            yield op


def _expert_mlps(ops: Sequence[Op]) -> ExpertMlps | None:
    """Between the activation and `down` there may be the op that quantises its input."""
    projections: tuple[Experts, ...]
    match ops:
        case [Experts() as gate, Experts() as up, Activate() as activation, *rest]:
            projections = (gate, up)
        case [Experts() as up, Activate() as activation, *rest]:
            projections = (up,)
        case _:
            return None
    down = next((op for op in rest[:2] if isinstance(op, Experts)), None)
    if not down or activation.inputs != tuple(op.output for op in projections):
        return None
    between = [op.output for op in rest[: rest.index(down)]]
    if down.inputs != (activation.output, up.inputs[1], *between):
        return None
    return ExpertMlps(up.inputs, down.output, projections, activation, down)
