"""Talks to the Hugging Face hub. Imported only when the cache will not do."""

import fcntl
import hashlib
import re
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

import huggingface_hub as hf
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from warmline.errors import LoadError
from warmline.weights.sources.files import Files
from warmline.weights.sources.hub_cache import COMMIT, CachedRepository
from warmline.weights.sources.selection import ADAPTER_CONFIG

RETRY_SECONDS = (0.3, 1.0)  # before each further try at a listing


class HubError(LoadError):
    """The hub could not be reached, or refused."""


class RemoteSnapshot(Files):
    """One commit. With no listing, each file is asked for by its name."""

    def __init__(
        self, repository: CachedRepository, commit: str, listing: Collection[str] | None
    ) -> None:
        super().__init__(repository.snapshot_folder(commit))
        self.commit, self._repository, self._listing = commit, repository, listing

    @classmethod
    def at(cls, repository: CachedRepository, revision: str, patience: float | None) -> Self:
        """Asks where a branch or tag now is, waiting at most `patience` seconds for an answer."""
        if COMMIT.fullmatch(revision) and (known := repository.listing(revision)):
            return cls(repository, revision, known)
        timeout = min(constants.HF_HUB_ETAG_TIMEOUT, patience or float("inf"))
        with _explained(repository.id):
            commit, listing = _resolve(repository.id, revision, timeout)
        if not COMMIT.fullmatch(commit):
            raise HubError(f"the hub gave {commit!r:.80} as the commit of {repository.id}")
        if listing:
            repository.record_listing(commit, listing)
        return cls(repository, commit, listing)

    def names(self) -> Collection[str]:
        return self._listing or super().names()

    def has(self, name: str) -> bool:
        if self._listing:
            return name in self._listing
        with _explained(self._repository.id), suppress(errors.RemoteEntryNotFoundError):
            return super().has(name) or bool(hf.get_hf_file_metadata(self._url(name)))
        return False

    def fetch(self, *names: str) -> None:
        for name in names:
            if not self._listing or name in self._listing:
                self._download(name, may_be_absent=not self._listing)

    def require(self, *names: str) -> None:
        for name in names:
            self._download(name, may_be_absent=False)

    def fetch_blob(self, name: str, report: Callable[[str, int, int], None]) -> None:
        """Puts a large file where the library will find it. The library itself can't resume."""
        if (self.folder / name).exists():
            return
        with _explained(self._repository.id, name):
            about = hf.get_hf_file_metadata(self._url(name))
        digest, size = about.etag or "", about.size or 0
        blob = self._repository.folder / "blobs" / digest
        if not re.fullmatch("[0-9a-f]{64}", digest) or blob.exists():  # small files have no SHA-256
            return
        partial = blob.with_suffix(".incomplete")
        partial.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if blob.exists():  # another process has finished it meanwhile
                partial.unlink(missing_ok=True)
                return
            if (start := file.seek(0, 2)) < size:
                with self._stream(name, start, size) as response:
                    if response.status_code != 206:  # a mirror may ignore the range
                        file.seek(file.truncate(0))
                    for chunk in response.iter_bytes():
                        file.write(chunk)
                        report(name, file.tell(), size)
            file.seek(0)
            if hashlib.file_digest(file, "sha256").hexdigest() != digest:
                partial.unlink()
                raise HubError(f"{name} of {self._repository.id} arrived damaged; pull it again")
            partial.replace(blob)

    @contextmanager
    def _stream(self, name: str, start: int, stop: int) -> Iterator[Any]:
        headers = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        with (
            _explained(self._repository.id, name),
            hf.get_session().stream(
                "GET",
                self._url(name),
                headers=build_hf_headers() | headers,
                follow_redirects=True,
                timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
            ) as response,
        ):
            hf_raise_for_status(response)
            yield response

    def read_range(self, name: str, start: int, stop: int) -> tuple[bytes, int]:
        """Those bytes of a file, or as many as it has, and its whole size."""
        with self._stream(name, start, stop) as response:
            # A mirror may ignore the range. Then we hang up once we have what we wanted.
            first = start if response.status_code == 206 else 0
            size = response.headers.get("Content-Range") or response.headers["Content-Length"]
            received = bytearray()
            for chunk in response.iter_bytes():
                received += chunk
                if first + len(received) >= stop:
                    break
            return bytes(received[start - first : stop - first]), int(size.rpartition("/")[2])

    def _url(self, name: str) -> str:
        return hf.hf_hub_url(self._repository.id, name, revision=self.commit)

    def _download(self, name: str, may_be_absent: bool) -> None:
        repository = self._repository
        absence = [errors.RemoteEntryNotFoundError] if may_be_absent else []
        # By commit, so that the library leaves the branch's ref alone.
        with _explained(repository.id, name), suppress(*absence):
            hf.hf_hub_download(
                repository.id, name, revision=self.commit, cache_dir=repository.cache
            )


def _resolve(repository: str, revision: str, timeout: float) -> tuple[str, list[str] | None]:
    """The commit and its listing. A mirror may fail to list a commit whose files it serves."""
    for pause in (0, *RETRY_SECONDS):
        time.sleep(pause)
        try:
            info = hf.HfApi().model_info(repository, revision=revision, timeout=timeout)
            return info.sha or "", [file.rfilename for file in info.siblings or ()] or None
        except errors.HfHubHTTPError as error:
            if error.response.status_code in (401, 403):
                raise
            failure = error
    for name in ("config.json", ADAPTER_CONFIG):
        with suppress(errors.HfHubHTTPError):
            url = hf.hf_hub_url(repository, name, revision=revision)
            return hf.get_hf_file_metadata(url, timeout=timeout).commit_hash or "", None
    raise failure


@contextmanager
def _explained(repository: str, file: str = "") -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError as error:
        raise HubError(
            f"{repository} is gated: accept its terms on its page, then run `hf auth login`"
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise HubError(
            f"{repository} is not a folder, and the hub has no such model; check the name, "
            "or for a private one run `hf auth login`"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise HubError(f"{repository} has no such revision on the hub") from error
    except errors.RemoteEntryNotFoundError as error:
        raise HubError(f"{repository} needs {file or 'a file'}, which the hub lacks") from error
    except Exception as error:  # the HTTP library's own types differ between versions
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        if isinstance(error, errors.OfflineModeIsEnabled) or constants.HF_HUB_OFFLINE:
            cause = "HF_HUB_OFFLINE is set"
        what = f"{file} of {repository}" if file else f"{repository} is not a folder, and"
        raise HubError(f"{what} could not be fetched from the hub ({cause})") from error
