"""From an image's URL to its bytes. Only what the operator has allowed is fetched or read."""

import base64
import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from warmline.errors import InputError
from warmline.inputs.images import media_type

MAX_IMAGES = 100  # in a prompt, unless `limit_mm_per_prompt` says otherwise
MAX_IMAGE_BYTES = 2**25  # from a path or a host; a data: URL is in memory already
FETCH_SECONDS = 10
_HOST_AND_PORT = re.compile(r"(\[[^]]*]|[^:@[]*)(:\d*)?")


@dataclass(frozen=True)
class MediaConfig:
    max_images: int = MAX_IMAGES
    folder: Path | None = None  # under which file: URLs may point
    domains: tuple[str, ...] = ()  # from which http: and https: URLs are fetched

    def check_count(self, images: int) -> None:
        if images > self.max_images:
            raise InputError(
                f"there are {images:,} images, but limit_mm_per_prompt allows {self.max_images:,}"
            )

    def read(self, url: str) -> bytes:
        readers = {"data": _decode, "file": self._open, "http": self._fetch, "https": self._fetch}
        if (reader := readers.get(url[:6].partition(":")[0].lower())) is None:
            raise InputError(f"an image's URL must be data:, file: or https:, not {url!r:.80}")
        if len(data := reader(url)) > MAX_IMAGE_BYTES and reader is not _decode:
            raise InputError(
                f"an image's file is too large; the limit is {MAX_IMAGE_BYTES:,} bytes"
            )
        return data

    def _open(self, url: str) -> bytes:
        if self.folder is None:
            raise InputError(
                "images are not read from paths unless allowed_local_media_path names a folder; "
                "send a data: URL"
            )
        try:
            parts = urlsplit(url)
            path = Path(unquote(parts.path)).resolve()  # through links, which may lead outside
            if parts.netloc in ("", "localhost") and path.is_relative_to(self.folder.resolve()):
                with _regular_file(path).open("rb") as file:
                    return file.read(MAX_IMAGE_BYTES + 1)
        except (OSError, ValueError, RuntimeError) as error:
            raise InputError(f"the image {url!r:.200} can't be read: {error}") from error
        raise InputError(f"the image {url!r:.200} is outside allowed_local_media_path")

    def _fetch(self, url: str) -> bytes:
        import http.client  # slow to import, and seldom wanted
        import urllib.request

        allowed, deadline = self._allowed, time.monotonic() + FETCH_SECONDS

        class CheckedRedirects(urllib.request.HTTPRedirectHandler):
            def redirect_request(self, *arguments: Any) -> Any:
                arguments[1].close()  # or its body would be read, however long
                allowed(arguments[-1])
                return super().redirect_request(*arguments)

        data = bytearray()
        try:
            request = urllib.request.Request(allowed(url), headers={"User-Agent": "warmline"})
            with urllib.request.build_opener(CheckedRedirects).open(
                request, timeout=FETCH_SECONDS
            ) as reply:
                while len(data) <= MAX_IMAGE_BYTES and (piece := reply.read1(2**16)):
                    data += piece
                    if time.monotonic() > deadline:
                        raise TimeoutError(f"it took more than {FETCH_SECONDS} seconds")
        except InputError:
            raise
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise InputError(f"the image {url!r:.200} can't be fetched: {error}") from error
        return bytes(data)

    def _allowed(self, url: str) -> str:
        parts = urlsplit(url)
        # With anything but a host and a port there, urllib may find another host than urlsplit.
        is_plain = parts.scheme in ("http", "https") and _HOST_AND_PORT.fullmatch(parts.netloc)
        if not is_plain or parts.hostname not in [domain.lower() for domain in self.domains]:
            raise InputError(
                f"images are not fetched from {parts.netloc or url!r:.200}, which "
                "allowed_media_domains does not name; send a data: URL"
            )
        return url


def data_url(data: bytes) -> str:
    return f"data:{media_type(data)};base64,{base64.b64encode(data).decode()}"


def _regular_file(path: Path) -> Path:
    """Reading a pipe or a device might never end."""
    if not path.is_file():
        raise FileNotFoundError("there is no such file")
    return path


def _decode(url: str) -> bytes:
    head, _, body = url.partition(",")
    if not head.lower().endswith(";base64"):
        raise InputError("an image's data: URL must begin like data:image/png;base64,")
    try:
        body = "".join(unquote(body).split()).replace("-", "+").replace("_", "/")
        return base64.b64decode(body + "=" * (-len(body) % 4), validate=True)
    except ValueError as error:
        raise InputError(f"an image's data: URL is not valid base64: {error}") from error
