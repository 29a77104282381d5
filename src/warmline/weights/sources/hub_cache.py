"""Reads the Hugging Face cache, with no network.

The cache's `refs/main` moves as soon as any tool fetches one file of a new commit, so it may name a
partial snapshot. Under `warmline/` in each repository's folder, we therefore record each commit's
listing, which tells whether a snapshot is whole, and the commits that each branch has been at.
"""

import json
import re
import uuid
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from warmline.errors import LoadError
from warmline.weights.sources.files import Files, read_json

COMMIT = re.compile("[0-9a-f]{40}")


class NotCached(LoadError):
    """A snapshot lacks a file, or may."""

    def __init__(self, name: str) -> None:
        super().__init__(f"the cached copy lacks {name}")


class CachedRepository:
    def __init__(self, repository: str) -> None:
        from huggingface_hub import constants  # the rest of the library is slow to import

        self.id = repository
        self.cache = Path(constants.HF_HUB_CACHE).expanduser().resolve()
        self.folder = self.cache / f"models--{repository.replace('/', '--')}"

    def snapshot_folder(self, commit: str) -> Path:
        return self.folder / "snapshots" / commit

    def commits(self, revision: str) -> list[str]:
        """Those that a branch or tag is known to have been at, newest first."""
        if COMMIT.fullmatch(revision):
            return [revision]
        current = _read_text(self.folder / "refs" / revision)
        found = dict.fromkeys([current, *self._history(revision)])
        return [commit for commit in found if COMMIT.fullmatch(commit)]

    def unnamed_commits(self) -> list[str]:
        """Snapshots that no branch or tag names, newest first: most likely where main once was."""
        named = {_read_text(ref) for ref in self.folder.glob("refs/**/*")}
        snapshots = sorted(self.folder.glob("snapshots/*"), key=lambda s: -s.stat().st_mtime)
        return [snapshot.name for snapshot in snapshots if snapshot.name not in named]

    def listing(self, commit: str) -> Collection[str] | None:
        """Every file of the commit, if we or huggingface_hub have recorded them."""
        for folder in ("warmline/listings", "trees"):
            if names := _read_field(self.folder / folder / f"{commit}.json", "files"):
                return [*map(str, names)]
        return None

    def is_known_absent(self, commit: str, name: str) -> bool:
        return (self.folder / ".no_exist" / commit / name).exists()

    def record_listing(self, commit: str, names: Collection[str]) -> None:
        file = self.folder / "warmline" / "listings" / f"{commit}.json"
        _write(file, json.dumps({"files": sorted(names)}))

    def record_commit(self, revision: str, commit: str) -> None:
        if revision != commit and commit not in (history := self._history(revision)):
            _write(self._history_file(revision), json.dumps({"commits": [commit, *history]}))

    def move_ref(self, revision: str, commit: str) -> None:
        """Only once the snapshot is whole, since other tools trust the ref when offline."""
        if revision != commit:
            _write(self.folder / "refs" / revision, commit)

    def _history(self, revision: str) -> list[str]:
        return [*map(str, _read_field(self._history_file(revision), "commits"))]

    def _history_file(self, revision: str) -> Path:
        return self.folder / "warmline" / "history" / f"{quote(revision, safe='')}.json"


def cached_repositories() -> list[CachedRepository]:
    folders = sorted(CachedRepository("").cache.glob("models--*"))
    return [CachedRepository(f.name.removeprefix("models--").replace("--", "/")) for f in folders]


class CachedSnapshot(Files):
    """Raises `NotCached` where the hub would have to be asked."""

    def __init__(self, repository: CachedRepository, commit: str, is_last_resort: bool) -> None:
        super().__init__(repository.snapshot_folder(commit))
        self._repository, self._commit, self._is_last_resort = repository, commit, is_last_resort
        self._listing = repository.listing(commit)

    def names(self) -> Collection[str]:
        return self._listing or super().names()

    def has(self, name: str) -> bool:
        return name in (self._listing or ()) or super().has(name)

    def fetch(self, *names: str) -> None:
        self.require(*filter(self.has, names))

    def expect(self, name: str, is_vital: bool = False) -> None:
        is_known = self._listing or self._repository.is_known_absent(self._commit, name)
        if not is_known and (is_vital or not self._is_last_resort):
            self.require(name)

    def require(self, *names: str) -> None:
        for name in names:
            if not (self.folder / name).exists():
                raise NotCached(name)


def _read_text(file: Path) -> str:
    with suppress(OSError, ValueError):
        return file.read_text().strip()
    return ""


def _read_field(file: Path, name: str) -> Collection[Any]:
    """A damaged record counts as none."""
    with suppress(LoadError):
        if isinstance(value := read_json(file).get(name), list | dict):
            return value
    return ()


def _write(file: Path, text: str) -> None:
    """Atomically. A read-only cache, as in a container image, works without these records."""
    with suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        partial = file.with_name(f".{uuid.uuid4().hex}")
        partial.write_text(text)
        partial.replace(file)
