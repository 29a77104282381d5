"""A network in memory: its packed weights, its cache, and a graph for each of its programs."""

from dataclasses import replace
from hashlib import sha256

from warmline.backends.arena import Array, allocate
from warmline.backends.native import _native
from warmline.backends.native.formats import PackedWeights, WeightLayout, block_layouts
from warmline.backends.native.lowering import Lowering
from warmline.backends.native.packer import Packer
from warmline.backends.native.schedule import Schedule, make_schedule
from warmline.program.ops import AllGather
from warmline.program.program import Program
from warmline.weights.network import Network

LOGIT_ROWS = 64  # computed at a time; enough that the head is bound by multiplying, not reading


class NetworkPlan:
    def __init__(
        self,
        network: Network,
        rows: int,
        cache_format: _native.CacheFormat,
        target: "NetworkPlan | None" = None,
    ) -> None:
        self.network, self.cache_format = network, cache_format
        self.weights = WeightLayout(network.modules, network.precision, network.checkpoint)
        self.blocks = block_layouts(network.programs, cache_format)
        lent = target.weights.input_formats if target else {}
        input_formats = {name: lent[name] for name in network.borrowed if name in lent}
        input_formats |= self.weights.input_formats
        self.schedules = [
            make_schedule(program, input_formats, rows, min(rows, LOGIT_ROWS))
            for program in network.programs
        ]
        sections = [section for s in self.schedules for section in (s.body, s.tail)]
        self.scratch = sum(section.layout.size for section in sections)
        self.gathered_floats = max(
            (
                s.rows * op.slots * max(op.widths)
                for s in sections
                for op in s.ops
                if isinstance(op, AllGather)
            ),
            default=0,
        )


class LoadedNetwork:
    """A drafter may use the weights and the stores of its `target`."""

    def __init__(
        self,
        plan: NetworkPlan,
        blocks: tuple[int, ...],
        packer: Packer,
        target: "LoadedNetwork | None" = None,
    ) -> None:
        network = plan.network
        memory, digest = packer.weights(network, plan.weights)
        arithmetic = ([program.ops for program in network.whole.programs], plan.cache_format.name)
        self.fingerprint = sha256(digest + repr(arithmetic).encode()).digest()
        self.weights: PackedWeights = PackedWeights(
            plan.weights, plan.weights.arrays.views(memory), target.weights if target else None
        )
        # A block's layers lie together, so a block is one run of memory and unused ones cost none.
        self.caches = [
            allocate(count * layout.size).reshape(count, layout.size)
            for count, layout in zip(blocks, plan.blocks, strict=True)
        ]
        self.parts: dict[int | str, Array] = {
            key: cache[:, span]
            for cache, layout in zip(self.caches, plan.blocks, strict=True)
            for key, span in layout.spans.items()
        }
        self._reachable = (target.parts if target else {}) | self.parts
        self.graphs = [
            self._graph(schedule, program, plan.cache_format)
            for schedule, program in zip(plan.schedules, network.programs, strict=True)
        ]

    def _graph(
        self, schedule: Schedule, program: Program, format: _native.CacheFormat
    ) -> _native.Graph:
        body, tail = schedule.body.allocate(), schedule.tail.allocate()
        lowering = Lowering(self.weights, body, self._reachable, format)
        return _native.Graph(
            lowering.stages(schedule.body.ops),
            replace(lowering, buffers=tail, selected_from=body).stages(schedule.tail.ops),
            tail[program.result],
            _native.GraphOutput[program.output],
        )
