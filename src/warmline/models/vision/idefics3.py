"""SmolVLM and Idefics3: SigLIP on each tile and on a thumbnail, then a pixel shuffle."""

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from warmline.models.family import Config
from warmline.models.vision import siglip
from warmline.models.vision.tower import (
    LANCZOS,
    Floats,
    ImageLayout,
)
from warmline.program.tracer import Tracer
from warmline.program.vision import Tile

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_LONGEST_EDGE = 4096
_AROUND = "<fake_token_around_image>"


class Idefics3Tower(siglip.SiglipTower):
    prefix = "vision_model"
    placeholder = token = "<image>"
    defaults = siglip.DEFAULTS | {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}
    processor_defaults = siglip.COLOURS | {"resample": LANCZOS}
    overridable = ("size", "do_image_splitting")

    def __init__(self, model: Config, text: Config, processor: Mapping[str, Any]) -> None:
        super().__init__(model, text, processor)
        self.merge, settings = model.size("scale_factor", 2), self.processor
        if self.side % self.merge:
            raise model.refuse("scale_factor", f"it must divide a side's {self.side} patches")
        self._tile = settings.section("max_image_size").size("longest_edge", 364)
        if self._tile // self.patch != self.side:
            raise settings.refuse("max_image_size", "it must be the vision tower's image_size")
        self._longest = settings.section("size").size("longest_edge", 4 * 364, MAX_LONGEST_EDGE)
        self._splits = settings.flag("do_image_splitting", True)

    def forward(self, t: Tracer) -> None:
        shuffled = t.merge_patches(self.encode(t), self.merge**2)
        t.linear(shuffled, "connector.modality_projection.proj", self.width)

    def layout(self, width: int, height: int) -> ImageLayout:
        columns, rows = self._grid(*self._stretched(width, height))
        each = (self.side // self.merge) ** 2
        text = f"{_AROUND}<global-img>{self.token * each}{_AROUND}"
        if rows * columns == 1:
            return ImageLayout(text, each)
        lines = (
            "".join(
                f"{_AROUND}<row_{y + 1}_col_{x + 1}>{self.token * each}" for x in range(columns)
            )
            for y in range(rows)
        )
        return ImageLayout("\n".join([*lines, "", text]), each * (rows * columns + 1))

    def tiles(self, image: "Image", table: Callable[[], Floats]) -> list[Tile]:
        image, size = self.resized(image, *self._stretched(*image.size)), self._tile
        columns, rows = self._grid(*image.size)
        image = self.resized(image, columns * size, rows * size)
        corners = [(x * size, y * size) for y in range(rows) for x in range(columns)]
        crops = [image.crop((x, y, x + size, y + size)) for x, y in corners if len(corners) > 1]
        return self.square_tiles([*crops, self.resized(image, size, size)], table)

    def _stretched(self, width: int, height: int) -> tuple[int, int]:
        """To the longest edge, with the other made even."""
        longest, ratio = self._longest, width / height
        other = int(longest / ratio if width >= height else longest * ratio)
        other = max(1, other + other % 2)
        return (longest, other) if width >= height else (other, longest)

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        """Columns and rows of tiles."""
        if not self._splits:
            return 1, 1
        size, ratio = self._tile, width / height
        along = math.ceil(max(width, height) / size)
        other = int(along * size / ratio if width >= height else along * size * ratio)
        across = max(1, math.ceil(other / size))
        return (along, across) if width >= height else (across, along)
