"""A GGUF's tensors, under transformers' names and with their rows in transformers' order."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from warmline.errors import LoadError
from warmline.program.ops import Tensor
from warmline.weights.checkpoint import Checkpoint
from warmline.weights.formats.format import WeightFormat
from warmline.weights.sources.gguf.file import GGUFFile
from warmline.weights.sources.gguf.placement import Placement, Run


class GGUFCheckpoint(Checkpoint):
    def __init__(self, file: GGUFFile, placements: Mapping[str, Placement]) -> None:
        self.files, self._file, self._placements = file.paths, file, placements
        self.stamp = file.stamp

    def digest(self) -> bytes:
        return self._file.digest()

    def stored_name(self, tensor: Tensor) -> str:
        return self._placements[tensor.name].name if tensor.fill is None else tensor.name

    def dtype(self, tensor: Tensor) -> str:
        format = self._unaltered_format(tensor)
        return format.name if format and format.block_inputs == 1 else "float32"

    def format(self, tensor: Tensor) -> WeightFormat | None:
        format = self._unaltered_format(tensor) if tensor.fill is None else None
        return format if format and format.block_inputs > 1 else None

    def input_order(self, tensor: Tensor) -> NDArray[np.int32] | None:
        columns = self._placements[tensor.name].columns
        return None if columns is None else np.argsort(columns).astype(np.int32)

    def read_stored_blocks(self, whole: Tensor, start: int, stop: int) -> NDArray[np.uint8]:
        placement = self._placements[whole.name]
        if placement.rows is None and len(placement.runs) == 1:
            return self._file.copy(placement.runs[0].data[start:stop])
        blocks = np.empty((stop - start, placement.runs[0].data.shape[1]), np.uint8)
        for run, chosen, rows in _gather(placement, start, stop):
            blocks[chosen] = self._rows(run, rows)
        return blocks

    def read_stored(self, whole: Tensor, start: int, stop: int) -> NDArray[np.float32]:
        placement = self._placements[whole.name]
        with np.errstate(all="ignore"):  # of damaged scales, which are refused below
            if len(placement.runs) == 1:
                values = placement.runs[0].format.decode(
                    self.read_stored_blocks(whole, start, stop)
                )
                values = values.reshape(-1, *whole.shape[1:])
            else:  # whose formats may differ
                values = np.empty((stop - start, *whole.shape[1:]), np.float32)
                for run, chosen, rows in _gather(placement, start, stop):
                    decoded = run.format.decode(self._rows(run, rows))
                    values[chosen] = decoded.reshape(-1, *whole.shape[1:])
            values = placement.entry.values(values) if placement.entry.values else values
        if not np.isfinite(values).all():
            raise LoadError(
                f"{placement.runs[0].name} in {self.files[0]} has values that are not finite"
            )
        if placement.columns is not None:
            values = values.take(placement.columns, axis=-1)
        # The converter has already added what the model adds to a norm's weight.
        return values - np.float32(whole.plus) if whole.plus else values

    def _rows(self, run: Run, rows: NDArray[np.intp]) -> NDArray[np.uint8]:
        first, last = int(rows.min()), int(rows.max())
        return self._file.copy(run.data[first : last + 1])[rows - first]

    def _unaltered_format(self, tensor: Tensor) -> WeightFormat | None:
        """The one format in which the file has its very values, if any."""
        placement = self._placements[tensor.name]
        formats = {run.format for run in placement.runs}
        return formats.pop() if len(formats) == 1 and not placement.entry.values else None


def _gather(
    placement: Placement, start: int, stop: int
) -> list[tuple[Run, NDArray[np.bool_], NDArray[np.intp]]]:
    """For each run that has some of these rows: which of them it has, and where."""
    rows = np.arange(start, stop) if placement.rows is None else placement.rows[start:stop]
    found = []
    for run in placement.runs:
        if (chosen := (rows >= 0) & (rows < len(run.data))).any():
            found.append((run, chosen, rows[chosen]))
        rows = rows - len(run.data)
    return found
