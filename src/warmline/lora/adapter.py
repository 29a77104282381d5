"""A registered LoRA adapter, as requests, the scheduler and the ranks refer to it."""

from dataclasses import dataclass
from pathlib import Path

from warmline.errors import LoadError
from warmline.inputs.chat_template import ChatTemplate


@dataclass(frozen=True, eq=False)
class Adapter:
    """One registration. Its weights stay on disk until a LoRA slot needs them."""

    name: str
    source: str  # as the user gave it
    path: Path  # a PEFT folder or a GGUF, on the host that registered it
    pinned: str | Path  # finds the same files on another host
    digest: bytes  # SHA-256 of its files; part of its KV cache keys, so it must resist collisions
    checksum: bytes  # a faster hash, for noticing that its files have changed
    size: int  # in bytes, when resident
    paging_size: int  # the further bytes that reading its files takes, for a moment
    template: ChatTemplate | None = None  # its own, if it has one
    eos_tokens: frozenset[int] = frozenset()  # that end its replies, beside the model's


def about_adapter(name: str, error: BaseException) -> LoadError:
    return LoadError(f"the adapter {name!r} can't be loaded: {error}")
