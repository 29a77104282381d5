"""Interleaved local (sliding-window) and global attention, each with its own RoPE."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from warmline.models.layers.decoder import FULL, SLIDING, Decoder
from warmline.models.layers.rope import Rope, read_rope


class LocalGlobalDecoder(Decoder):
    global_layer_period: int  # unless the config says otherwise

    def window(self, index: int) -> int | None:
        period = self.config.size("sliding_window_pattern", self.global_layer_period)
        return self.window_if(index, (index + 1) % period > 0)

    def rope_kind(self, index: int) -> Hashable:
        return self.head_size(index), self.window(index)

    def rope(self, index: int) -> Rope:
        config, kind = self.config, SLIDING if self.window(index) else FULL
        settings = {
            **self.default_rope(kind),
            **config.section("rope_parameters").section(kind).fields,
        }
        fields = {
            "max_position_embeddings": config.get("max_position_embeddings"),
            "rope_parameters": settings,
        }
        # The context is bounded by the global layers, whose RoPE may be scaled.
        asked = config.max_model_len if kind == FULL or index == self.layers - 1 else None
        return read_rope(replace(config, fields=fields, max_model_len=asked), self.head_size(index))

    def default_rope(self, kind: str) -> dict[str, Any]:
        """A layer type's settings in a config that has no `rope_parameters` for it."""
        raise NotImplementedError
