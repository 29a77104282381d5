"""The models on this machine, in the hub's cache and Ollama's store. Reads no weights."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from warmline.errors import InputError, LoadError, NotFoundError
from warmline.models import read_family
from warmline.models.family import Config
from warmline.weights.sources.files import Files, read_json
from warmline.weights.sources.gguf_names import (
    DEFAULT_QUANTIZATION,
    choose_model,
    list_models,
    quantization_of,
    shards_of,
    tag_of,
)
from warmline.weights.sources.hub_cache import CachedRepository, cached_repositories
from warmline.weights.sources.ollama import store
from warmline.weights.sources.selection import ADAPTER_WEIGHTS, safetensors_of

Kind = Literal["model", "adapter", "unsupported", "partial"]

PARTIAL_BLOBS = "blobs/*.incomplete"  # in a repository's folder


@dataclass(frozen=True)
class StoredModel:
    name: str
    source: str  # loads these very files, and so never starts a download
    where: Literal["hub", "ollama", "folder"]
    kind: Kind
    files: tuple[Path, ...]  # its weights
    size: int
    modified: float
    format: str = "safetensors"
    family: str = ""
    quantization: str = ""
    parameter_size: str = ""

    @property
    def repository(self) -> str:
        return self.name.partition(":")[0]


def plain_name(name: str) -> str:
    """Without what Ollama's users may write or leave out."""
    name = name.lower().removesuffix(":latest")
    for prefix in (store.SCHEME, "hf.co/", "huggingface.co/"):
        name = name.removeprefix(prefix)
    return name


def stored_models() -> list[StoredModel]:
    found = [model for repository in cached_repositories() for model in _in_repository(repository)]
    for name in store.model_names():
        with suppress(LoadError, OSError):
            found.append(_in_ollama(name))
    return sorted(found, key=lambda model: model.name.lower())


def stored_as(source: str, stored: Sequence[StoredModel]) -> StoredModel | None:
    """What an operator's name for a model stands for. It may be a path, so it is no client's."""
    if found := [model for model in stored if model.source == source]:
        return found[0]
    path = Path(os.path.expanduser(source))  # noqa: PTH111
    with suppress(OSError, LoadError):
        if path.is_file():
            return _gguf(source, "folder", path.parent, path.name)
        if weights := safetensors_of(Files(path)):
            return _safetensors(source, "folder", path, weights)
        if ggufs := list_models(Files(path).names() if path.is_dir() else ()):
            return _gguf(source, "folder", path, choose_model(ggufs, None, source))
    found = _named(source, stored)
    if len(found) > 1:  # a repository's name alone, which loads the same one as this
        found = [model for model in found if model.format == "safetensors"] or [
            model for model in found if model.quantization == DEFAULT_QUANTIZATION
        ]
    return found[0] if found else None


def find_removable(wanted: str | StoredModel, stored: Sequence[StoredModel]) -> StoredModel:
    found = _named(wanted, stored) if isinstance(wanted, str) else [wanted]
    if not found:
        raise NotFoundError(
            f"no model that `warmline list` shows is called {wanted!r:.200}; "
            "a folder or file of your own is never removed"
        )
    if len(found) > 1:
        raise InputError(f"name one of {', '.join(model.name for model in found)}")
    if found[0].where == "ollama":
        raise InputError(f"{found[0].name} is in Ollama's store, which only `ollama rm` changes")
    if found[0].where == "folder":
        raise InputError(f"{found[0].name} is a folder or file of your own, which is never removed")
    return found[0]


