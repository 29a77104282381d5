"""Image tokens in a text model's step. Steps that have any run eagerly, with no CUDA graph."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from warmline.engine.image_rows import AXES, EMBEDDING, LAST_SEEN, TOKEN
from warmline.engine.step import BLOCK_TOKENS, Step
from warmline.program.ops import ImageAttention, ImageEmbedding


@dataclass(frozen=True)
class PlacedRows:
    """A step's `ImageRows`, by row of the batch."""

    rows: Tensor
    tokens: Tensor
    axes: Tensor
    image_rows: Tensor
    embeddings: Tensor
    # The rest of each bidirectional image: its sequence, first row, first position and end.
    spans: list[tuple[int, int, int, int]]

    @classmethod
    def of(cls, step: Step, device: torch.device) -> Self | None:
        counts = step.ends - step.starts
        rows, placements, embeddings, spans = [], [], [], []
        for index, images in enumerate(step.images):
            if images is None or not len(own := images.placements):
                continue
            first_row, start = int(counts[:index].sum()), int(step.starts[index])
            rows.append(first_row + np.arange(len(own)))
            placements.append(own)
            embeddings.append(images.embeddings)
            for last, first in zip(*np.unique(own[:, LAST_SEEN], return_index=True), strict=True):
                if last > start + first:
                    spans.append((index, first_row + int(first), start + int(first), int(last) + 1))
        if not rows:
            return None
        at, placed = (torch.tensor(np.concatenate(x), device=device) for x in (rows, placements))
        supplied = torch.tensor(np.concatenate(embeddings), device=device)
        is_image = placed[:, EMBEDDING] >= 0
        return cls(at, placed[:, TOKEN], placed[:, AXES].long(), at[is_image], supplied, spans)

    def embed(self, op: ImageEmbedding, x: Tensor) -> Tensor:
        own = self.embeddings[:, op.column : op.column + x.shape[1]]
        return (x.index_add if op.is_added else x.index_copy)(0, self.image_rows, own)

    def attend(
        self, op: ImageAttention, queries: Tensor, cache: Tensor, tables: Tensor, y: Tensor
    ) -> None:
        """Writes over the causal results of the tokens that see their whole image."""
        window = op.window or 2**31
        for sequence, row, start, end in self.spans:
            at = torch.arange(max(0, start - window + 1), end, device=y.device)
            blocks = tables[op.state.group][sequence, at // BLOCK_TOKENS].long()
            keys, values = cache[blocks, :, :, at % BLOCK_TOKENS].float().permute(2, 1, 0, 3)
            own = slice(row, row + end - start)
            heads = queries[own].float().unflatten(1, (-1, op.state.head_size)).transpose(0, 1)
            mask = torch.arange(start, end, device=y.device)[:, None] - at < window
            mixed = functional.scaled_dot_product_attention(
                heads, keys, values, mask, scale=op.scale, enable_gqa=True
            )
            y[own] = mixed.transpose(0, 1).flatten(1)
