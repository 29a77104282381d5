"""A vision tower as llama.cpp's converter writes it, in a GGUF of its own: an mmproj."""

import math
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmline.errors import LoadError
from warmline.models.family import Config
from warmline.program.ops import Tensor
from warmline.weights.checkpoint import Checkpoint
from warmline.weights.sources.gguf.file import GGUFFile, GGUFTensor
from warmline.weights.sources.gguf.metadata import Fields, Metadata
from warmline.weights.sources.gguf.projectors import LAYER_MODULES, MODULES, PROJECTORS

_LAYER = re.compile(r".*\.(?:layers|blocks)\.(\d+)\.(.+)")
_DEEPSTACK = re.compile(r"visual\.deepstack_merger_list\.(\d+)\.(?:linear_)?(\w+)")


class MmprojSource:
    def __init__(self, path: Path, text: Config) -> None:
        """`text` is the config of the model that it is for."""
        self._file = file = GGUFFile(path)
        kind = file.metadata.get(
            "clip.vision.projector_type", file.metadata.get("clip.projector_type")
        )
        if (read := PROJECTORS.get(str(kind))) is None:
            raise LoadError(
                f"{path} has the projector {kind!r:.80}; the supported ones are "
                + ", ".join(PROJECTORS)
            )
        metadata = Metadata.of(file, "clip.vision")
        if metadata.size("projection_dim") != (width := text.size("hidden_size")):
            raise metadata.refuse("projection_dim", f"{path} is not for a model of width {width}")
        self._config, self._processor = read(metadata, file.metadata, text)

    def config(self) -> Mapping[str, Any]:
        return self._config

    def processor_config(self) -> Mapping[str, Any]:
        return self._processor

    def open_tower(self, tensors: Sequence[Tensor]) -> Checkpoint:
        return _MmprojCheckpoint(self._file, self._config, tensors)


class _MmprojCheckpoint(Checkpoint):
    """Gives floats. A tower is bound by multiplying, so it runs as int8 however it was stored."""

    def __init__(self, file: GGUFFile, config: Fields, tensors: Sequence[Tensor]) -> None:
        self.files, self._file, self._config = file.paths, file, config
        self.stamp = file.stamp
        self._parts = {t.name: self._find(t) for t in tensors if t.fill is None}
        self._whole = lru_cache(1)(self._decode)

    def digest(self) -> bytes:
        return self._file.digest()

    def stored_name(self, tensor: Tensor) -> str:
        return tensor.name

    def dtype(self, tensor: Tensor) -> str:
        format = self._parts[tensor.name][0].format
        return format.name if format.block_inputs == 1 else "float32"

    def read_stored(self, whole: Tensor, start: int, stop: int) -> NDArray[np.float32]:
        return self._whole(whole)[start:stop]

    def _find(self, tensor: Tensor) -> list[GGUFTensor]:
        stored, size = self._file.tensors, math.prod(tensor.shape)
        choices = self._names(tensor.name)
        if (names := next((c for c in choices if all(n in stored for n in c)), None)) is None:
            raise LoadError(f"{self.files[0]} lacks the tensor {choices[0][0]}")
        if sum(math.prod(stored[name].shape) for name in names) != size:
            raise LoadError(
                f"{names[0]} in {self.files[0]} has the shape {list(stored[names[0]].shape)}, but "
                f"the metadata implies {list(tensor.shape)}"
            )
        return [stored[name] for name in names]

    def _names(self, name: str) -> list[list[str]]:
        """Each choice is the GGUF tensors that would together hold it."""
        if name == "visual.patch_embed.proj.weight":  # one for each of two frames
            return [["v.patch_embd.weight", "v.patch_embd.weight.1"]]
        if name in MODULES:
            return [[MODULES[name]]]
        module, _, role = name.rpartition(".")
        if found := _DEEPSTACK.fullmatch(module):
            layer = self._config["vision_config"]["deepstack_visual_indexes"][int(found[1])]
            return [[f"v.deepstack.{layer}.{found[2]}.{role}"]]
        if not (found := _LAYER.fullmatch(module)):
            return [[f"{MODULES[module]}.{role}"]]
        prefix, own = f"v.blk.{found[1]}.", LAYER_MODULES[found[2].removesuffix(".linear")]
        if own in ("ffn_up", "ffn_down") and self._has_swapped_mlps:
            own = "ffn_up" if own == "ffn_down" else "ffn_down"
        return [[f"{prefix}{part}.{role}" for part in c.split("+")] for c in own.split("|")]

    @property
    def _has_swapped_mlps(self) -> bool:
        """As in files from before May 2025."""
        down, hidden = (
            self._file.tensors.get("v.blk.0.ffn_down.weight"),
            self._vision("hidden_size"),
        )
        return bool(down and down.shape[0] != hidden)

    def _vision(self, name: str) -> Any:
        return self._config["vision_config"][name]

    def _decode(self, tensor: Tensor) -> NDArray[np.float32]:
        kind, name = self._config["model_type"], tensor.name
        with np.errstate(all="ignore"):  # of damaged scales, which are refused below
            parts = [*map(self._file.read, self._parts[name])]
        values = np.stack(parts, 2) if parts[0].ndim == 4 else np.concatenate(parts)
        if not np.isfinite(values).all():
            raise LoadError(f"{name} in {self.files[0]} has values that are not finite")
        if kind == "gemma4" and name.endswith("input_proj.weight"):  # it was made a convolution
            values = np.moveaxis(values, 1, -1)
        if kind == "mistral3" and name.endswith(("q_proj.weight", "k_proj.weight")):
            # The converter orders each head's rows for RoPE on neighbouring pairs.
            values = values.reshape(self._vision("num_attention_heads"), -1, 2, values.shape[-1])
            values = values.swapaxes(1, 2)
        values = values.T if tensor.transposed else values
        # The converter has already added what the model adds to a norm's weight.
        return np.ascontiguousarray(values).reshape(tensor.shape) - np.float32(tensor.plus)
