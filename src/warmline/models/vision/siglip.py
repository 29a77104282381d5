"""SigLIP: a pre-norm vision transformer over a square of fixed size, with learned positions."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from warmline.models.family import Config
from warmline.models.vision.tower import Floats, Tower, patch_places
from warmline.program.ops import Tensor, Value
from warmline.program.tracer import Tracer
from warmline.program.vision import Tile

if TYPE_CHECKING:
    from PIL.Image import Image

DEFAULTS = {"intermediate_size": 3072, "num_hidden_layers": 12, "image_size": 224}
COLOURS = {"image_mean": 0.5, "image_std": 0.5}


class SiglipTower(Tower):
    prefix: ClassVar[str]
    keep_in_fp32 = ("patch_embedding",)
    merge: int  # patches along each side of a token

    def __init__(self, model: Config, text: Config, processor: Mapping[str, Any]) -> None:
        super().__init__(model, text, processor)
        self.side = self.config.size("image_size", least=self.patch) // self.patch  # in patches
        self.epsilon = self.config.number("layer_norm_eps", 1e-6)
        name = f"{self.prefix}.embeddings.position_embedding.weight"
        self.position_table = Tensor(name, (self.side**2, self.hidden))

    def encode(self, t: Tracer) -> Value:
        def linear(x: Value, name: str, width: int = self.hidden) -> Value:
            return t.linear(x, name, width, bias=True)

        activation = self.config.activation("hidden_act", "gelu_pytorch_tanh")
        pixels = t.tile_input("pixels", 3 * self.patch**2)
        x = linear(pixels, f"{self.prefix}.embeddings.patch_embedding")
        x = t.add(x, t.tile_input("positions", self.hidden))
        for index in range(self.layers):
            name = f"{self.prefix}.encoder.layers.{index}"
            normed = t.layer_norm(x, f"{name}.layer_norm1", self.epsilon)
            q, k, v = (linear(normed, f"{name}.self_attn.{part}_proj") for part in "qkv")
            attended = t.encoder_attention(q, k, v, self.head_size)
            x = t.add(x, linear(attended, f"{name}.self_attn.out_proj"))
            normed = t.layer_norm(x, f"{name}.layer_norm2", self.epsilon)
            up = linear(normed, f"{name}.mlp.fc1", self.config.size("intermediate_size"))
            x = t.add(x, linear(t.activate(up, activation), f"{name}.mlp.fc2"))
        return t.layer_norm(x, f"{self.prefix}.post_layernorm", self.epsilon)

    def square_tiles(self, squares: list["Image"], table: Callable[[], Floats]) -> list[Tile]:
        y, x = patch_places(self.side, self.side, self.merge)
        positions = table()[y * self.side + x]
        pixels = (self.patches(square, y, x).reshape(len(y), -1) for square in squares)
        return [Tile({"pixels": each, "positions": positions}) for each in pixels]
