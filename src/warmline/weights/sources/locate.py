"""From what a user calls a model, a drafter, an adapter or a tokenizer, to its files."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self
from urllib.parse import unquote

from warmline.errors import LoadError
from warmline.weights.sources.files import Files
from warmline.weights.sources.folder import FolderSource
from warmline.weights.sources.gguf.header import is_gguf
from warmline.weights.sources.gguf.source import GGUFSource
from warmline.weights.sources.gguf_names import choose_mmproj, shards_of
from warmline.weights.sources.hub import Download, find_on_hub
from warmline.weights.sources.ollama.source import OllamaSource
from warmline.weights.sources.ollama.store import SCHEME, OllamaModel, find_manifest, read_model
from warmline.weights.sources.selection import Selector, Wanted, select_model
from warmline.weights.sources.source import ModelSource

_HUB_NAME = re.compile(
    r"(?P<host>hf://|(https?://)?(hf|huggingface)\.co/)?"
    r"(?P<repository>(\w[\w.-]{0,95}/)?\w[\w.-]{0,95})/?(:(?P<tag>[^@]+))?(@(?P<revision>.+))?",
    re.ASCII | re.IGNORECASE,
)
# A page of a repository or of one of its GGUFs, or its download link, as a browser gives them.
_HUB_PAGE = re.compile(
    r"(?P<repository>https://(hf|huggingface)\.co/[^/]+/[^/]+)/(tree|blob|resolve)/"
    r"(?P<revision>[^/?]+)(/(?P<file>[^?]+\.gguf)|/)?(\?.*)?",
    re.IGNORECASE,
)
_REVISION = re.compile(r"(?!.*\.\.)\w[\w./+-]{0,200}")


@dataclass(frozen=True)
class Preview:
    repository: str
    folder: TemporaryDirectory[str]  # is deleted with this object
    size: int  # in bytes, of the weights that it stands in for


@dataclass(frozen=True)
class Location:
    path: Path  # a folder, or a GGUF file
    pinned: str | Path  # means these same files on another host, whatever the hub gets meanwhile
    download: Download | None = None  # until it has run, `path` lacks its weights
    ollama: OllamaModel | None = None
    stand_in: Preview | None = None  # that `path` is in

    def open(self) -> ModelSource:
        if self.ollama:
            return OllamaSource(self.ollama)
        return FolderSource(self.path) if self.path.is_dir() else GGUFSource(self.path)

    def find_mmproj(self) -> Path | None:
        """Beside a GGUF; or above it, where a split one has a folder of its own."""
        if self.ollama:
            return self.ollama.projector
        is_split = len(shards_of(self.path.name)) > 1
        for folder in self.path.parents[: 1 + is_split]:
            if name := choose_mmproj((file.name for file in folder.glob("*")), self.path.name):
                return folder / name
        return None

    def downloaded(self) -> Self:
        if self.download:
            self.download.run()
        return replace(self, download=None)

    def preview(self) -> Self:
        """Good for checks and plans only: weights that are not downloaded read as zeros."""
        if not (download := self.download):
            return self
        if download.weights[0].endswith((".bin", ".pt")):  # a pickled draft head has no header
            return self.downloaded()
        from warmline.weights.sources.hub_preview import write_preview  # slow to import

        scratch = TemporaryDirectory(prefix="warmline-preview-")
        size = write_preview(download.snapshot, download.weights, Path(scratch.name))
        path = scratch.name / self.path.relative_to(download.snapshot.folder)
        stand_in = Preview(download.repository.id, scratch, size)
        return replace(self, path=path, download=None, stand_in=stand_in)


def locate(
    name: str | Path,
    select: Selector = select_model,
    revision: str | None = None,
    *,
    needs_weights: bool = True,
    is_update: bool = False,
) -> Location:
    """What is on disk comes first, then Ollama's store, and then the hub."""
    if not isinstance(name, str | os.PathLike) or not name or "\0" in str(name):
        raise LoadError(f"expected a hub id, a folder or a GGUF file, not {name!r:.80}")
    if isinstance(name, str) and name.lower().startswith(SCHEME):
        return _in_ollama(name[len(SCHEME) :])
    if found := _on_disk(str(name), select, needs_weights):
        return found
    if isinstance(name, str) and (page := _HUB_PAGE.fullmatch(name)):
        tag = f":{page['file']}" if page["file"] else ""
        name = unquote(f"{page['repository']}{tag}@{page['revision']}")
    if not isinstance(name, str) or not (parts := _HUB_NAME.fullmatch(name)):
        if isinstance(name, str) and ":" in name and find_manifest(name):
            return _in_ollama(name)
        raise LoadError(f"there is no folder or file {name!s:.300}")

    repository, tag = parts["repository"], parts["tag"]
    if tag and ("/" not in repository or (not (revision or is_update) and find_manifest(name))):
        return _in_ollama(name)
    if name.lower().endswith(".gguf") and not (tag or parts["host"]):
        raise LoadError(f"there is no file {name}; for one on the hub, name ORG/REPO:FILE")
    if revision and parts["revision"] not in (None, revision):
        raise LoadError(f"{name} and revision={revision} disagree; give one of them")
    try:
        return _on_hub(parts, select, revision, needs_weights, is_update)
    except LoadError as error:
        if not tag and find_manifest(name):
            raise LoadError(f"{error}. For Ollama's model, name {SCHEME}{name}") from error
        raise


