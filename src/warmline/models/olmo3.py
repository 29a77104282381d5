"""OLMo 3: OLMo 2 with three local layers to each global one. Only the global ones use YaRN."""

from typing import Any

from warmline.models.family import Family
from warmline.models.layers.decoder import FULL
from warmline.models.layers.local_global import LocalGlobalDecoder
from warmline.models.olmo2 import DEFAULTS, Olmo2


class Olmo3(LocalGlobalDecoder, Olmo2):
    global_layer_period = 4

    def default_rope(self, kind: str) -> dict[str, Any]:
        scaling = self.config.section("rope_scaling").fields if kind == FULL else {}
        return {"rope_theta": self.config.number("rope_theta", 5e5), **scaling}


FAMILY = Family(Olmo3.trace, DEFAULTS | {"sliding_window": 4096})
