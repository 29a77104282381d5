"""A model as transformers saves it: a folder of JSON files and safetensors."""

import logging
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any

from warmline.errors import LoadError
from warmline.inputs.chat_template import ChatTemplate, read_templates
from warmline.inputs.tokenizer import Tokenizer, read_tokenizer, special_tokens
from warmline.inputs.wordpiece import read_wordpiece
from warmline.models.family import Family
from warmline.models.pooling import PoolingConfig
from warmline.program.ops import Tensor
from warmline.program.program import Program
from warmline.weights.checkpoint import Checkpoint
from warmline.weights.fused import Unfuser
from warmline.weights.sources.files import Files, read_json
from warmline.weights.sources.safetensors import (
    SafetensorsCheckpoint,
    StoredTensor,
    list_tensors,
    read_schemes,
    stored_tensors,
)
from warmline.weights.sources.safetensors.files import FileTensor
from warmline.weights.sources.sentence_transformers import module_weights, read_pooling_config
from warmline.weights.sources.tekken import read_tekken

logger = logging.getLogger("warmline")

# Where a multimodal checkpoint keeps its text model.
_PREFIXES = (
    "model.language_model.",
    "language_model.model.",
    "language_model.",
    "model.text_model.",
)
_MTP_INPUT = "eh_proj.weight"  # marks the layers that DeepSeek and GLM store after the model's own
_LEGACY_ROLES = {"gamma": "weight", "beta": "bias"}  # as in the first BERT checkpoints


