"""A model as llama.cpp's converter or Ollama's saves it: everything comes from the one file."""

import re
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import Any

from warmline.errors import LoadError
from warmline.inputs.chat_template import ChatTemplate
from warmline.inputs.tokenizer import Tokenizer
from warmline.models.family import Config, Family
from warmline.models.pooling import PoolingConfig
from warmline.program.ops import Tensor
from warmline.program.program import Program
from warmline.weights.checkpoint import Checkpoint
from warmline.weights.sources.gguf.architecture import Architecture
from warmline.weights.sources.gguf.architectures import ARCHITECTURES
from warmline.weights.sources.gguf.checkpoint import GGUFCheckpoint
from warmline.weights.sources.gguf.file import GGUFFile, GGUFTensor
from warmline.weights.sources.gguf.metadata import Metadata
from warmline.weights.sources.gguf.mtp import by_original_names, mtp_layer
from warmline.weights.sources.gguf.placement import Placer
from warmline.weights.sources.gguf.pooling import HEAD_TENSORS, classifier_fields, pooling_config
from warmline.weights.sources.gguf.vocabulary import Vocabulary

_TEMPLATE = "tokenizer.chat_template"
_SAMPLING = {  # generation_config.json's names for the keys under general.sampling
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
# Ollama keeps vision and audio towers, their projectors and MTP heads in the model's own file.
_OTHER_NETWORKS = ("v.", "a.", "mm.", "mtp.", "model.vision_tower.")


class GGUFSource:
    config_name = "the GGUF's metadata, read as a config,"

    def __init__(self, path: Path) -> None:
        """`path` is any shard."""
        self._file = GGUFFile(path)
        self.path = self._file.paths[0]
        name, self._architecture = read_architecture(self._file, "model")
        self._metadata = Metadata.of(self._file, name)
        fields = self._architecture.config(self._metadata) | classifier_fields(self._metadata)
        self._config = Config(fields, file=self.config_name)
        self._pooling = pooling_config(self._metadata, fields)
        self._metadata.refuse_unread()

    def config(self) -> Mapping[str, Any]:
        return self._config.fields

    def generation_config(self) -> Mapping[str, Any]:
        metadata = self._file.metadata
        keys = {name: f"general.sampling.{key}" for name, key in _SAMPLING.items()}
        settings = {name: metadata[key] for name, key in keys.items() if key in metadata}
        return settings | {"eos_token_id": self._vocabulary.end_tokens()}

    def pooling_config(self) -> PoolingConfig:
        return self._pooling

    def tokenizer(self) -> Tokenizer:
        return self._vocabulary.tokenizer()

    def chat_template(self, tokenizer: Tokenizer) -> ChatTemplate:
        sources = {
            key.removeprefix(_TEMPLATE).removeprefix(".") or "default": source
            for key, source in self._file.metadata.items()
            if f"{key}.".startswith(f"{_TEMPLATE}.") and isinstance(source, str)
        }
        return ChatTemplate(sources, tokenizer.special)

    def open_checkpoint(self, program: Program, family: Family) -> tuple[Program, Checkpoint]:
        if self.is_mtp_alone:
            raise LoadError(f"{self.path} is an MTP head alone; give it as speculative_model")
        table = {**HEAD_TENSORS, **self._architecture.tensors}
        placer = Placer(self._file.tensors, table, self._config, program.tensors)
        head = () if program.output == "logits" else ("output.weight",)
        if unused := [n for n in placer.unused() if not (self._is_spare(n) or n in head)]:
            raise LoadError(
                f"{self.path} has {len(unused)} tensors that this architecture has no use for, in "
                f"whole or in part, such as {unused[0]:.80}"
            )
        return program, placer.unfuser.wrap(GGUFCheckpoint(self._file, placer.placements))

    @property
    def is_mtp_alone(self) -> bool:
        """As the converter's --mtp writes it, to go with a model from which it was left out."""
        has_layers = any(name.startswith("blk.0.") for name in self._file.tensors)
        return not has_layers and bool(self._mtp_layer)

    def mtp_tensors(self) -> Mapping[str, GGUFTensor]:
        """By the names that Qwen3.5's checkpoints give them. Empty if the file has no MTP layer."""
        return by_original_names(self._mtp_layer, self._architecture.tensors, self._config)

    def open_mtp(self, tensors: Iterable[Tensor]) -> Checkpoint:
        placer = Placer(self._mtp_layer, self._architecture.tensors, self._config, tensors)
        if unused := placer.unused():
            raise LoadError(f"its layout is not known: mtp has no place for {unused[0]:.80}")
        return placer.unfuser.wrap(GGUFCheckpoint(self._file, placer.placements))

    @cached_property
    def _mtp_layer(self) -> dict[str, GGUFTensor]:
        return mtp_layer(self._file.tensors, self._architecture.tensors, self._config)

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        size, rule = self._config.size("vocab_size"), self._architecture.pre_tokenizer
        return Vocabulary(self._file.metadata, size, rule)

    def _is_spare(self, name: str) -> bool:
        layer = re.match(r"blk\.(\d{1,9})\.", name)
        is_mtp = layer and self._metadata.layers <= int(layer[1]) < self._metadata.size(
            "block_count"
        )
        return bool(
            is_mtp
            or name.startswith(_OTHER_NETWORKS)
            or name in self._metadata.tensors_read
            or re.fullmatch(self._architecture.spare, name)
        )


def read_architecture(file: GGUFFile, kind: str) -> tuple[str, Architecture]:
    """Of a file that must be of this `general.type`: a model, or an adapter."""
    path, name = file.paths[0], str(file.metadata.get("general.architecture"))
    found = "mmproj" if name == "clip" else str(file.metadata.get("general.type", "model"))
    if found != kind:
        advice = {
            "adapter": "is a LoRA adapter; name its base model, and give this in lora_modules",
            "mmproj": "is a vision projector; name the model's own file",
            "model": "is a whole model, not an adapter",
        }
        raise LoadError(f"{path} {advice.get(found, f'is of the type {found!r:.80}')}")
    if name not in ARCHITECTURES:
        nearest = get_close_matches(name[:80], ARCHITECTURES, n=1, cutoff=0)[0]
        raise LoadError(
            f"{path} has the architecture {name!r:.80}, which is not supported. The nearest is "
            f"{nearest}, of: {', '.join(ARCHITECTURES)}"
        )
    if key := next((key for key in file.metadata if key.startswith("prism.hadamard.")), None):
        raise LoadError(f"{path} has {key:.80}: Hadamard-rotated weights are not supported")
    return name, ARCHITECTURES[name]
