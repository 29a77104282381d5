"""Finds a hub repository's files: in the cache if a whole copy is there, and otherwise online."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from warmline.errors import LoadError
from warmline.weights.sources.hub_cache import CachedRepository, CachedSnapshot, NotCached
from warmline.weights.sources.selection import Selection, Selector, Wanted

if TYPE_CHECKING:
    from warmline.weights.sources.hub_client import RemoteSnapshot

logger = logging.getLogger("warmline")

PATIENCE_SECONDS = 3  # for the hub to answer, when the cache has a copy that would do

Progress = Callable[[str, int, int], None]  # a file's name, its bytes so far, and its size


@dataclass(frozen=True)
class Download:
    """Weights that are still to be fetched."""

    repository: CachedRepository
    revision: str
    snapshot: "RemoteSnapshot"
    weights: tuple[str, ...]

    def run(self, report: Progress | None = None) -> None:
        """With `report`, a file that is interrupted resumes from the byte that it had reached."""
        if report:
            for name in self.weights:
                self.snapshot.fetch_blob(name, report)
        self.snapshot.require(*self.weights)
        self.repository.move_ref(self.revision, self.snapshot.commit)


@dataclass(frozen=True)
class HubFiles:
    folder: Path  # the snapshot, which is named by its commit
    selection: Selection
    download: Download | None = None


def find_on_hub(
    repository_id: str, revision: str, select: Selector, wanted: Wanted, is_update: bool = False
) -> HubFiles:
    """Fetches all but the weights. Only an update asks the hub when a whole copy is cached."""
    repository = CachedRepository(repository_id)
    if is_update:
        return _ask_hub(repository, revision, select, wanted, None)
    commits = repository.commits(revision)
    found, _ = _first_whole(repository, commits, select, wanted, is_last_resort=False)
    if found:
        repository.record_commit(revision, found.folder.name)
        return found

    from warmline.weights.sources.hub_client import HubError  # slow to import

    older = repository.unnamed_commits() if revision == "main" and commits else []
    fallback, gap = _first_whole(repository, commits + older, select, wanted, is_last_resort=True)
    patience = PATIENCE_SECONDS if fallback else None
    try:
        return _ask_hub(repository, revision, select, wanted, patience)
    except HubError as error:
        if fallback:
            logger.warning("%s; using the cached commit %.8s", error, fallback.folder.name)
            return fallback
        raise LoadError(f"{error}, and {gap}" if gap else str(error)) from error


def _first_whole(
    repository: CachedRepository,
    commits: Iterable[str],
    select: Selector,
    wanted: Wanted,
    is_last_resort: bool,
) -> tuple[HubFiles | None, NotCached | None]:
    """Or, if none is whole, what the first one lacks."""
    gap = None
    for commit in commits:
        snapshot = CachedSnapshot(repository, commit, is_last_resort)
        try:
            selection = select(snapshot, wanted)
            snapshot.require(*selection.weights)
            return HubFiles(snapshot.folder, selection), None
        except NotCached as error:
            gap = gap or error
        except LoadError:
            continue  # what this commit does not offer, another may
    return None, gap


def _ask_hub(
    repository: CachedRepository,
    revision: str,
    select: Selector,
    wanted: Wanted,
    patience: float | None,
) -> HubFiles:
    from warmline.weights.sources.hub_client import RemoteSnapshot  # slow to import

    snapshot = RemoteSnapshot.at(repository, revision, patience)
    selection = select(snapshot, wanted)
    repository.record_commit(revision, snapshot.commit)
    download = Download(repository, revision, snapshot, selection.weights)
    return HubFiles(snapshot.folder, selection, download if selection.weights else None)
