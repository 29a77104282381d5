"""Calibrates and packs a network once, and keeps both on disk.

Weights that run as stored are only rearranged, which is as quick as reading them: no copy is kept.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from hashlib import sha256
from pathlib import Path
from threading import Thread

from warmline.backends.arena import Array, Layout, allocate
from warmline.backends.native import _native
from warmline.backends.native.calibration import calibrate
from warmline.backends.native.formats import WeightLayout, smoothing_shape
from warmline.backends.native.packing import pack
from warmline.backends.packed_file import Store
from warmline.program.ops import Keep
from warmline.system.job_thread import settle
from warmline.system.progress import track
from warmline.weights.network import Network

# Raise this with any change to a kernel's bits, to calibration, or to a layout of weights or cache:
# it makes what was stored before a miss.
ARITHMETIC_VERSION = 5

_DIGEST = ""  # beside the smoothing factors, which go by their modules' names


class Packer:
    def __init__(
        self, replay: _native.Replay, folder: Path, samples: Callable[[], Sequence[list[int]]]
    ) -> None:
        self._replay, self._store, self._samples = replay, Store(folder), samples

    def weights(self, network: Network, layout: WeightLayout) -> tuple[Array, bytes]:
        """And a digest of all that shapes them, which is the same for every rank of any group."""
        whole, unshared = network.whole, layout
        if network.share_of:
            unshared = WeightLayout(whole.modules, whole.precision, whole.checkpoint)
        smoothings, digest = self._calibrated(whole, unshared)

        def build() -> Array:
            memory = allocate(layout.arrays.size, huge_pages=True)
            pack(layout, memory, smoothings, self._replay, partial(track, description="Packing"))
            return memory

        if layout.stored:
            return build(), digest
        memory, _ = self._store.get(network, _shapes(layout), digest, layout.arrays.size, build)
        return memory, digest

    def _calibrated(self, network: Network, layout: WeightLayout) -> tuple[dict[str, Array], bytes]:
        """Of the ranks on a host, the first does the work and the others wait for its file."""
        checkpoint = network.checkpoint
        # What is kept for a drafter has no bearing on the weights.
        ops = tuple(op for op in network.programs[0].ops if not isinstance(op, Keep))
        program = replace(network.programs[0], ops=ops)
        calibrates = checkpoint.stamp is not None and layout.quantized and not network.is_head
        samples = self._samples() if calibrates else []
        if tables := program.position_tables:
            samples = [sample[: tables[0].shape[0]] for sample in samples]
        arrays = Layout[str]()
        arrays.add(_DIGEST, (16,), "u1")
        for module in layout.quantized:
            arrays.add(module.name, smoothing_shape(module))

        def build() -> Array:
            views = arrays.views(memory := allocate(arrays.size))
            # Hashing runs ahead of calibration, and so reads the files from disk for it.
            digest = Future[bytes]()
            Thread(target=settle, args=(digest, checkpoint.digest), daemon=True).start()
            for name, smoothing in calibrate(program, layout, samples, self._replay).items():
                views[name][:] = smoothing
            views[_DIGEST][:] = list(digest.result())
            return memory

        variant = (ops, _shapes(layout))
        memory, checksum = self._store.get(
            network, variant, (ARITHMETIC_VERSION, samples), arrays.size, build
        )
        return arrays.views(memory), sha256(
            repr((ARITHMETIC_VERSION, variant)).encode() + checksum
        ).digest()


def _shapes(layout: WeightLayout) -> list[object]:
    return [(module.weight, module.bias, layout.plan[module.name]) for module in layout.modules]
