"""Qwen's towers, at the image's own shape with axial RoPE. The text models use M-RoPE.

Qwen2.5-VL attends within windows in most layers. Qwen3-VL and Qwen3.5 add learned positions, and
Qwen3-VL feeds some middle layers to the text model's first few (DeepStack).
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from warmline.models.family import Config
from warmline.models.layers.rope import rope_fields
from warmline.models.vision.tower import (
    BICUBIC,
    CLIP_COLOURS,
    MAX_SIDE,
    Floats,
    ImageLayout,
    Indices,
    Tower,
    patch_places,
    rope_table,
)
from warmline.program.ops import RopeTable, Tensor, Value
from warmline.program.program import Program
from warmline.program.tracer import Tracer
from warmline.program.vision import Tile, taking_images

if TYPE_CHECKING:
    from PIL.Image import Image

EPSILON = 1e-6
QWEN25_DEFAULTS = {"depth": 32, "hidden_size": 3584, "intermediate_size": 3420, "patch_size": 14}
QWEN3_DEFAULTS = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "patch_size": 16}


class QwenTower(Tower):
    placeholder, token = "<|vision_start|><|image_pad|><|vision_end|>", "<|image_pad|>"
    processor_defaults = CLIP_COLOURS | {"resample": BICUBIC}
    overridable = ("size", "min_pixels", "max_pixels")
    keep_in_fp32 = ("patch_embed",)
    layers_field, heads_field = "depth", "num_heads"
    deepstack: tuple[int, ...] = ()

    def __init__(self, model: Config, text: Config, processor: Mapping[str, Any]) -> None:
        super().__init__(model, text, processor)
        self.merge = self.config.size("spatial_merge_size", 2, most=16)
        self._frames = self.config.size("temporal_patch_size", 2, most=16)
        size, most = self.processor.section("size"), MAX_SIDE**2
        least = size.size("shortest_edge", 56**2, most)
        self._least = self.processor.size("min_pixels", least, most)
        self._most = self.processor.size(
            "max_pixels", size.size("longest_edge", 1003520, most), most
        )

    @classmethod
    def overridden(cls, saved: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
        """The limits have two spellings, and a saved one must not win over a given one."""
        size = Config(given, file="mm_processor_kwargs").section("size")
        edges = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}
        limits = {name: size.get(edge) for name, edge in edges.items() if size.get(edge)}
        return super().overridden(saved, {**limits, **given})

    def layout(self, width: int, height: int) -> ImageLayout:
        tokens = math.prod(grid := self.grid(width, height))
        return ImageLayout(f"<|vision_start|>{self.token * tokens}<|vision_end|>", tokens, grid)

    def adapt(self, text_model: Program) -> Program:
        table = next(op for op in text_model.ops if isinstance(op, RopeTable))
        return taking_images(
            text_model, len(self.deepstack), self.rope_axes(len(table.frequencies))
        )

    @abstractmethod
    def rope_axes(self, frequencies: int) -> list[int]: ...

    def rope_sections(self, default: list[int]) -> list[int]:
        """How many of the text model's frequencies turn with time, height and width."""
        sections = (rope := rope_fields(self.text)).get("mrope_section", default)
        if not isinstance(sections, list) or [*map(type, sections)] != [int] * 3:
            raise rope.refuse("mrope_section", "it must list three integers")
        return sections

    def grid(self, width: int, height: int) -> tuple[int, int]:
        """Rows and columns of tokens: the nearest to its size that is within the pixel limits."""
        side, pixels = self.merge * self.patch, width * height
        rows, columns = round(height / side), round(width / side)
        if rows * columns * side**2 > self._most:
            shrink = math.sqrt(pixels / self._most)
            rows, columns = (max(1, math.floor(n / shrink / side)) for n in (height, width))
        elif rows * columns * side**2 < self._least:
            growth = math.sqrt(self._least / pixels)
            rows, columns = (math.ceil(n * growth / side) for n in (height, width))
        return rows, columns

    def inputs(self, image: "Image", y: Indices, x: Indices) -> dict[str, Floats]:
        """A still image is a video whose frames are all alike."""
        width, height = (self.patch * (int(at.max()) + 1) for at in (x, y))
        patches = self.patches(self.resized(image, width, height), y, x)
        pixels = patches[:, :, None].repeat(self._frames, 2).reshape(len(y), -1)
        frequencies = self.rope_frequencies(self.head_size // 4)
        return {"pixels": pixels, "rope": rope_table((y, frequencies), (x, frequencies))}

    def embed(self, t: Tracer, bias: bool) -> Value:
        pixels = t.tile_input("pixels", 3 * self._frames * self.patch**2)
        return t.linear(pixels, "visual.patch_embed.proj", self.hidden, bias=bias)

    def attention(self, t: Tracer, x: Value, table: Value, name: str, is_local: bool) -> Value:
        hidden, size = self.hidden, self.head_size
        q, k, v = t.split(t.linear(x, f"{name}.attn.qkv", 3 * hidden, bias=True), *[hidden] * 3)
        q, k = t.rope(q, table, size), t.rope(k, table, size)
        mixed = (
            t.window_attention(q, k, v, size) if is_local else t.encoder_attention(q, k, v, size)
        )
        return t.linear(mixed, f"{name}.attn.proj", hidden, bias=True)

    def project(self, t: Tracer, merged: Value, first: str, second: str) -> Value:
        inner = t.activate(t.linear(merged, first, merged.width, bias=True), "gelu")
        return t.linear(inner, second, self.width, bias=True)

    def layer_list(self, name: str, default: list[int]) -> tuple[int, ...]:
        listed = self.config.get(name, default)
        if not isinstance(listed, list) or any(type(index) is not int for index in listed):
            raise self.config.refuse(name, "it must list layers by number")
        return tuple(listed)


class Qwen25Tower(QwenTower):
    defaults = QWEN25_DEFAULTS | {"num_heads": 16}

    def forward(self, t: Tracer) -> None:
        x, table = self.embed(t, bias=False), t.tile_input("rope", self.head_size)
        full = self.layer_list("fullatt_block_indexes", [7, 15, 23, 31])
        inner = self.config.size("intermediate_size")
        for index in range(self.layers):
            name = f"visual.blocks.{index}"
            normed = t.rms_norm(x, f"{name}.norm1", EPSILON)
            x = t.add(x, self.attention(t, normed, table, name, index not in full))
            normed = t.rms_norm(x, f"{name}.norm2", EPSILON)
            gate = t.linear(normed, f"{name}.mlp.gate_proj", inner, bias=True)
            up = t.linear(normed, f"{name}.mlp.up_proj", inner, bias=True)
            gated = t.activate(gate, self.config.activation("hidden_act", "silu"), up)
            x = t.add(x, t.linear(gated, f"{name}.mlp.down_proj", self.hidden, bias=True))
        merged = t.merge_patches(t.rms_norm(x, "visual.merger.ln_q", EPSILON), self.merge**2)
        self.project(t, merged, "visual.merger.mlp.0", "visual.merger.mlp.2")

    def tiles(self, image: "Image", table: Callable[[], Floats]) -> list[Tile]:
        (rows, columns), square = self.grid(*image.size), self.merge**2
        side = max(1, self.config.size("window_size", 112) // self.merge // self.patch)  # in tokens
        down, across = np.indices((rows, columns)).reshape(2, -1) // side
        window_of = down * columns + across
        by_window = np.argsort(window_of, kind="stable")
        places = patch_places(rows * self.merge, columns * self.merge, self.merge)
        y, x = (at.reshape(-1, square)[by_window].ravel() for at in places)
        windows = square * np.unique(window_of, return_counts=True)[1]
        return [Tile(self.inputs(image, y, x), tuple(windows.tolist()), np.argsort(by_window))]

    def rope_axes(self, frequencies: int) -> list[int]:
        if sum(sections := self.rope_sections([16, 24, 24])) != frequencies or min(sections) < 0:
            raise rope_fields(self.text).refuse("mrope_section", f"it must add up to {frequencies}")
        return [axis for axis, count in enumerate(sections) for _ in range(count)]


class Qwen3Tower(QwenTower):
    defaults = QWEN3_DEFAULTS | {"num_heads": 16}

    def __init__(self, model: Config, text: Config, processor: Mapping[str, Any]) -> None:
        super().__init__(model, text, processor)
        self._is_vl = model.get("model_type") == "qwen3_vl"
        if self._is_vl:
            listed = self.layer_list("deepstack_visual_indexes", [8, 16, 24])
            self.deepstack = tuple(index for index in listed if 0 <= index < self.layers)
        positions = self.config.size("num_position_embeddings", 2304)
        self.position_table = Tensor("visual.pos_embed.weight", (positions, self.hidden))

    def forward(self, t: Tracer) -> None:
        x = t.add(self.embed(t, bias=True), t.tile_input("positions", self.hidden))
        table, outputs = t.tile_input("rope", self.head_size), []
        inner = self.config.size("intermediate_size")
        for index in range(self.layers):
            name = f"visual.blocks.{index}"
            normed = t.layer_norm(x, f"{name}.norm1", EPSILON)
            x = t.add(x, self.attention(t, normed, table, name, is_local=False))
            normed = t.layer_norm(x, f"{name}.norm2", EPSILON)
            up = t.linear(normed, f"{name}.mlp.linear_fc1", inner, bias=True)
            up = t.activate(up, self.config.activation("hidden_act", "gelu_pytorch_tanh"))
            x = t.add(x, t.linear(up, f"{name}.mlp.linear_fc2", self.hidden, bias=True))
            outputs.append(x)
        normed, square = t.layer_norm(x, "visual.merger.norm", EPSILON), self.merge**2
        merged = {"visual.merger": t.merge_patches(normed, square)}
        for number, index in enumerate(self.deepstack):
            name, x = (
                f"visual.deepstack_merger_list.{number}",
                t.merge_patches(outputs[index], square),
            )
            merged[name] = t.layer_norm(x, f"{name}.norm", EPSILON)
        t.concat(
            *(self.project(t, x, f"{n}.linear_fc1", f"{n}.linear_fc2") for n, x in merged.items())
        )

    def tiles(self, image: "Image", table: Callable[[], Floats]) -> list[Tile]:
        rows, columns = (self.merge * side for side in self.grid(*image.size))
        y, x = patch_places(rows, columns, self.merge)
        side = math.isqrt(len(learned := table()))
        learned = _stretched(learned[: side**2].reshape(side, side, -1), rows)
        positions = _stretched(learned.swapaxes(0, 1), columns)[x, y]
        return [Tile(self.inputs(image, y, x) | {"positions": positions})]

    def rope_axes(self, frequencies: int) -> list[int]:
        """Interleaved, so that each axis has both high frequencies and low."""
        sections = self.rope_sections([24, 20, 20] if self._is_vl else [11, 11, 10])
        return [i % 3 if i < 3 * sections[i % 3] else 0 for i in range(frequencies)]


def _stretched(table: Floats, length: int) -> Floats:
    """Linear interpolation along the first axis, with both ends kept."""
    at = np.linspace(0, len(table) - 1, length)
    below, share = at.astype(np.intp), (at % 1).astype(np.float32)[:, None, None]
    above = np.minimum(below + 1, len(table) - 1)
    return np.asarray(table[below] * (1 - share) + table[above] * share, np.float32)
