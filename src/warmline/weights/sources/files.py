"""The files of a folder or of a hub commit, behind one interface."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from warmline.errors import LoadError

INDEX = "model.safetensors.index.json"


class Files:
    """A local folder. The hub's subclasses also know of files that are not in `folder` yet.

    Names are relative to the folder, with forward slashes.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def names(self) -> Collection[str]:
        """Down to one subfolder, where publishers put each split GGUF."""
        found = (file for pattern in ("*", "*/*") for file in self.folder.glob(pattern))
        return [file.relative_to(self.folder).as_posix() for file in found]

    def has(self, name: str) -> bool:
        return (self.folder / name).exists()

    def fetch(self, *names: str) -> None:
        """Brings into `folder` those of the names that exist."""

    def expect(self, name: str, is_vital: bool = False) -> None:
        """Says that a model without this file would misbehave, unless it never had one.

        A cached copy that can't tell is completed. With no network, only a vital file stops it.
        """


def read_json(file: Path) -> dict[str, Any]:
    """An absent file reads as empty."""
    if not isinstance(fields := read_any_json(file, {}), dict):
        raise LoadError(f"{file} must hold a JSON object")
    return fields


def read_any_json(file: Path, if_absent: object) -> object:
    if not file.exists():
        return if_absent
    try:
        return json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise LoadError(f"{file} can't be read as JSON: {error}") from error
