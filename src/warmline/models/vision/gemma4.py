"""Gemma 4: a Gemma-style encoder at the image's own shape, with axial RoPE, average-pooled."""

import math
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from warmline.models.family import Config
from warmline.models.gemma4 import Gemma4
from warmline.models.vision.tower import (
    BICUBIC,
    Floats,
    ImageLayout,
    Tower,
    patch_places,
    rope_table,
)
from warmline.program.ops import Tensor, Value
from warmline.program.program import Program
from warmline.program.tracer import Tracer
from warmline.program.vision import Tile, taking_images

if TYPE_CHECKING:
    from PIL.Image import Image

DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 16,
    "num_attention_heads": 12,
    "num_key_value_heads": 12,
    "head_dim": 64,
    "patch_size": 16,
}


class Gemma4Tower(Tower):
    placeholder = token = "<|image|>"
    defaults = DEFAULTS
    processor_defaults = MappingProxyType({"resample": BICUBIC, "do_normalize": False})
    overridable = ("max_soft_tokens",)
    keep_in_fp32 = ("patch_embedder",)

    def __init__(self, model: Config, text: Config, processor: Mapping[str, Any]) -> None:
        super().__init__(model, text, processor)
        self._merge = self.config.size("pooling_kernel_size", 3, most=16)
        self._epsilon = self.config.number("rms_norm_eps", 1e-6)
        self._positions = self.config.size("position_embedding_size", 10240)
        self._most = self.processor.size("max_soft_tokens", 280, self._positions // self._merge)
        name = "vision_tower.patch_embedder.position_embedding_table"
        self.position_table = Tensor(name, (2 * self._positions, self.hidden))
        self.is_bidirectional = text.get("use_bidirectional_attention") == "vision"
        self.stand_in_token = text.size("pad_token_id", 0, text.size("vocab_size") - 1, least=0)

    def forward(self, t: Tracer) -> None:
        pixels = t.tile_input("pixels", 3 * self.patch**2)
        x = t.linear(pixels, "vision_tower.patch_embedder.input_proj", self.hidden)
        x = t.add(x, t.tile_input("positions", self.hidden))
        tables = [t.tile_input(f"rope_{axis}", self.head_size // 2) for axis in "xy"]
        for index in range(self.layers):
            x = self._layer(t, x, tables, f"vision_tower.encoder.layers.{index}")
        x = t.scale(t.merge_patches(x, self._merge**2, "mean"), self.hidden**0.5)
        if self.config.flag("standardize", False):
            x = t.add(x, t.scale(t.vector("vision_tower.std_bias", self.hidden), -1))
            x = t.multiply(x, t.vector("vision_tower.std_scale", self.hidden))
        x = t.rms_norm(x, "embed_vision.embedding_pre_projection_norm", self._epsilon, fill=1)
        t.linear(x, "embed_vision.embedding_projection", self.width)

    def _layer(self, t: Tracer, x: Value, tables: list[Value], name: str) -> Value:
        config, size = self.config, self.head_size

        def norm(x: Value, part: str, size: int | None = None, fill: int | None = None) -> Value:
            return t.rms_norm(x, f"{name}.{part}", self._epsilon, head_size=size, fill=fill)

        def clipped(x: Value, part: str) -> Value:
            if not config.flag("use_clipped_linears", False):
                return x
            return t.clamp(x, *(t.vector(f"{name}.{part}_{end}", 1) for end in ("min", "max")))

        def linear(x: Value, part: str, width: int) -> Value:
            y = t.linear(clipped(x, f"{part}.input"), f"{name}.{part}.linear", width)
            return clipped(y, f"{part}.output")

        def rope(x: Value) -> Value:
            """Each half of a head turns by itself, with one axis."""
            halves = t.split(x, *[size // 2] * (2 * x.width // size))
            return t.concat(*(t.rope(h, tables[i % 2], size // 2) for i, h in enumerate(halves)))

        normed, kv_heads = (
            norm(x, "input_layernorm"),
            config.divisor("num_key_value_heads", self.heads),
        )
        q = linear(normed, "self_attn.q_proj", self.heads * size)
        k, v = (linear(normed, f"self_attn.{part}_proj", kv_heads * size) for part in "kv")
        q, k = rope(norm(q, "self_attn.q_norm", size)), rope(norm(k, "self_attn.k_norm", size))
        mixed = t.encoder_attention(q, k, norm(v, "self_attn.v_norm", size, 1), size, scale=1)
        mixed = linear(mixed, "self_attn.o_proj", self.hidden)
        x = t.add(x, norm(mixed, "post_attention_layernorm"))
        normed, width = norm(x, "pre_feedforward_layernorm"), config.size("intermediate_size")
        gate, up = (linear(normed, f"mlp.{part}_proj", width) for part in ("gate", "up"))
        gated = t.activate(gate, config.activation("hidden_activation", "gelu_pytorch_tanh"), up)
        fed = linear(gated, "mlp.down_proj", self.hidden)
        return t.add(x, norm(fed, "post_feedforward_layernorm"))

    def layout(self, width: int, height: int) -> ImageLayout:
        tokens = math.prod(self._grid(width, height))
        return ImageLayout(f"<|image>{self.token * tokens}<image|>", tokens)

    def tiles(self, image: "Image", table: Callable[[], Floats]) -> list[Tile]:
        rows, columns = (self._merge * side for side in self._grid(*image.size))
        y, x = patch_places(rows, columns, self._merge)
        patches = self.patches(self.resized(image, columns * self.patch, rows * self.patch), y, x)
        frequencies, learned = self.rope_frequencies(self.head_size // 4, 100), table()
        inputs = {
            "pixels": 2 * patches.transpose(0, 2, 3, 1).reshape(len(y), -1) - 1,
            "positions": learned[x] + learned[self._positions + y],
            "rope_x": rope_table((x, frequencies)),
            "rope_y": rope_table((y, frequencies)),
        }
        return [Tile(inputs)]

    def adapt(self, text_model: Program) -> Program:
        decoder = Gemma4(self.text)
        local = [i for i in range(decoder.layers) if self.is_bidirectional and decoder.window(i)]
        return taking_images(text_model, bidirectional_layers=local)

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        """The most rows and columns of tokens that keep its shape."""
        side = self._merge * self.patch
        factor = math.sqrt(self._most * side**2 / (width * height))
        rows, columns = math.floor(factor * height / side), math.floor(factor * width / side)
        if not rows:
            return 1, min(max(1, width // height), self._most)
        return (rows, columns) if columns else (min(height // width, self._most), 1)
