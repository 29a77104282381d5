"""A vision tower on the native kernels, run one stage at a time so that it can pause after any."""

from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path

from warmline.backends.arena import Array
from warmline.backends.memory import size_text
from warmline.backends.native import _native
from warmline.backends.native.formats import PackedWeights, WeightLayout
from warmline.backends.native.lowering import Lowering, fused
from warmline.backends.native.packer import Packer
from warmline.backends.native.schedule import Buffers, make_schedule
from warmline.backends.tower import merge_patches
from warmline.engine.step import Entry, Step
from warmline.errors import EngineError
from warmline.program.ops import MergePatches, Op, TileInput, WindowAttention
from warmline.program.vision import Tile
from warmline.system.machine import free_memory
from warmline.weights.network import Network

Piece = tuple[Op, _native.Stage | None]  # a stage and its first op, or an op that only moves rows


class NativeTower:
    def __init__(
        self, network: Network, format: _native.CacheFormat, replay: _native.Replay, folder: Path
    ) -> None:
        (self._program,), self._format, self._replay = network.programs, format, replay
        layout = WeightLayout(network.modules, network.precision, network.checkpoint)
        _check_room("the vision tower", layout.arrays.size, "use a smaller dtype")
        # The calibration samples are text, so its linears are rotated but not smoothed.
        memory, _ = Packer(replay, folder, samples=list).weights(network, layout)
        self._weights = PackedWeights(layout, layout.arrays.views(memory))
        self._lowered: dict[int, tuple[Buffers, list[Piece]]] = {}  # for the last size of tile

    def __call__(self, tile: Tile) -> Iterator[Array | None]:
        if (rows := tile.patches) not in self._lowered:
            self._lowered.clear()
            self._lowered[rows] = self._lower(rows)
        buffers, pieces = self._lowered[rows]
        step, windows = _step([rows]), _step(tile.windows)
        for op, stage in pieces:
            if isinstance(op, TileInput):
                buffers[op.output][:] = tile.inputs[op.name]
            elif isinstance(op, MergePatches):
                step = _step([rows := tile.patches // op.count])
                buffers[op.output][:rows] = merge_patches(op, buffers[op.inputs[0]])
            elif stage:
                self._replay.apply(stage, windows if isinstance(op, WindowAttention) else step)
                yield None
        yield buffers[self._program.result][:rows].copy()

    def _lower(self, patches: int) -> tuple[Buffers, list[Piece]]:
        formats = self._weights.layout.input_formats
        section = make_schedule(self._program, formats, patches, 1).body
        _check_room("this image", section.layout.size, "make it smaller")
        buffers = section.allocate()
        moves = TileInput | MergePatches
        runs = fused(section.ops)
        lowering = Lowering(self._weights, buffers, {}, self._format)
        lowering.bind_vectors(section.ops)
        return buffers, [
            (run[0], None if isinstance(run[0], moves) else lowering.stages(run)[0]) for run in runs
        ]


def _step(lengths: Iterable[int]) -> Step:
    """Of sequences with these lengths, within each of which attention stays."""
    return Step.of([Entry(array("i", [0]) * length, [], 0, length) for length in lengths])


def _check_room(what: str, size: int, advice: str) -> None:
    if size > (free := free_memory()):
        raise EngineError(
            f"{what} needs {size_text(size)} of memory, but only {size_text(free)} is free; "
            + advice
        )
