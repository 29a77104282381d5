"""Matches a traced text model to a checkpoint, which may hold other models beside it."""

import logging
import re
from collections.abc import Callable, Mapping
from pathlib import Path

from warmline.models.family import Family
from warmline.program.program import Program
from warmline.weights.checkpoint import SafetensorsCheckpoint, StoredTensor

logger = logging.getLogger("warmline")

_PREFIXES = ("model.language_model.", "language_model.model.", "language_model.")


def stored_naming(stored: Mapping[str, StoredTensor]) -> Callable[[str], str]:
    """From the names of a text model alone to those that this checkpoint has."""
    prefix = next((p for p in _PREFIXES if f"{p}embed_tokens.weight" in stored), "model.")

    def rename(name: str) -> str:
        if name.startswith("model."):
            return prefix + name.removeprefix("model.")
        return f"language_model.{name}" if prefix == "language_model.model." else name

    return rename


def open_checkpoint(
    folder: Path, stored: Mapping[str, StoredTensor], program: Program, family: Family
) -> SafetensorsCheckpoint:
    checkpoint = SafetensorsCheckpoint(folder, stored, program.tensors, family.base_prefix)
    own = "language_model." if stored_naming(stored)("model.") != "model." else ""
    if unused := [n for n in checkpoint.unused if own in n and not re.fullmatch(family.spare, n)]:
        logger.warning(
            "config.json has no use for %d of the tensors, such as %s", len(unused), unused[0]
        )
    return checkpoint
