"""A growing list of tokens, and how much of it the KV cache holds."""

from array import array
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from hashlib import sha256

import numpy as np
from numpy.typing import NDArray

from warmline.engine.image_rows import image_rows
from warmline.engine.lora_slots import LoRASlot
from warmline.engine.step import BLOCK_TOKENS, NO_ADAPTER, Entry, Settings
from warmline.inputs.prompt_image import PromptImage
from warmline.lora.adapter import Adapter
from warmline.program.ops import CacheGroup


@dataclass(eq=False, slots=True, weakref_slot=True)
class Sequence:
    """Its blocks hold valid state for exactly `tokens[:computed]`."""

    tokens: "array[int]"
    max_length: int
    settings: Settings
    root_hash: bytes = b""  # of the weights, the adapter and the cache salt; starts the hash chain
    stop_tokens: tuple[int, ...] = ()
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    program: int = 0  # the backend's, which computes it; an encoder may have two
    is_streamed: bool = False  # someone is waiting on each token
    submission: int = 0  # numbers the call that it came in, for a fair share of the batch
    user: str = ""  # users have equal shares, however many calls each makes
    owner: str | None = None  # the stored conversation whose deletion takes its blocks off disk
    adapter: Adapter | None = None
    prediction: tuple[int, ...] = ()  # the caller's predicted output, to draft from
    snapshot_positions: tuple[int, ...] = ()  # in the prompt, where later requests will resume
    # Gives the grammar's mask after each draft token, as far as the grammar allows them.
    draft_masks: Callable[[list[int]], list[bytes]] | None = None
    scored: int = 0  # the first position whose prompt log probability is still to come
    images: tuple[PromptImage, ...] = ()

    mask: bytes = b""  # a bit for each token that its grammar allows next
    max_step_tokens: int | None = None  # that its next step may sample, under a thinking budget
    computed: int = 0  # the cursor
    block_tables: tuple["array[int]", ...] = field(
        default_factory=lambda: tuple(array("i") for _ in CacheGroup)
    )
    hit_length: int = 0  # tokens found in the prefix cache, which the cursor is moving up to
    max_hit_length: int = 2**31  # lowered when a hit turns out to be damaged or evicted
    common_blocks: int = 0  # leading blocks that it has in common with an earlier sequence
    cached_tokens: int = 0  # of the prompt, that never had to be computed
    preemptions: int = 0
    lora_slot: LoRASlot | None = None  # pinned until the sequence ends, even when it is preempted
    times_skipped: int = 0  # later requests admitted while this one waited for a LoRA slot
    # Of the images just ahead of the cursor, by digest, as far as they have been encoded.
    embeddings: dict[bytes, NDArray[np.float32]] = field(default_factory=dict)
    _block_hashes: list[bytes] = field(default_factory=list)

    @property
    def blocks(self) -> "array[int]":
        """Its full-attention block table."""
        return self.block_tables[CacheGroup.FULL]

    @property
    def pending(self) -> int:
        """Tokens that are not computed yet."""
        return len(self.tokens) - self.computed

    @property
    def is_decoding(self) -> bool:
        """As opposed to prefilling its prompt, or recomputing after a preemption."""
        return self.pending == 1 and len(self.tokens) > self.settings.prompt_length

    @property
    def is_loading(self) -> bool:
        """Whether some of its cached prefix is still to be fetched."""
        return self.computed < self.hit_length

    @property
    def is_adapter_ready(self) -> bool:
        slot = self.lora_slot
        return not self.adapter or bool(slot and slot.loading.done() and not slot.failure)

    @property
    def reusable_blocks(self) -> int:
        """The most that the prefix cache may supply: a position must run to give logits."""
        settings = self.settings
        is_scoring = settings.prompt_logprobs >= 0 and self.scored < settings.prompt_length - 1
        needed_from = self.scored if is_scoring else len(self.tokens) - 1
        return min(needed_from, self.max_hit_length) // BLOCK_TOKENS

    def block_hash(self, index: int) -> bytes:
        """Of a full block's tokens, images and parent's hash, so that it names the whole prefix."""
        hashes = self._block_hashes
        while len(hashes) <= index:
            start = len(hashes) * BLOCK_TOKENS
            tokens = self.tokens[start : start + BLOCK_TOKENS].tobytes()
            for image in self.images:
                tokens += image.digest if start <= image.start < start + BLOCK_TOKENS else b""
            hashes.append(sha256((hashes[-1] if hashes else self.root_hash) + tokens).digest())
        return hashes[index]

    def images_before(self, end: int) -> list[PromptImage]:
        """Those that a prefill chunk up to that position would read."""
        return [image for image in self.images if self.computed < image.end and image.start < end]

    def skip_block(self) -> None:
        """Moves the cursor to the end of a block that came from the prefix cache."""
        skipped = BLOCK_TOKENS - self.computed % BLOCK_TOKENS
        self.computed += skipped
        self.cached_tokens += 0 if self.preemptions else skipped

    def entry(self, rows: int, limit: int, draft: list[int] | None = None) -> Entry:
        """Its part in a step that computes `rows` tokens and a draft, and samples up to `limit`."""
        draft, masks = draft or [], []
        if self.max_step_tokens is not None:
            limit, draft = min(limit, self.max_step_tokens), draft[: self.max_step_tokens - 1]
        if draft and self.draft_masks:
            masks = self.draft_masks(draft)
            draft = draft[: len(masks)]
        images, end = None, self.computed + rows
        if self.images and rows:  # a drafter asks for no rows, and reads image tokens as text
            images = image_rows(self.images, self.embeddings, self.tokens, self.computed, end)
        return Entry(
            tokens=self.tokens + array("i", draft) if draft else self.tokens,
            block_tables=self.block_tables,
            start=self.computed,
            end=end + len(draft),
            limit=limit,
            scored_from=self.scored,
            settings=self.settings,
            stop_tokens=self.stop_tokens,
            bias_tokens=tuple(self.logit_bias),
            biases=tuple(self.logit_bias.values()),
            masks=b"".join([self.mask, *masks]),
            drafts=len(draft),
            adapter_slot=self.lora_slot.index if self.lora_slot else NO_ADAPTER,
            images=images,
        )
