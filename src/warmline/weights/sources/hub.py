"""Finds a model's files, on disk or on the Hugging Face hub."""

import json
from pathlib import Path
from typing import Any

from warmline.errors import LoadError

INDEX = "model.safetensors.index.json"
_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)
_WEIGHT_FILES = ("model.safetensors", "model-*.safetensors", INDEX)
GGUF_ADVICE = "GGUF is not supported; use the original safetensors model, which Warmline quantises"


def find_model(model: str | Path, revision: str | None, with_weights: bool) -> Path:
    if str(model).lower().endswith(("gguf", "-gguf")) and not Path(model).is_dir():
        raise LoadError(f"{model}: {GGUF_ADVICE}")
    folder = find_folder(model, revision, _SMALL_FILES + (_WEIGHT_FILES if with_weights else ()))
    if not (folder / "config.json").is_file():
        advice = GGUF_ADVICE if any(folder.glob("*.gguf")) else "name a Hugging Face model's folder"
        raise LoadError(f"{model} has no config.json: {advice}")
    return folder


def find_folder(name: str | Path, revision: str | None, patterns: tuple[str, ...]) -> Path:
    """A local folder as it is, or a hub repository's files that match `patterns`."""
    if not isinstance(name, str | Path) or not name:
        raise LoadError(f"expected a hub id or a folder, not {name!r:.80}")
    path = Path(name).expanduser()
    if path.is_dir():
        return path.resolve()
    if path.exists():
        raise LoadError(f"{name} is a file; name the folder that holds it")
    if isinstance(name, Path) or name.startswith((".", "/", "~")):
        raise LoadError(f"there is no folder {name}")

    from huggingface_hub import snapshot_download  # slow to import

    try:
        # With no network, this returns what an earlier call fetched.
        return Path(snapshot_download(name, revision=revision, allow_patterns=list(patterns)))
    except Exception as error:
        raise LoadError(
            f"{name} is not a folder, and could not be fetched from the hub: {error}\n"
            "Check the name and the network; a gated model needs `hf auth login`."
        ) from error


def read_json(file: Path) -> dict[str, Any]:
    """An absent file reads as empty."""
    if not file.exists():
        return {}
    try:
        fields = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise LoadError(f"{file} can't be read as JSON: {error}") from error
    if not isinstance(fields, dict):
        raise LoadError(f"{file} must hold a JSON object")
    return fields
