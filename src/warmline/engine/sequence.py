"""A growing list of tokens, and how much of it the cache holds."""

from array import array
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from hashlib import sha256

from warmline.engine.lora_slots import Seat
from warmline.engine.step import BLOCK_TOKENS, NO_ADAPTER, Entry, Settings
from warmline.lora.reader import Adapter


@dataclass(eq=False, slots=True, weakref_slot=True)
class Sequence:
    """`blocks` hold valid state for exactly `tokens[:computed]`."""

    tokens: "array[int]"
    max_length: int
    settings: Settings
    root_key: bytes = b""  # all but the tokens that shapes its blocks
    stop_tokens: tuple[int, ...] = ()
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    is_streamed: bool = False  # someone is waiting on each token
    owner: str | None = None  # whose deletion takes its blocks off the disk
    adapter: Adapter | None = None
    prediction: tuple[int, ...] = ()  # the caller's guess at the reply
    # The mask after each token of a draft, as far as its grammar allows them.
    preview: Callable[[list[int]], list[bytes]] | None = None

    mask: bytes = b""  # what its grammar allows next
    computed: int = 0
    blocks: "array[int]" = field(default_factory=lambda: array("i"))
    passing_blocks: "array[int]" = field(default_factory=lambda: array("i"))
    first_passing: int = 0  # entries before this one are out of reach, and no longer held
    aim: int = 0  # the position up to which it is taking blocks from the cache
    branch: int = 0  # blocks that it has in common with an earlier sequence
    reuse_limit: int = 2**31  # a position that the cache has failed it beyond
    scored: int = 0  # prompt positions whose next token has its score
    cached_tokens: int = 0  # of the prompt, that never had to be computed
    preemptions: int = 0
    seat: Seat | None = None  # its adapter's, which it holds to the end, even when preempted
    overtaken: int = 0  # while it was first in line for a seat
    _keys: list[bytes] = field(default_factory=list)

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def is_decoding(self) -> bool:
        return self.pending == 1 and len(self.tokens) > self.settings.prompt_length

    @property
    def has_weights(self) -> bool:
        seat = self.seat
        return not self.adapter or bool(seat and seat.loading.done() and not seat.failure)

    @property
    def reusable_blocks(self) -> int:
        """Those before the first position that must give logits."""
        settings = self.settings
        is_scoring = settings.prompt_logprobs >= 0 and self.scored < settings.prompt_length - 1
        needed_from = self.scored if is_scoring else len(self.tokens) - 1
        return min(needed_from, self.reuse_limit) // BLOCK_TOKENS

    def key(self, index: int) -> bytes:
        """Names a full block by all that comes before and in it."""
        while len(self._keys) <= index:
            start = len(self._keys) * BLOCK_TOKENS
            parent = self._keys[-1] if self._keys else self.root_key
            tokens = self.tokens[start : start + BLOCK_TOKENS]
            self._keys.append(sha256(parent + tokens.tobytes()).digest())
        return self._keys[index]

    def keys(self) -> list[bytes]:
        """Of the computed blocks that are full."""
        return [self.key(index) for index in range(self.computed // BLOCK_TOKENS)]

    def skip_block(self) -> None:
        """Moves the cursor to the end of a block that came from the cache."""
        skipped = BLOCK_TOKENS - self.computed % BLOCK_TOKENS
        self.computed += skipped
        self.cached_tokens += 0 if self.preemptions else skipped

    def entry(self, rows: int, limit: int, draft: list[int] | None = None) -> Entry:
        draft, masks = draft or [], []
        if draft and self.preview:
            masks = self.preview(draft)
            draft = draft[: len(masks)]
        return Entry(
            tokens=self.tokens + array("i", draft) if draft else self.tokens,
            blocks=self.blocks,
            start=self.computed,
            end=self.computed + rows + len(draft),
            limit=limit,
            scored_from=self.scored,
            settings=self.settings,
            passing_blocks=self.passing_blocks,
            stop_tokens=self.stop_tokens,
            bias_tokens=tuple(self.logit_bias),
            biases=tuple(self.logit_bias.values()),
            masks=b"".join([self.mask, *masks]),
            drafts=len(draft),
            adapter_slot=self.seat.slot if self.seat else NO_ADAPTER,
        )