class FolderSource:
    config_name = "config.json"

    def __init__(self, path: Path, tensors: Mapping[str, StoredTensor] | None = None) -> None:
        """`tensors` stand in for those of the folder's own safetensors."""
        self.path, self._tensors = path, tensors

    def config(self) -> Mapping[str, Any]:
        read_schemes(self.path)  # refuses an unsupported quantisation before weights are fetched
        return read_json(self.path / "config.json")

    def generation_config(self) -> Mapping[str, Any]:
        return read_json(self.path / "generation_config.json")

    def pooling_config(self) -> PoolingConfig:
        return read_pooling_config(self.path)

    def tokenizer(self) -> Tokenizer:
        if self._tekken:
            return self._tekken[0]
        file, vocabulary = self.path / "tokenizer.json", self.path / "vocab.txt"
        if not file.exists() and vocabulary.exists():
            return read_wordpiece(vocabulary, self._tokenizer_config())
        return read_tokenizer(file, self.special_tokens())

    def chat_template(self, tokenizer: Tokenizer) -> ChatTemplate:
        sources = self.template_sources() or (self._tekken[1] if self._tekken else {})
        return ChatTemplate(sources, tokenizer.special)

    def special_tokens(self) -> dict[str, str]:
        return special_tokens(self._tokenizer_config())

    def template_sources(self) -> dict[str, str]:
        return read_templates(self.path, self._tokenizer_config().get("chat_template"))

    def added_tokens(self) -> list[str]:
        """Without building the tokenizer."""
        added = read_json(self.path / "tokenizer.json").get("added_tokens")
        listed = added if isinstance(added, list) else ()
        return [str(token.get("content")) for token in listed if isinstance(token, dict)]

    def open_checkpoint(self, program: Program, family: Family) -> tuple[Program, Checkpoint]:
        stored = self._tensors or self._stored_tensors()
        rename = stored_naming(stored)
        program = program.renamed(rename)
        self._check_layout(stored, program, family)
        unfuser = Unfuser(program.tensors)
        checkpoint = SafetensorsCheckpoint(self.path, stored, unfuser.stored, family.base_prefix)
        own = "".join(re.findall(r"(?:language|text)_model\.", rename("model.")))
        unused = [n for n in checkpoint.unused if own in n and not re.fullmatch(family.spare, n)]
        unused = [n for n in unused if program.output == "logits" or n != "lm_head.weight"]
        mtp_layers = tuple(n.removesuffix(_MTP_INPUT) for n in stored if n.endswith(_MTP_INPUT))
        if unused := [name for name in unused if not name.startswith(mtp_layers)]:
            logger.warning(
                "config.json has no use for %d of the tensors, such as %s", len(unused), unused[0]
            )
        return program, unfuser.wrap(checkpoint)

    def processor_config(self) -> Mapping[str, Any]:
        nested = read_json(self.path / "processor_config.json").get("image_processor")
        if isinstance(nested, dict):
            return nested
        if not (file := self.path / "preprocessor_config.json").exists():
            raise LoadError(f"{self.path} has no {file.name}, which says how to resize them")
        return read_json(file)

    def open_tower(self, tensors: Sequence[Tensor]) -> Checkpoint:
        stored = {_tower_name(n): t for n, t in (self._tensors or self._stored_tensors()).items()}
        for tensor in tensors:
            found, shape = stored.get(tensor.name), tensor.shape
            if not isinstance(found, FileTensor) or len(found.shape) == len(shape):
                continue
            if prod(found.shape) == prod(shape):
                stored[tensor.name] = replace(found, shape=shape, whole_shape=shape)
        return SafetensorsCheckpoint(self.path, stored, tensors, "")

    def _stored_tensors(self) -> dict[str, StoredTensor]:
        """With those of sentence-transformers' modules, named after their subfolders."""
        stored = {}
        for name, tensor in stored_tensors(self.path).items():
            module, _, role = name.rpartition(".")
            is_legacy = module.endswith("LayerNorm") and role in _LEGACY_ROLES
            stored[f"{module}.{_LEGACY_ROLES[role]}" if is_legacy else name] = tensor
        for path, file in module_weights(Files(self.path)).items():
            for name, entry in list_tensors(self.path / file).items():
                stored[f"{path}.{name}"] = replace(entry, name=f"{path}.{name}")
        return stored

    def _check_layout(self, stored: Collection[str], program: Program, family: Family) -> None:
        """If no tensor is where we look, the architecture is to blame, not the download."""
        wanted = {tensor.name for tensor in program.tensors if ".0." in tensor.name}
        wanted |= {name.removeprefix(family.base_prefix) for name in wanted}
        if wanted and stored and wanted.isdisjoint(stored):
            config = self.config()
            raise LoadError(
                f"{self.path} has the architecture {config.get('model_type')!r:.80}, with tensors "
                f"such as {max(stored):.100}. That layout is not supported"
            )

    @cached_property
    def _tekken(self) -> tuple[Tokenizer, dict[str, str]] | None:
        file = self.path / "tekken.json"
        is_alone = file.exists() and not (self.path / "tokenizer.json").exists()
        return read_tekken(file) if is_alone else None

    def _tokenizer_config(self) -> dict[str, Any]:
        return {
            name: value
            for file in ("special_tokens_map.json", "chat_template.json", "tokenizer_config.json")
            for name, value in read_json(self.path / file).items()
            if value is not None
        }


def _tower_name(stored: str) -> str:
    """One name for the several that versions of transformers have saved."""
    name = stored.removeprefix("model.").replace("vision_tower.vision_model.", "vision_tower.")
    return name.replace("mm_input_projection_weight", "mm_input_projection.weight")


def stored_naming(stored: Mapping[str, StoredTensor]) -> Callable[[str], str]:
    """From the names of a text model alone to those that this checkpoint has."""
    prefix = next((p for p in _PREFIXES if f"{p}embed_tokens.weight" in stored), "model.")
    if "backbone.embeddings.weight" in stored:  # as NVIDIA publishes Nemotron
        prefix = "backbone."

    def rename(name: str) -> str:
        if name.startswith("model."):
            return prefix + name.removeprefix("model.")
        return f"language_model.{name}" if prefix == "language_model.model." else name

    return rename
