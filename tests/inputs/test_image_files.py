"""Image files as people have them, broken ones, and where they may come from."""

import io
import random
import struct
import threading
import zlib
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from PIL import Image, ImageOps

from vision import file_of, picture, url_of
from warmline import InputError
from warmline.inputs import media
from warmline.inputs.images import ImageChecker, as_png
from warmline.inputs.media import MediaConfig

CLEAN = picture(3, 64, 48)
FILE = file_of(CLEAN)


def shown(data):
    (file,) = ImageChecker().check([data])
    image = file.decode()
    assert (image.mode, image.size) == ("RGB", file.size)
    return np.asarray(image).astype(int)


def turned(format, **settings):
    exif = Image.Exif()
    exif[0x0112] = 6
    return file_of(CLEAN.transpose(Image.Transpose.ROTATE_90), format, exif=exif, **settings)


@pytest.mark.parametrize(
    ("data", "loss"),
    [
        (turned("JPEG", quality=100, subsampling=0), 1),
        (turned("PNG"), 0),
        (turned("WEBP", lossless=True), 0),
        (file_of(CLEAN.convert("CMYK"), "JPEG", quality=100), 1),
        (file_of(CLEAN.convert("RGBA")), 0),
        (file_of(CLEAN, "BMP"), 0),
        (file_of(CLEAN, "GIF", save_all=True, append_images=[picture(4, 64, 48)]), 12),
    ],
    ids=["rotated JPEG", "rotated PNG", "rotated WebP", "CMYK", "alpha", "BMP", "animated GIF"],
)
def test_a_file_gives_the_clean_pixels(data, loss):
    assert np.abs(shown(data) - np.asarray(CLEAN)).mean() <= loss


@pytest.mark.parametrize("orientation", range(10))
def test_every_orientation_is_applied_once(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = file_of(CLEAN, exif=exif)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    assert np.array_equal(shown(data), expected)
    assert np.array_equal(shown(as_png(Image.open(io.BytesIO(data)))), expected)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_faulty_exif_does_not_spoil_a_picture(format):
    def saved(**settings):
        return shown(file_of(CLEAN, format, dpi=(72, 72), **settings))

    # A quarter turn, and a resolution that is text where it should be a fraction.
    tags = struct.pack("<H" + "HHI4s" * 2, 2, 0x0112, 3, 1, b"\6", 0x011A, 2, 3, b"72")
    mistyped = b"Exif\0\0II*\0\x08\0\0\0" + tags + bytes(4)
    assert np.array_equal(saved(exif=mistyped), np.rot90(saved(), -1))
    assert np.array_equal(saved(exif=b"Exif\0\0not readable"), saved())


def test_16_bits_are_scaled_and_transparency_is_white():
    grey = np.asarray(CLEAN.convert("L"))
    assert (shown(file_of(Image.fromarray(grey.astype(np.uint16) * 257))) == grey[..., None]).all()
    ink = Image.new("RGBA", (9, 9))
    ink.putpixel((0, 0), (0, 0, 0, 255))
    for data in (file_of(ink), file_of(ink, "GIF"), file_of(ink.convert("LA"))):
        assert shown(data)[0, :2].tolist() == [[0] * 3, [255] * 3]


def claiming(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + FILE[24:29]
    return FILE[:12] + header + struct.pack(">I", zlib.crc32(header)) + FILE[33:]


@pytest.mark.parametrize(
    ("files", "problem"),
    [
        ([b""], "not a JPEG"),
        ([b"<svg/>"], "not a JPEG"),
        ([FILE[:-400]], "cut short"),
        ([file_of(CLEAN, "JPEG")[:-200]], "cut short"),
        ([claiming(9000, 9000)], "the limit is 67,108,864"),
        ([claiming(60000, 60000)], "the limit is 67,108,864"),
        ([claiming(8000, 8000)] * 17, "in all"),
        ([claiming(4000, 2)], "200 times"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_refused(files, problem):
    with pytest.raises(InputError, match=problem):
        ImageChecker().check(files)


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "GIF"])
def test_a_damaged_file_is_refused_or_has_the_size_that_was_planned_for(format):
    generator, whole = random.Random(0), file_of(CLEAN, format)
    for _ in range(25):
        data = bytearray(whole)
        data[generator.randrange(len(data))] = generator.randrange(256)
        try:
            (file,) = ImageChecker().check([bytes(data)])
        except InputError:
            continue
        assert file.decode().size == file.size


def test_data_urls_may_be_wrapped_or_unpadded():
    url = url_of(FILE)
    assert (
        MediaConfig().read(url.rstrip("=")) == MediaConfig().read(f"{url[:60]}\n{url[60:]}") == FILE
    )
    for bad in ("data:image/png,abc", "data:image/png;base64,a!b", "photo.png"):
        with pytest.raises(InputError, match="URL"):
            MediaConfig().read(bad)


def test_a_pillow_image_is_not_held_to_a_files_limit(monkeypatch):
    """It travels as a PNG, which for a photo is several times the size of its JPEG."""
    monkeypatch.setattr(media, "MAX_IMAGE_BYTES", 100)
    assert MediaConfig().read(url_of(FILE)) == FILE


@pytest.mark.parametrize("place", ["127.0.0.1:x.invalid:80", "[::1].invalid", "a@127.0.0.1"])
def test_an_address_that_only_resembles_an_allowed_host_is_refused(place):
    with pytest.raises((InputError, ValueError), match=r"not fetched|Invalid IPv6"):
        MediaConfig(domains=("127.0.0.1", "::1"))._allowed(f"http://{place}/a.png")


def test_paths_are_read_only_under_the_allowed_folder(tmp_path):
    (allowed := tmp_path / "allowed").mkdir()
    for file in (inside := allowed / "a b.png", outside := tmp_path / "b.png"):
        file.write_bytes(FILE)
    (allowed / "link.png").symlink_to(outside)
    with pytest.raises(InputError, match="allowed_local_media_path"):
        MediaConfig().read(inside.as_uri())
    config = MediaConfig(folder=allowed)
    assert config.read(inside.as_uri()) == FILE
    for path in (outside, allowed / "link.png", allowed / ".." / "b.png"):
        with pytest.raises(InputError, match="outside"):
            config.read(path.as_uri())
    with pytest.raises(InputError, match="no such file"):
        config.read(allowed.as_uri())


def test_urls_are_fetched_only_from_allowed_hosts_redirects_included(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            # Both names are this server's own, and only one is allowed.
            host = {"/near": "127.0.0.1", "/far": "localhost"}.get(self.path)
            self.send_response(302 if host else 200 if self.path == "/a.png" else 404)
            self.send_header("Location", f"http://{host}:{self.server.server_port}/a.png")
            self.end_headers()
            self.wfile.write(FILE)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url, config = f"http://127.0.0.1:{server.server_port}", MediaConfig(domains=("127.0.0.1",))
        with pytest.raises(InputError, match="allowed_media_domains"):
            MediaConfig().read(f"{url}/a.png")
        with pytest.raises(InputError, match="not fetched from 'localhost"):
            config.read(f"{url}/far")
        assert requests == ["/far"]
        assert config.read(f"{url}/near") == FILE
        with pytest.raises(InputError, match="404"):
            config.read(f"{url}/gone.png")
        monkeypatch.setattr(media, "MAX_IMAGE_BYTES", 100)
        with pytest.raises(InputError, match="too large"):
            config.read(f"{url}/a.png")
        server.shutdown()
