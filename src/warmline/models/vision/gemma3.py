"""Gemma 3: SigLIP on the whole image, average-pooled. Its tokens attend to each other both ways."""

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from warmline.models.family import Config
from warmline.models.vision import siglip
from warmline.models.vision.tower import (
    BILINEAR,
    Floats,
    ImageLayout,
)
from warmline.program.program import Program
from warmline.program.tracer import Tracer
from warmline.program.vision import Tile, taking_images

if TYPE_CHECKING:
    from PIL.Image import Image


class Gemma3Tower(siglip.SiglipTower):
    prefix = "vision_tower"
    placeholder, token = "<start_of_image>", "<image_soft_token>"
    spare_token = "<pad>"  # many GGUFs end their vocabulary just before the image token
    defaults = siglip.DEFAULTS | {"hidden_size": 768, "num_attention_heads": 12, "patch_size": 16}
    processor_defaults = siglip.COLOURS | {"resample": BILINEAR}
    is_bidirectional = True

    def __init__(self, model: Config, text: Config, processor: Mapping[str, Any]) -> None:
        super().__init__(model, text, processor)
        self._tokens = model.size("mm_tokens_per_image", 256)
        self.merge = self.side // math.isqrt(self._tokens)
        if self._tokens * self.merge**2 != self.side**2:
            raise model.refuse(
                "mm_tokens_per_image", "it must be a square that divides the patches"
            )
        if self.processor.flag("do_pan_and_scan", False):
            raise self.processor.refuse("do_pan_and_scan", "that is not implemented")

    def forward(self, t: Tracer) -> None:
        name, pooled = (
            "multi_modal_projector",
            t.merge_patches(self.encode(t), self.merge**2, "mean"),
        )
        normed = t.rms_norm(pooled, f"{name}.mm_soft_emb_norm", self.epsilon, plus=1)
        t.linear(normed, f"{name}.mm_input_projection", self.width, transposed=True)

    def layout(self, width: int, height: int) -> ImageLayout:
        text = f"\n\n<start_of_image>{self.token * self._tokens}<end_of_image>\n\n"
        return ImageLayout(text, self._tokens)

    def tiles(self, image: "Image", table: Callable[[], Floats]) -> list[Tile]:
        size = self.config.size("image_size")
        return self.square_tiles([self.resized(image, size, size)], table)

    def adapt(self, text_model: Program) -> Program:
        layers = range(self.text.size("num_hidden_layers"))
        return taking_images(text_model, bidirectional_layers=layers)
