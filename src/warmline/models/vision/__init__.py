"""The vision towers, one file each, by the `model_type` of the model that they belong to."""

from collections.abc import Mapping
from types import MappingProxyType

from warmline.models.vision.gemma3 import Gemma3Tower
from warmline.models.vision.gemma4 import Gemma4Tower
from warmline.models.vision.idefics3 import Idefics3Tower
from warmline.models.vision.pixtral import PixtralTower
from warmline.models.vision.qwen import Qwen3Tower, Qwen25Tower
from warmline.models.vision.tower import Tower

TOWERS: Mapping[str, type[Tower]] = MappingProxyType(
    {
        "gemma3": Gemma3Tower,
        "gemma4": Gemma4Tower,
        "idefics3": Idefics3Tower,
        "mistral3": PixtralTower,
        "qwen2_5_vl": Qwen25Tower,
        "qwen3_5": Qwen3Tower,
        "qwen3_5_moe": Qwen3Tower,
        "qwen3_vl": Qwen3Tower,
        "smolvlm": Idefics3Tower,
    }
)
