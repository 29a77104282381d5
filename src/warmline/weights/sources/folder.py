"""A model as transformers saves it: a folder of JSON files and safetensors."""

import logging
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from warmline.inputs.chat_template import ChatTemplate, read_templates
from warmline.inputs.tokenizer import Tokenizer, read_tokenizer, special_tokens
from warmline.models.family import Family
from warmline.program.program import Program
from warmline.weights.checkpoint import Checkpoint
from warmline.weights.sources.hub import read_json
from warmline.weights.sources.safetensors import (
    SafetensorsCheckpoint,
    StoredTensor,
    read_schemes,
    stored_tensors,
)

logger = logging.getLogger("warmline")

# Where a multimodal checkpoint keeps its text model.
_PREFIXES = ("model.language_model.", "language_model.model.", "language_model.")


class FolderSource:
    def __init__(self, path: Path) -> None:
        self.path = path

    def config(self) -> Mapping[str, Any]:
        read_schemes(self.path)  # refuses an unsupported quantisation before weights are fetched
        return read_json(self.path / "config.json")

    def generation_config(self) -> Mapping[str, Any]:
        return read_json(self.path / "generation_config.json")

    def tokenizer(self) -> Tokenizer:
        return read_tokenizer(
            self.path / "tokenizer.json", special_tokens(self._tokenizer_config())
        )

    def chat_template(self, tokenizer: Tokenizer) -> ChatTemplate:
        configured = self._tokenizer_config().get("chat_template")
        return ChatTemplate(read_templates(self.path, configured), tokenizer.special)

    def open_checkpoint(self, program: Program, family: Family) -> tuple[Program, Checkpoint]:
        stored = stored_tensors(self.path)
        rename = stored_naming(stored)
        program = program.renamed(rename)
        checkpoint = SafetensorsCheckpoint(self.path, stored, program.tensors, family.base_prefix)
        own = "language_model." if rename("model.") != "model." else ""
        unused = [n for n in checkpoint.unused if own in n and not re.fullmatch(family.spare, n)]
        if unused:
            logger.warning(
                "config.json has no use for %d of the tensors, such as %s", len(unused), unused[0]
            )
        return program, checkpoint

    def _tokenizer_config(self) -> dict[str, Any]:
        return {
            name: value
            for file in ("special_tokens_map.json", "chat_template.json", "tokenizer_config.json")
            for name, value in read_json(self.path / file).items()
            if value is not None
        }


def stored_naming(stored: Mapping[str, StoredTensor]) -> Callable[[str], str]:
    """From the names of a text model alone to those that this checkpoint has."""
    prefix = next((p for p in _PREFIXES if f"{p}embed_tokens.weight" in stored), "model.")

    def rename(name: str) -> str:
        if name.startswith("model."):
            return prefix + name.removeprefix("model.")
        return f"language_model.{name}" if prefix == "language_model.model." else name

    return rename
