"""Mistral Small 3 and Ministral 3: Pixtral's encoder at the image's own shape, with axial RoPE."""

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from warmline.models.family import Config
from warmline.models.vision.tower import (
    BICUBIC,
    CLIP_COLOURS,
    MAX_SIDE,
    Floats,
    ImageLayout,
    Tower,
    patch_places,
    rope_table,
)
from warmline.program.tracer import Tracer
from warmline.program.vision import Tile

if TYPE_CHECKING:
    from PIL.Image import Image

DEFAULTS = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "patch_size": 16,
}
EPSILON = 1e-5


class PixtralTower(Tower):
    placeholder = token = "[IMG]"
    defaults = DEFAULTS
    processor_defaults = CLIP_COLOURS | {"resample": BICUBIC}
    overridable = ("size",)
    keep_in_fp32 = ("patch_conv",)

    def __init__(self, model: Config, text: Config, processor: Mapping[str, Any]) -> None:
        super().__init__(model, text, processor)
        self._merge = model.size("spatial_merge_size", 2, most=16)
        self._longest = self.processor.section("size").size("longest_edge", 1024, MAX_SIDE)
        if model.get("vision_feature_layer", -1) != -1:
            raise model.refuse("vision_feature_layer", "only the last layer's output is supported")

    def forward(self, t: Tracer) -> None:
        hidden, size, inner = self.hidden, self.head_size, self.config.size("intermediate_size")
        x = t.linear(t.tile_input("pixels", 3 * self.patch**2), "vision_tower.patch_conv", hidden)
        x, table = t.rms_norm(x, "vision_tower.ln_pre", EPSILON), t.tile_input("rope", size)
        for index in range(self.layers):
            name = f"vision_tower.transformer.layers.{index}"
            normed = t.rms_norm(x, f"{name}.attention_norm", EPSILON)
            q, k, v = (t.linear(normed, f"{name}.attention.{part}_proj", hidden) for part in "qkv")
            mixed = t.encoder_attention(t.rope(q, table, size), t.rope(k, table, size), v, size)
            x = t.add(x, t.linear(mixed, f"{name}.attention.o_proj", hidden))
            normed, mlp = t.rms_norm(x, f"{name}.ffn_norm", EPSILON), f"{name}.feed_forward"
            gate, up = (t.linear(normed, f"{mlp}.{part}_proj", inner) for part in ("gate", "up"))
            gated = t.activate(gate, self.config.activation("hidden_act", "gelu"), up)
            x = t.add(x, t.linear(gated, f"{mlp}.down_proj", hidden))

        name, bias = "multi_modal_projector", self.model.flag("multimodal_projector_bias", False)
        x = t.rms_norm(x, f"{name}.norm", self.text.number("rms_norm_eps", 1e-6))
        x = t.merge_patches(x, self._merge**2, "interleave")
        x = t.linear(x, f"{name}.patch_merger.merging_layer", hidden)
        x = t.linear(x, f"{name}.linear_1", self.width, bias=bias)
        x = t.activate(x, self.model.activation("projector_hidden_act", "gelu"))
        t.linear(x, f"{name}.linear_2", self.width, bias=bias)

    def layout(self, width: int, height: int) -> ImageLayout:
        rows, columns = self._grid(width, height)
        text = "[IMG_BREAK]".join([self.token * columns] * rows) + "[IMG_END]"
        return ImageLayout(text, rows * columns)

    def tiles(self, image: "Image", table: Callable[[], Floats]) -> list[Tile]:
        rows, columns = (self._merge * side for side in self._grid(*image.size))
        y, x = patch_places(rows, columns, self._merge)
        patches = self.patches(self.resized(image, columns * self.patch, rows * self.patch), y, x)
        frequencies = self.rope_frequencies(self.head_size // 2)
        rope = rope_table((y, frequencies[::2]), (x, frequencies[1::2]))
        return [Tile({"pixels": patches.reshape(len(y), -1), "rope": rope})]

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        """Rows and columns of tokens."""
        shrink, side = max(1, max(width, height) / self._longest), self._merge * self.patch
        rows, columns = (max(1, math.ceil(math.floor(n / shrink) / side)) for n in (height, width))
        return rows, columns
