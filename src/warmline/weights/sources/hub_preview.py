"""A stand-in for a hub model that has not been downloaded, which is enough to plan it.

Each weight file is sparse: it has its true size and header, fetched by range requests, and zeros
for tensors. So the usual readers check and size the model, and no weights cross the network.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from warmline.errors import LoadError
from warmline.weights.sources.gguf.header import CutShort, parse_header
from warmline.weights.sources.hub_client import RemoteSnapshot

MAX_HEADER_BYTES = 100 * 10**6  # safetensors' own limit; a GGUF's takes about 10 MB
PARALLEL_REQUESTS = 8


def write_preview(snapshot: RemoteSnapshot, weights: tuple[str, ...], folder: Path) -> int:
    """Returns the size in bytes of the weights that are not cached."""
    with ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
        missing = [name for name in weights if not (snapshot.folder / name).exists()]
        size = sum(pool.map(partial(_write_sparse, snapshot, folder), missing))
    for file in snapshot.folder.rglob("*"):
        link = folder / file.relative_to(snapshot.folder)
        if file.is_file() and not link.exists():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(file)
    return size


def _write_sparse(snapshot: RemoteSnapshot, folder: Path, name: str) -> int:
    if ".." in Path(name).parts or Path(name).is_absolute():
        raise LoadError(f"the hub lists {name!r:.200}, which is outside its repository")
    read = _gguf_header if name.lower().endswith(".gguf") else _safetensors_header
    header, size = read(snapshot, name)
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    with (folder / name).open("wb") as file:
        file.write(header)
        file.truncate(size)
    return size


def _safetensors_header(snapshot: RemoteSnapshot, name: str) -> tuple[bytes, int]:
    start, size = snapshot.read_range(name, 0, 8)
    length = int.from_bytes(start, "little")
    if not 0 < length <= min(size - 8, MAX_HEADER_BYTES):
        raise LoadError(f"{name} on the hub is truncated, or is not a safetensors file")
    return start + snapshot.read_range(name, 8, 8 + length)[0], size


def _gguf_header(snapshot: RemoteSnapshot, name: str) -> tuple[bytes, int]:
    """A GGUF does not state its header's length, so the prefix is doubled until it parses."""
    prefix, size = snapshot.read_range(name, 0, 2**14)
    while True:
        try:
            return prefix[: parse_header(prefix).size], size
        except LoadError as error:
            can_grow = isinstance(error, CutShort) and len(prefix) < min(size, MAX_HEADER_BYTES)
            more = snapshot.read_range(name, len(prefix), 2 * len(prefix))[0] if can_grow else b""
            if not more:
                raise LoadError(f"{name} on the hub can't be read: {error}") from error
            prefix += more
