"""What a vision family declares: its tower, its resizing and tiling, and its prompt's tokens."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmline.errors import LoadError
from warmline.models.family import MAX_LAYERS, Config
from warmline.program.ops import Tensor
from warmline.program.program import Program
from warmline.program.tracer import Tracer
from warmline.program.vision import Tile, taking_images

if TYPE_CHECKING:
    from PIL.Image import Image

Floats = NDArray[np.float32]
Indices = NDArray[np.intp]

BILINEAR, BICUBIC, LANCZOS = 2, 3, 1  # as Pillow numbers them
CLIP_COLOURS = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
MAX_SIDE = 2**14  # of a resized image, in pixels


class ImageLayout(NamedTuple):
    text: str  # that takes the placeholder's place
    tokens: int  # image tokens in that text
    grid: tuple[int, int] | None = None  # their rows and columns, for M-RoPE


class ProcessorConfig(Config):
    def refuse(self, name: str, reason: str) -> LoadError:
        return LoadError(f"the image processor's {name} is {self.get(name)!r:.80}: {reason}")

    def section(self, name: str) -> "ProcessorConfig":
        return ProcessorConfig(super().section(name).fields)


class Tower(ABC):
    """Tensors are named as in the checkpoint, less any leading `model.`."""

    placeholder: ClassVar[str]  # what the chat template writes for an image
    token: str  # whose embeddings the tower supplies
    spare_token: ClassVar[str | None] = None  # serves as that, in a vocabulary that lacks it
    defaults: ClassVar[Mapping[str, Any]]  # of vision_config
    processor_defaults: ClassVar[Mapping[str, Any]]
    overridable: ClassVar[tuple[str, ...]] = ()  # of the processor's, by mm_processor_kwargs
    keep_in_fp32: ClassVar[tuple[str, ...]] = ()
    layers_field, heads_field = "num_hidden_layers", "num_attention_heads"
    is_bidirectional = False  # whether an image's tokens see each other in the text model
    stand_in_token: int | None = None  # for the text model's other tables, in place of `token`
    position_table: Tensor | None = None  # learned, and looked up as the tiles are made

    def __init__(self, model: Config, text: Config, processor: Mapping[str, Any]) -> None:
        self.model, self.text = model, text
        given = {k: v for k, v in model.section("vision_config").fields.items() if v is not None}
        self.config = config = Config({**self.defaults, **given})
        given = {name: value for name, value in processor.items() if value is not None}
        self.processor = ProcessorConfig({**self.processor_defaults, **given})
        self.hidden, self.heads = config.size("hidden_size"), config.size(self.heads_field)
        self.head_size = config.size("head_dim", self.hidden // self.heads, most=4096)
        self.layers = config.size(self.layers_field, most=MAX_LAYERS)
        self.patch, self.width = config.size("patch_size", most=256), text.size("hidden_size")
        if not self.processor.flag("do_resize", True):
            raise self.processor.refuse("do_resize", "images must be resized")
        self._resample = self.processor.size("resample", most=5, least=0)
        self._scale, self._shift = self._colours()

    @classmethod
    def overridden(cls, saved: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
        """The processor's settings, with `mm_processor_kwargs`."""
        if unused := [name for name in given if name not in cls.overridable]:
            raise LoadError(
                f"mm_processor_kwargs has {unused[0]}, which means nothing to this model; "
                f"it takes {', '.join(cls.overridable) or 'none'}"
            )
        return {**saved, **given}

    def trace(self) -> Program:
        self.forward(t := Tracer())
        return t.program(2**24, "every_row")

    @abstractmethod
    def forward(self, t: Tracer) -> None:
        """Its last op gives the embeddings."""

    @abstractmethod
    def layout(self, width: int, height: int) -> ImageLayout: ...

    @abstractmethod
    def tiles(self, image: "Image", table: Callable[[], Floats]) -> list[Tile]:
        """`table` reads the `position_table`."""

    def adapt(self, text_model: Program) -> Program:
        return taking_images(text_model)

    def resized(self, image: "Image", width: int, height: int) -> "Image":
        return image.resize((width, height), self._resample)

    def patches(self, image: "Image", y: Indices, x: Indices) -> Floats:
        """Those at these places, normalised, as [patch][channel][row][column]."""
        size, rows, columns = self.patch, image.height // self.patch, image.width // self.patch
        pixels = np.asarray(image)[: rows * size, : columns * size]
        grid = pixels.reshape(rows, size, columns, size, 3).transpose(0, 2, 4, 1, 3)
        return np.ascontiguousarray(grid[y, x]) * self._scale + self._shift  # type: ignore[no-any-return]

    def rope_frequencies(self, count: int, default_theta: float = 1e4) -> Floats:
        theta = self.config.number("rope_theta", default_theta)
        theta = self.config.section("rope_parameters").number("rope_theta", theta)
        return np.array([theta ** (-index / count) for index in range(count)], np.float32)

    def _colours(self) -> tuple[Floats, Floats]:
        processor, mean, deviation = self.processor, np.zeros(3), np.ones(3)
        if processor.flag("do_normalize", True):
            try:
                mean[:], deviation[:] = processor.get("image_mean"), processor.get("image_std")
            except (TypeError, ValueError):
                raise processor.refuse("image_mean", "it and image_std need 3 numbers") from None
        is_rescaled = processor.flag("do_rescale", True)
        factor = processor.number("rescale_factor", 1 / 255) if is_rescaled else 1
        scale, shift = np.array([factor / deviation, -mean / deviation], np.float32)
        return scale[:, None, None], shift[:, None, None]


def patch_places(rows: int, columns: int, merge: int) -> tuple[Indices, Indices]:
    """Each patch's row and column, in an order that keeps each square of `merge` together."""
    squares = np.indices((rows, columns)).reshape(2, rows // merge, merge, columns // merge, merge)
    y, x = squares.swapaxes(2, 3).reshape(2, -1)
    return y, x


def rope_table(*axes: tuple[Indices, Floats]) -> Floats:
    """Axial RoPE's cosines, then its sines, from positions and frequencies for each axis."""
    angles = np.hstack([np.outer(at.astype(np.float32), turns) for at, turns in axes]).astype(float)
    return np.hstack([np.cos(angles), np.sin(angles)], dtype=np.float32)
