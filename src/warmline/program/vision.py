"""What a vision tower is given, and how a text model's program takes what the tower gives."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count

import numpy as np
from numpy.typing import NDArray

from warmline.program import ops
from warmline.program.ops import Op, Value
from warmline.program.program import Program


@dataclass(frozen=True)
class Tile:
    """Patches that attend to each other: a whole image, or a crop of it.

    Those that merge into one token are neighbours, so merging them is a reshape.
    """

    inputs: Mapping[str, NDArray[np.float32]]  # by the name of a `TileInput`
    windows: tuple[int, ...] = ()  # their lengths, for `WindowAttention`
    order: NDArray[np.intp] | None = None  # for each token of the prompt, its row of the result

    @property
    def patches(self) -> int:
        return len(next(iter(self.inputs.values())))


def taking_images(
    program: Program,
    deepstack_layers: int = 0,
    rope_axes: Sequence[int] = (),
    bidirectional_layers: Container[int] = (),
) -> Program:
    """The same for text. An image token's embedding replaces the first layer's input.

    With DeepStack the embedding has further parts, which are added after the first few layers.
    """
    fed = {value: index for index, value in enumerate(program.layer_inputs[: deepstack_layers + 1])}
    sources, layers = count(len(program.ops)), count()
    replaced: dict[Value, Value] = {}
    result: list[Op] = []
    for op in program.ops:
        op = replace(op, inputs=tuple(replaced.get(value, value) for value in op.inputs))
        if isinstance(op, ops.RopeTable) and rope_axes:
            op = ops.MultimodalRopeTable(**vars(op), axes=tuple(rope_axes))
        elif isinstance(op, ops.Attention) and next(layers) in bidirectional_layers:
            op = ops.ImageAttention(**vars(op))
        result.append(op)
        if (index := fed.get(x := op.output)) is not None:
            replaced[x] = Value(next(sources), x.width)
            result.append(ops.ImageEmbedding((x,), replaced[x], index * x.width, index > 0))
    layer_inputs = tuple(replaced.get(value, value) for value in program.layer_inputs)
    return replace(program, ops=tuple(result), layer_inputs=layer_inputs)