def remove(model: StoredModel, stored: Sequence[StoredModel]) -> None:
    """From the hub's cache. Links are not followed out of the repository's own folder."""
    folder = CachedRepository(model.repository).folder
    siblings = [
        each for each in stored if each.where == "hub" and each.repository == model.repository
    ]
    # Another quantisation may be on its way, and goes only when it is named.
    if siblings == [model] and not (model.format == "gguf" and any(folder.glob(PARTIAL_BLOBS))):
        from huggingface_hub import scan_cache_dir  # slow to import

        # The library also frees the blobs that it keeps outside the folder.
        cache = scan_cache_dir(folder.parent)
        repositories = [each for each in cache.repos if each.repo_path == folder]
        commits = [revision.commit_hash for each in repositories for revision in each.revisions]
        replace(cache, repos=frozenset(repositories)).delete_revisions(*commits).execute()
        if folder.exists():
            shutil.rmtree(folder)
        return
    kept = {file.resolve() for each in siblings if each != model for file in each.files}
    inside = folder.resolve()
    for file in model.files:
        name = Path(*file.relative_to(folder).parts[2:])  # after snapshots/COMMIT
        for link in (snapshot / name for snapshot in folder.glob("snapshots/*")):
            if (blob := link.resolve()).is_relative_to(inside) and blob not in kept:
                blob.unlink(missing_ok=True)
            if link.parent.resolve().is_relative_to(inside):
                link.unlink(missing_ok=True)


def _named(name: str, stored: Sequence[StoredModel]) -> list[StoredModel]:
    """Ollama's store may hold a copy of a hub's model, under nearly the same name."""
    plain = plain_name(name)
    if name.lower().startswith(store.SCHEME):
        stored = [model for model in stored if model.where == "ollama"]
    return (
        [model for model in stored if model.name == name]
        or [model for model in stored if plain_name(model.name) == plain]
        or [model for model in stored if model.where == "hub" and model.repository.lower() == plain]
    )


def _in_repository(repository: CachedRepository) -> list[StoredModel]:
    """Each from the newest snapshot that has it whole."""
    found: dict[str, StoredModel] = {}
    others = sorted(folder.name for folder in repository.folder.glob("snapshots/*"))
    for commit in dict.fromkeys([*repository.commits("main"), *others]):
        with suppress(LoadError, OSError):
            for model in _in_snapshot(repository.id, repository.snapshot_folder(commit)):
                found.setdefault(model.name, model)
    if found:
        return list(found.values())
    with suppress(OSError):
        blobs = tuple(repository.folder.glob("blobs/*"))
        size, modified = _size(blobs), repository.folder.stat().st_mtime
        return [StoredModel(repository.id, "", "hub", "partial", blobs, size, modified, "")]
    return []


def _in_snapshot(repository: str, folder: Path) -> Iterator[StoredModel]:
    files = Files(folder)
    ggufs = list_models(files.names())
    for name in ggufs:
        if all(map(files.has, shards_of(name))):
            yield _gguf(f"{repository}:{tag_of(name, ggufs)}", "hub", folder, name)
    weights = (ADAPTER_WEIGHTS,) if files.has(ADAPTER_WEIGHTS) else safetensors_of(files)
    if weights and all(map(files.has, weights)):
        yield _safetensors(repository, "hub", folder, weights)


def _gguf(name: str, where: Literal["hub", "folder"], folder: Path, first: str) -> StoredModel:
    files = tuple(folder / shard for shard in shards_of(first))
    size, modified = _size(files), files[0].stat().st_mtime
    return StoredModel(
        name,
        str(files[0]),
        where,
        "model",
        files,
        size,
        modified,
        "gguf",
        "",
        quantization_of(first),
    )


def _safetensors(
    name: str, where: Literal["hub", "folder"], folder: Path, weights: Sequence[str]
) -> StoredModel:
    files, config = tuple(folder / file for file in weights), read_json(folder / "config.json")
    kind: Kind = "adapter" if ADAPTER_WEIGHTS in weights else "unsupported"
    with suppress(LoadError):
        read_family(Config(config))
        kind = "model" if kind == "unsupported" else kind
    size, modified, family = _size(files), files[0].stat().st_mtime, config.get("model_type", "")
    return StoredModel(name, str(folder), where, kind, files, size, modified, family=str(family))


def _in_ollama(name: str) -> StoredModel:
    weights, about = store.read_model(name).weights, store.read_details(name)
    return StoredModel(
        *(name, store.SCHEME + name, "ollama", "model", (weights,)),
        size=_size([weights]),
        modified=weights.stat().st_mtime,
        format="gguf",
        family=str(about.get("model_family", "")),
        quantization=str(about.get("file_type", "")),
        parameter_size=str(about.get("model_type", "")),
    )


def _size(files: Sequence[Path]) -> int:
    return sum(file.stat().st_size for file in files)
