"""What a step must know of a sequence's images: embeddings, M-RoPE positions and masks."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from warmline.engine.step import ImageRows
from warmline.inputs.prompt_image import PromptImage

EMBEDDING, TOKEN, AXES, LAST_SEEN = 0, 1, slice(2, 5), 5  # the columns of `ImageRows.placements`
_NO_PLACEMENTS, _NO_EMBEDDINGS = np.empty((0, 6), np.int32), np.empty((0, 0), np.float32)


def image_rows(
    images: Sequence[PromptImage],
    embeddings: Mapping[bytes, NDArray[np.float32]],
    tokens: Sequence[int],
    start: int,
    end: int,
) -> ImageRows | None:
    """For positions `start` to `end`. None if they are as they would be without images."""
    offset = sum(image.position_offset for image in images if image.end <= start)
    own = [image for image in images if image.end > start and image.start < end]
    if not own:
        return ImageRows(_NO_PLACEMENTS, _NO_EMBEDDINGS, offset) if offset else None
    at = np.arange(start, stop := min(end, own[-1].end))
    columns = [np.full(len(at), -1), tokens[start:stop], *[at + offset] * 3, at]
    placements = np.array(columns, np.int32).T.copy()
    supplied: list[NDArray[np.float32]] = []
    for image in own:
        first, last = np.searchsorted(image.positions, (start, end))
        rows = image.positions[first:last] - start
        placements[rows, EMBEDDING] = sum(map(len, supplied)) + np.arange(len(rows))
        placements[rows, TOKEN] = image.token
        supplied.append(embeddings[image.digest][first:last])
        if image.is_bidirectional:
            placements[rows, LAST_SEEN] = image.end - 1
        if image.grid:
            y, x = np.divmod(np.arange(first, last), image.grid[1])
            placements[rows, AXES] = image.start + offset + np.stack([0 * y, y, x], 1)
            placements[image.end - start :, AXES] += image.position_offset
            offset += image.position_offset
    return ImageRows(placements, np.concatenate(supplied), offset)
