"""Images in the terminal: named by /image, or dropped on the line, which pastes their paths."""

import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from warmline.errors import InputError
from warmline.inputs.chat_template import image_part
from warmline.inputs.media import MAX_IMAGE_BYTES, data_url

_SUFFIX = r"\.(?:jpe?g|png|webp|gif|bmp)"
# Terminals quote a dropped path, or escape its spaces, or write it as a URL.
_DROPPED = re.compile(
    rf"""(?<!\S)(?:(['"])[/~.][^'"\n]{{0,1024}}{_SUFFIX}\1"""
    rf"|(?:file://)?[/~.](?:\\.|[^\s\\]){{0,1024}}{_SUFFIX}\b)",
    re.IGNORECASE,
)


def read_image(name: str) -> dict[str, Any]:
    """As a message's part. The user's own files need no allowed_local_media_path."""
    if (path := _existing(name)) is None:
        raise InputError(f"there is no file {name}")
    try:
        if path.stat().st_size > MAX_IMAGE_BYTES:
            raise InputError(f"{path} is too large; the limit is {MAX_IMAGE_BYTES:,} bytes")
        return image_part(data_url(path.read_bytes()))
    except OSError as error:
        raise InputError(f"{path} can't be read: {error.strerror}") from error


def take_dropped(text: str) -> tuple[str, list[dict[str, Any]]]:
    """The text without the paths of images that exist, and those images."""
    images = []

    def taken(found: re.Match[str]) -> str:
        if _existing(found[0]) is None:
            return found[0]
        images.append(read_image(found[0]))
        return ""

    rest = _DROPPED.sub(taken, text)
    return rest.strip() if images else text, images


def _existing(name: str) -> Path | None:
    spellings = (
        name,
        name.strip("'\""),
        re.sub(r"\\(.)", r"\1", name),
        unquote(name.removeprefix("file://")),
    )
    # os.path takes a name that is too long, or an unknown ~user, for a file that is absent.
    paths = map(os.path.expanduser, spellings)
    return next((Path(path) for path in paths if os.path.isfile(path)), None)  # noqa: PTH113
