"""`warmline list`, `rm` and `prune`: the models on disk, and what has been made from them."""

import json
import time
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from warmline.backends.memory import size_text
from warmline.backends.packed_file import PackedFile, packed_files
from warmline.cli.flags import AsJson, StateDir
from warmline.cli.table import print_table
from warmline.errors import NotFoundError
from warmline.runtime.config import RuntimeConfig
from warmline.runtime.options import Options
from warmline.storage.block_files import BlockFiles
from warmline.weights.sources.hub_cache import cached_repositories
from warmline.weights.sources.inventory import (
    PARTIAL_BLOBS,
    StoredModel,
    find_removable,
    remove,
    stored_as,
    stored_models,
)

ABANDONED_SECONDS = 3600  # since a partial download last grew


class _Caches:
    def __init__(self, state_dir: str | None) -> None:
        self.options = Options(state_dir=state_dir)
        config = RuntimeConfig.resolve(self.options)
        self.packed = packed_files(config.packed_weights_folder)
        self.blocks = BlockFiles(config.disk_cache.folder, config.disk_cache.max_bytes)

    def packed_from(self, model: StoredModel) -> list[PackedFile]:
        files = {file.resolve() for file in model.files}
        return [packed for packed in self.packed if files.intersection(packed.sources)]

    def names(self, stored: list[StoredModel]) -> dict[PackedFile, str]:
        """What each was packed from: a listed model, or else a path."""
        listed = {packed: model.name for model in stored for packed in self.packed_from(model)}
        return {packed: listed.get(packed) or _source_of(packed) for packed in self.packed}


def list_models(as_json: AsJson = False, state_dir: StateDir = None) -> None:
    """List the models in the hub's cache and Ollama's store, and the caches' sizes."""
    stored, caches = stored_models(), _Caches(state_dir)
    packed = {model: sum(each.size for each in caches.packed_from(model)) for model in stored}
    listed, transcripts = {model.name for model in stored}, caches.options.transcripts_file
    others = [
        *(
            (f"packed weights of {name}", file.size)
            for file, name in caches.names(stored).items()
            if name not in listed
        ),
        ("KV cache blocks", caches.blocks.size()),
        ("sessions and responses", transcripts.stat().st_size if transcripts.exists() else 0),
    ]
    if as_json:
        shown = ("name", "where", "kind", "size", "modified")
        models = [{n: getattr(m, n) for n in shown} | {"packed": packed[m]} for m in stored]
        print(json.dumps({"models": models, "caches": [{"name": n, "size": s} for n, s in others]}))
        return
    rows = [
        (
            model.name,
            size_text(model.size),
            size_text(packed[model]) if packed[model] else "-",
            model.where + ("" if model.kind == "model" else f", {model.kind}"),
            f"{datetime.fromtimestamp(model.modified):%Y-%m-%d}",
        )
        for model in stored
    ]
    print_table([("NAME", "SIZE", "PACKED", "WHERE", "MODIFIED"), *rows])
    print()
    print_table([(name, size_text(size)) for name, size in others])


def rm(
    models: Annotated[list[str], typer.Argument(help="As `list` names them.")],
    state_dir: StateDir = None,
) -> None:
    """Remove models from the hub's cache, which other programs share, and their packed weights."""
    stored, caches = stored_models(), _Caches(state_dir)
    for model in dict.fromkeys([find_removable(name, stored) for name in models]):
        packed = caches.packed_from(model)
        remove(model, stored)
        stored.remove(model)
        for file in packed:
            file.delete()
        print(f"Removed {model.name}: {size_text(model.size + sum(each.size for each in packed))}")


def prune(
    models: Annotated[
        list[str] | None, typer.Argument(help="Remove these models' packed weights too.")
    ] = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Remove all packed weights and KV cache blocks.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    state_dir: StateDir = None,
) -> None:
    """Remove stale packed weights and abandoned downloads. Models and sessions always stay."""
    stored, caches, asked = stored_models(), _Caches(state_dir), list[PackedFile]()
    for name in models or ():
        if not (model := stored_as(name, stored)):
            raise NotFoundError(f"there is no model {name!r:.200} on this machine")
        asked += caches.packed_from(model)
    doomed = [
        (f"packed weights of {name}", file.size, file.delete)
        for file, name in caches.names(stored).items()
        if everything or file.is_stale or file in asked
    ]
    doomed += [
        (f"a partial download of {repository.id}", file.stat().st_size, file.unlink)
        for repository in cached_repositories()
        for file in repository.folder.glob(PARTIAL_BLOBS)
        if time.time() - file.stat().st_mtime > ABANDONED_SECONDS
    ]
    if everything:
        doomed.append(("KV cache blocks", caches.blocks.size(), caches.blocks.clear))
    for name, size, delete in doomed:
        if not dry_run:
            delete()
        print(f"{'Would remove' if dry_run else 'Removed'} {name}: {size_text(size)}")
    print(f"In all: {size_text(sum(size for _, size, _ in doomed))}")


def _source_of(packed: PackedFile) -> str:
    first = next(iter(packed.sources), Path("an unknown model"))
    return str(first.parent if first.suffix == ".safetensors" else first)
