"""Ollama's store: `manifests/HOST/NAMESPACE/MODEL/TAG` lists layers, kept as `blobs/sha256-HEX`."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from warmline.errors import LoadError
from warmline.inputs.chat_template import Message
from warmline.weights.sources.files import read_json

SCHEME = "ollama://"
# After the user's own: those of the Linux service, and of the snap.
SYSTEM_STORES = (
    "/usr/share/ollama/.ollama/models",
    "/var/lib/ollama/.ollama/models",
    "/var/snap/ollama/common/models",
)
MAX_TEXT_LAYER_BYTES = 2**20

_DEFAULT_PREFIX = ("registry.ollama.ai", "library")
_DIGEST = re.compile("sha256[:-]([0-9a-fA-F]{64})")
_LAYER = "application/vnd.ollama.image."


@dataclass(frozen=True)
class OllamaModel:
    name: str
    weights: Path
    adapter: Path | None
    go_template: str
    parameters: Mapping[str, Any]
    system: str
    messages: tuple[Message, ...]  # a Modelfile's example turns
    projector: Path | None = None  # an mmproj

    def with_defaults(self, messages: list[Any]) -> list[Any]:
        """The conversation with the Modelfile's turns, and its system message if it has none."""
        if messages[0]["role"] in ("system", "developer"):
            return [messages[0], *self.messages, *messages[1:]]
        system = [{"role": "system", "content": self.system}] if self.system else []
        return [*system, *self.messages, *messages]


def find_manifest(name: str) -> Path | None:
    """As in Ollama, letter case is ignored, and the default tag is `latest`.

    The name is compared with the store's listing and never made into a path, so it can't escape.
    """
    path, colon, tag = name.lower().rpartition(":")
    if not colon or "/" in tag:  # a colon before a slash is a registry's port
        path, tag = name.lower(), "latest"
    parts = path.split("/")
    wanted = (*_DEFAULT_PREFIX[: max(0, 3 - len(parts))], *parts, tag)
    return next((m for m in _manifests() if tuple(map(str.lower, m.parts[-4:])) == wanted), None)


def read_model(name: str) -> OllamaModel:
    if not (manifest := find_manifest(name)):
        have = ", ".join(model_names())
        raise LoadError(
            f"{name:.200} is an Ollama model's name, but Ollama's store ({_stores()[0]}) has "
            f"{f'only {have:.500}' if have else 'no models'}. Run `ollama pull {name:.200}`, set "
            "OLLAMA_MODELS, or name a GGUF on the hub, as in ORG/REPO:Q4_K_M"
        )
    layers = _read_layers(manifest)
    if not layers["model"]:
        kind = "is stored as separate tensors" if layers["tensor"] else "has no local weights"
        raise LoadError(f"Ollama's {name} {kind}; only its GGUF models can be run")
    for kind in ("model", "adapter"):
        if len(layers[kind]) > 1:
            raise LoadError(f"Ollama's {name} has several {kind} layers; only one is supported")
    parameters = read_json(layers["params"][-1]) if layers["params"] else {}
    return OllamaModel(
        name,
        weights=layers["model"][0],
        adapter=next(iter(layers["adapter"]), None),
        go_template=_read_text(layers["prompt"] + layers["template"]),
        parameters=parameters,
        system=_read_text(layers["system"]),
        messages=_read_messages(layers["messages"]),
        projector=next(iter(layers["projector"]), None),
    )


def model_names() -> list[str]:
    return sorted(set(map(_short_name, _manifests())))


def read_details(name: str) -> Mapping[str, Any]:
    """Its family, size and quantisation, as `ollama show` gives them. Empty if they are missing."""
    with suppress(LoadError, LookupError, TypeError):
        manifest = find_manifest(name)
        if manifest and (digest := _DIGEST.fullmatch(read_json(manifest)["config"]["digest"])):
            return read_json(manifest.parents[4] / "blobs" / f"sha256-{digest[1]}")
    return {}


def _stores() -> list[Path]:
    if given := os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'"):
        return [Path(given).expanduser().absolute()]
    return [Path.home() / ".ollama" / "models", *map(Path, SYSTEM_STORES)]


def _manifests() -> list[Path]:
    # The service's store is often closed to other users, which os.access takes as absent.
    folders = [store / "manifests" for store in _stores() if os.access(store, os.R_OK)]
    return [file for folder in folders for file in folder.glob("*/*/*/[!.]*") if file.is_file()]


def _short_name(manifest: Path) -> str:
    path = "/".join(manifest.parts[-4:-1])
    for default in _DEFAULT_PREFIX:
        path = path.removeprefix(f"{default}/")
    return f"{path}:{manifest.name}"


def _read_layers(manifest: Path) -> defaultdict[str, list[Path]]:
    """Each blob, by the last word of its media type."""
    layers = defaultdict(list)
    try:
        for layer in read_json(manifest).get("layers") or ():
            if not (digest := _DIGEST.fullmatch(layer["digest"])):
                raise ValueError(f"{layer['digest']!r:.80} is not a SHA-256 digest")
            blob = manifest.parents[4] / "blobs" / f"sha256-{digest[1]}"
            layers[layer["mediaType"].removeprefix(_LAYER)].append(blob)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise LoadError(f"Ollama's manifest {manifest} is damaged: {error}") from error
    for kind in ("model", "adapter", "template", "prompt", "params", "system", "messages"):
        if missing := [blob for blob in layers[kind] if not blob.is_file()]:
            name = _short_name(manifest)
            raise LoadError(f"the {kind} layer {missing[0]} is missing; run `ollama pull {name}`")
    return layers


def _read_text(blobs: list[Path]) -> str:
    """Of several layers of one kind, Ollama uses the last."""
    if blobs and blobs[-1].stat().st_size > MAX_TEXT_LAYER_BYTES:
        raise LoadError(f"{blobs[-1]} is a text layer of more than {MAX_TEXT_LAYER_BYTES:,} bytes")
    try:
        return blobs[-1].read_bytes().decode() if blobs else ""
    except (OSError, UnicodeError) as error:
        raise LoadError(f"{blobs[-1]} can't be read as text: {error}") from error


def _read_messages(blobs: list[Path]) -> tuple[Message, ...]:
    try:
        messages = json.loads(_read_text(blobs) or "[]")
        return tuple({"role": str(m["role"]), "content": str(m["content"])} for m in messages)
    except (LookupError, TypeError, ValueError, RecursionError) as error:
        raise LoadError(f"the messages in {blobs[-1]} can't be read: {error}") from error
