"""Gives sequences their images' embeddings: from memory, from disk, or from the vision tower.

The tower runs between steps, a slice of time at once, so that other replies keep streaming.
"""

import time
from collections import OrderedDict
from collections.abc import Iterator
from concurrent.futures import wait

import numpy as np
from numpy.typing import NDArray

from warmline.engine.sequence import Sequence
from warmline.engine.step import Backend
from warmline.errors import EngineError
from warmline.inputs.prompt_image import PromptImage
from warmline.program.vision import Tile
from warmline.storage.disk_cache import DiskCache
from warmline.system.fair_lock import FairLock
from warmline.system.job_thread import JobThread

SLICE_SECONDS = 0.1
CACHE_BYTES = 2**27  # of embeddings in memory, besides those that sequences are about to read

Embeddings = NDArray[np.float32]


class ImageEncoder:
    def __init__(
        self, backend: Backend, cores: FairLock, disk: DiskCache, is_caching: bool, rows: int
    ) -> None:
        """`rows` is the furthest that one step moves a cursor."""
        self._backend, self._cores, self._disk, self._rows = backend, cores, disk, rows
        self._capacity = CACHE_BYTES if is_caching else 0
        self._cache: OrderedDict[bytes, Embeddings] = OrderedDict()  # least recently used first
        self._preparer: JobThread | None = None
        self._job: tuple[bytes, Iterator[Embeddings | None]] | None = None
        self._is_alone = False  # no sequence can run until the job is done
        self.images_encoded = 0

    def supply(self, running: list[Sequence]) -> dict[Sequence, Exception]:
        """Works on one missing image, the oldest. Returns the sequences that this has failed."""
        missing = {s: image for s in running if s.images and (image := self._attach(s))}
        if not self._job or all(image.digest != self._job[0] for image in missing.values()):
            self._job = next(((i.digest, self._encode(i)) for i in missing.values()), None)
        if not self._job:
            return {}
        digest, pieces = self._job
        waiting = [sequence for sequence, image in missing.items() if image.digest == digest]
        self._is_alone = len(missing) == len(running)
        try:
            embeddings = next(pieces)
        except Exception as error:
            self._job = None
            return dict.fromkeys(waiting, error)
        if embeddings is not None:
            self._job = None
            self.images_encoded += 1
            for sequence in waiting:
                self._give(sequence, digest, embeddings, is_new=True)
        return {}

    def reset(self) -> None:
        """After the backend has lost the tile that it was encoding."""
        self._job = None

    def close(self) -> None:
        if self._preparer:
            self._preparer.close()

    def _attach(self, sequence: Sequence) -> PromptImage | None:
        """Gives it what is cached of its next chunk's images. Returns the first that is not."""
        held, ahead = sequence.embeddings, sequence.images_before(sequence.computed + self._rows)
        sequence.embeddings = {i.digest: held[i.digest] for i in ahead if i.digest in held}
        for image in () if sequence.is_loading else ahead:
            if image.digest not in sequence.embeddings:
                if (found := self._find(image)) is None:
                    return image
                self._give(sequence, image.digest, found, is_new=False)
        return None

    def _find(self, image: PromptImage) -> Embeddings | None:
        if image.digest in self._cache:
            return self._cache[image.digest]
        stored = self._disk.read(image.digest, 4 * len(image.positions) * image.width)
        if stored is None:
            return None
        return np.frombuffer(stored, np.float32).reshape(-1, image.width)

    def _give(self, sequence: Sequence, digest: bytes, found: Embeddings, is_new: bool) -> None:
        sequence.embeddings[digest] = self._cache[digest] = found
        self._cache.move_to_end(digest)
        while sum(each.nbytes for each in self._cache.values()) > self._capacity:
            self._cache.popitem(last=False)
        self._disk.keep([digest], lambda _: found.tobytes(), sequence.owner, is_new)

    def _encode(self, image: PromptImage) -> Iterator[Embeddings | None]:
        """Yields None after each slice of the work, and at last the embeddings."""

        def prepare() -> list[Tile]:
            self._backend.load_tower()
            return image.tiles()

        self._preparer = self._preparer or JobThread("warmline-images")
        prepared = self._preparer.submit(prepare)
        try:
            while wait([prepared], SLICE_SECONDS if self._is_alone else 0).not_done:
                yield None
        finally:
            prepared.cancel()
        parts, deadline = [], time.monotonic() + SLICE_SECONDS
        for tile in prepared.result():
            with self._cores:
                part = self._backend.encode(tile, deadline - time.monotonic())
            while part is None:
                yield None
                with self._cores:
                    deadline = time.monotonic() + SLICE_SECONDS
                    part = self._backend.encode(None, SLICE_SECONDS)
            parts.append(part if tile.order is None else part[tile.order])
        if not np.isfinite(embeddings := np.concatenate(parts)).all():
            raise EngineError("an image's embeddings were not finite")
        yield embeddings