def locate_on_hub(name: str, select: Selector, is_update: bool) -> Location:
    """For a name from a client, which is never tried as a path."""
    if not (parts := _HUB_NAME.fullmatch(name)) or "/" not in parts["repository"]:
        raise LoadError(
            f"{name!r:.200} is not a model on the Hugging Face hub, such as hf.co/ORG/REPO:Q4_K_M. "
            "Ollama's own registry is reached only by `ollama pull`"
        )
    return _on_hub(parts, select, None, True, is_update)


def _on_hub(
    parts: re.Match[str],
    select: Selector,
    revision: str | None,
    needs_weights: bool,
    is_update: bool,
) -> Location:
    repository, tag = parts["repository"], parts["tag"]
    revision = str(revision or parts["revision"] or "main")
    if not _REVISION.fullmatch(revision):
        raise LoadError(f"{revision!r:.80} is not the name of a branch, tag or commit")
    wanted = Wanted(repository, None if str(tag).lower() == "latest" else tag, needs_weights)
    files = find_on_hub(repository, revision, select, wanted, is_update)
    file, commit = files.selection.file, files.folder.name
    pinned = f"{repository}{f':{file}' if file else ''}@{commit}"
    return Location(files.folder / file, pinned, files.download)


def _on_disk(name: str, select: Selector, needs_weights: bool) -> Location | None:
    # os.path's functions, unlike Path's, take a name that is too long for one that is absent.
    path = Path(os.path.expanduser(name))  # noqa: PTH111
    if os.path.isfile(path):  # noqa: PTH113
        if path.suffix.lower() != ".gguf" and not is_gguf(path):
            raise LoadError(f"{name} is a file, but not a GGUF; name the folder that holds it")
        path = path.parent.resolve() / path.name  # a link's own name tells its other shards'
        return Location(path, path)
    for given, _, tag in ((name, "", ""), name.rpartition(":")):
        folder = Path(os.path.expanduser(given))  # noqa: PTH111
        # A folder that shares its name with an Ollama model does not hide the model's tags.
        if given and os.path.isdir(folder) and not (tag and find_manifest(name)):  # noqa: PTH112
            files = Files(folder.resolve())
            path = files.folder / select(files, Wanted(given, tag or None, needs_weights)).file
            return Location(path, path)
    return None


def _in_ollama(name: str) -> Location:
    model = read_model(name)
    return Location(model.weights, SCHEME + name, ollama=model)
