"""Image files: checked on their headers, and decoded to the RGB that a viewer shows.

Pillow is imported on first use, so that a model that is sent only text starts without it.
"""

import io
import struct
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from hashlib import sha256
from typing import TYPE_CHECKING

import numpy as np

from warmline.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")
MAX_PIXELS = 2**26
MAX_PROMPT_PIXELS = 2**30
MAX_ASPECT_RATIO = 200
_REMEMBERED = 4096  # files that are known to be whole
_ORIENTATION, _QUARTER_TURNS = 0x0112, (5, 6, 7, 8)  # an EXIF tag, and its values that swap sides
_TRANSPOSES = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}


@dataclass(frozen=True)
class ImageFile:
    data: bytes
    digest: bytes
    size: tuple[int, int]  # width and height, upright

    def decode(self) -> "Image":
        with _opened(self.data) as image:
            return as_shown(image)


class ImageChecker:
    """Remembers good files by digest, so that a conversation's later turns decode nothing."""

    def __init__(self) -> None:
        self._sizes: dict[bytes, tuple[int, int]] = {}
        self._lock = threading.Lock()

    def check(self, files: Sequence[bytes]) -> list[ImageFile]:
        """Every header is checked before any pixel is decoded."""
        if (pixels := sum(map(_pixels, files))) > MAX_PROMPT_PIXELS:
            raise InputError(
                f"the images have {pixels:,} pixels in all; the limit is {MAX_PROMPT_PIXELS:,}"
            )
        return [*map(self._whole, files)]

    def _whole(self, data: bytes) -> ImageFile:
        digest = sha256(data).digest()
        size = self._sizes.get(digest) or _upright_size(data)
        with self._lock:
            self._sizes[digest] = size
            if len(self._sizes) > _REMEMBERED:
                del self._sizes[next(iter(self._sizes))]
        return ImageFile(data, digest, size)


def as_shown(image: "Image") -> "Image":
    """Upright, in 8-bit RGB, and on white where it is transparent. Of an animation, one frame."""
    from PIL import Image

    # Pillow's exif_transpose also rewrites the other tags, and fails on any of a wrong type.
    if transpose := _TRANSPOSES.get(_orientation(image)):
        image = image.transpose(Image.Transpose[transpose])
    if image.mode.startswith("I;16"):  # which `convert` would clip at 255
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def as_png(image: object) -> bytes:
    """Of a Pillow image that a caller gave."""
    from PIL import Image

    if not isinstance(image, Image.Image):
        raise InputError(f"an image must be a Pillow image, not {image!r:.80}")
    _check_size(*image.size)
    file = io.BytesIO()
    with _reading():
        as_shown(image).save(file, "PNG", compress_level=1)
    return file.getvalue()


def media_type(data: bytes) -> str:
    with _opened(data) as image:
        return image.get_format_mimetype() or "image/png"  # type: ignore[attr-defined]


def _pixels(data: bytes) -> int:
    with _opened(data) as image:
        return image.width * image.height


def _upright_size(data: bytes) -> tuple[int, int]:
    """Reads all of the file, since damage may lie anywhere. A JPEG is quicker at an eighth."""
    with _opened(data) as image:
        width, height = image.size
        image.draft(None, (1, 1))
        is_turned = _orientation(image) in _QUARTER_TURNS
    return (height, width) if is_turned else (width, height)


def _orientation(image: "Image") -> int:
    """Loads the pixels, since EXIF may follow them. Unreadable EXIF leaves it as it is."""
    image.load()
    try:
        return int(image.getexif().get(_ORIENTATION, 1))
    except (SyntaxError, TypeError, ValueError, struct.error):
        return 1


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise InputError(
            f"an image has {width:,} by {height:,} pixels; the limit is {MAX_PIXELS:,}"
        )
    if not 0 < max(width, height) <= MAX_ASPECT_RATIO * min(width, height):
        raise InputError(
            f"an image has {width:,} by {height:,} pixels; one side may be at most "
            f"{MAX_ASPECT_RATIO} times the other"
        )


@contextmanager
def _opened(data: bytes) -> Iterator["Image"]:
    from PIL import Image

    with _reading(), Image.open(io.BytesIO(data), formats=FORMATS) as image:
        _check_size(*image.size)
        yield image


@contextmanager
def _reading() -> Iterator[None]:
    from PIL import Image, UnidentifiedImageError

    try:
        yield
    except InputError:
        raise
    except UnidentifiedImageError:
        raise InputError("an image is not a JPEG, PNG, WebP, GIF or BMP file") from None
    except Image.DecompressionBombError:
        raise InputError(f"an image has too many pixels; the limit is {MAX_PIXELS:,}") from None
    except Exception as error:  # Pillow's decoders raise many types
        raise InputError(f"an image is damaged or cut short: {error}") from error
