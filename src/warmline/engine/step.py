"""One call to a backend, and its result."""

import operator
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from warmline.errors import InputError
from warmline.lora.adapter import Adapter
from warmline.program.ops import CacheGroup
from warmline.program.vision import Tile

BLOCK_TOKENS = 16
NO_ADAPTER = -1  # in place of a slot


class Settings(NamedTuple):
    """A sequence's settings for sampling and pooling. The defaults are greedy."""

    seed: int = 0
    temperature: float = 0.0
    top_p: float = 1.0
    min_p: float = 0.0
    top_k: int = 0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    prompt_length: int = 0
    min_length: int = 0  # no stop token is sampled at a position below this
    logprobs: int = -1  # likeliest tokens to report beside each sample; -1 for no scores
    prompt_logprobs: int = -1
    pooled_from: int = -1  # unless -1, it returns the program's result, pooled from this position
    second_segment: int = 2**31 - 1  # the position from which a pair's token type is 1

    @property
    def has_penalties(self) -> bool:
        return (self.repetition_penalty, self.presence_penalty, self.frequency_penalty) != (1, 0, 0)


_SETTINGS = np.dtype(
    [
        (name, np.uint64 if name == "seed" else np.float32 if kind is float else np.int32)
        for name, kind in Settings.__annotations__.items()
    ]
)


class ImageRows(NamedTuple):
    """How an entry's positions differ from text, in a sequence that has images.

    `placements` has a row for each position from the entry's start on, as far as any is an image
    token. Its columns are: a row of `embeddings`, or -1 for text; the token to look up; the three
    positions of M-RoPE; and the last position that it attends to. Such a step has one round.
    """

    placements: NDArray[np.int32]
    embeddings: NDArray[np.float32]
    position_offset: int  # of M-RoPE, for all later positions


class Entry(NamedTuple):
    """One sequence's part in a step.

    A round is one forward pass. The first computes positions `start` to `end`: a prefill chunk, or
    one token to decode. If that reaches the last token, it samples the next, and each later round
    computes that sample, until `limit` tokens are sampled or one is a stop token.

    The last `drafts` tokens are draft tokens, to verify. The backend samples at each of their
    positions as it would without them, and accepts them for as long as they equal its samples. The
    noise depends only on seed, position and token, so the result is exactly plain decoding's.
    """

    tokens: "array[int]"  # all of them
    block_tables: Sequence[Sequence[int]]  # by KV cache group; missing ones are empty
    start: int
    end: int
    limit: int = 0
    scored_from: int = 0  # the first position whose prompt log probability is wanted
    settings: Settings = Settings()
    stop_tokens: Sequence[int] = ()
    bias_tokens: Sequence[int] = ()
    biases: Sequence[float] = ()
    masks: bytes = b""  # for each sample of the first round, a bit for each token that it may be
    drafts: int = 0
    adapter_slot: int = NO_ADAPTER  # sequences with different LoRA adapters share a step
    images: ImageRows | None = None

    def accepted(self, sampled: list[int]) -> int:
        """How many of its draft tokens were accepted."""
        draft = self.tokens[len(self.tokens) - self.drafts :]
        return sum(takewhile(bool, map(operator.eq, draft, sampled)))


@dataclass(frozen=True, slots=True)
class Ragged:
    """Lists of different lengths, end to end."""

    values: NDArray[Any]
    lengths: NDArray[np.int32]

    @classmethod
    def of(cls, lists: Sequence[Sequence[Any]], typecode: str = "i") -> Self:
        values = array(typecode)
        for items in lists:
            values.extend(items)
        return cls(np.asarray(values), np.array([len(items) for items in lists], np.int32))


@dataclass(frozen=True, slots=True)
class Step:
    """The entries' fields as flat arrays."""

    tokens: Ragged  # from `first_positions` on
    first_positions: NDArray[np.int32]  # the starts, but 0 where penalties read every token
    block_tables: tuple[Ragged, ...]  # by KV cache group
    starts: NDArray[np.int32]
    ends: NDArray[np.int32]
    drafts: NDArray[np.int32]
    limits: NDArray[np.int32]
    scored_from: NDArray[np.int32]
    settings: NDArray[np.void]
    stop_tokens: Ragged
    bias_tokens: Ragged
    biases: Ragged
    masks: Ragged
    adapter_slots: NDArray[np.int32]
    images: tuple[ImageRows | None, ...]
    rounds: int  # multi-step scheduling: the most forward passes, each fed the last one's samples
    seconds: float  # no round starts after this long
    program: int  # 0 is the target's, and the drafter's follow

    @classmethod
    def of(
        cls, entries: Sequence[Entry], rounds: int = 1, seconds: float = 0, program: int = 0
    ) -> Self:
        firsts = [0 if entry.settings.has_penalties else entry.start for entry in entries]
        return cls(
            tokens=Ragged.of([e.tokens[first:] for e, first in zip(entries, firsts, strict=True)]),
            first_positions=np.array(firsts, np.int32),
            block_tables=tuple(
                Ragged.of([e.block_tables[g] if g < len(e.block_tables) else () for e in entries])
                for g in CacheGroup
            ),
            starts=np.array([entry.start for entry in entries], np.int32),
            ends=np.array([entry.end for entry in entries], np.int32),
            drafts=np.array([entry.drafts for entry in entries], np.int32),
            limits=np.array([entry.limit for entry in entries], np.int32),
            scored_from=np.array([entry.scored_from for entry in entries], np.int32),
            settings=np.array([entry.settings for entry in entries], _SETTINGS),
            stop_tokens=Ragged.of([entry.stop_tokens for entry in entries]),
            bias_tokens=Ragged.of([entry.bias_tokens for entry in entries]),
            biases=Ragged.of([entry.biases for entry in entries], "f"),
            masks=Ragged.of([array("B", entry.masks) for entry in entries], "B"),
            adapter_slots=np.array([entry.adapter_slot for entry in entries], np.int32),
            images=tuple(entry.images for entry in entries),
            rounds=rounds,
            seconds=seconds,
            program=program,
        )

    @property
    def known(self) -> NDArray[np.int32]:
        """Each sequence's length, without its draft tokens."""
        return self.first_positions + self.tokens.lengths - self.drafts


class Score(NamedTuple):
    """The model's log probabilities at a position: of the next token, then of the likeliest."""

    rank: int  # of the next token, from 1
    tokens: NDArray[np.int32]
    logprobs: NDArray[np.float32]


class Outcome(NamedTuple):
    """What a step did for one entry."""

    tokens: list[int]
    prompt_scores: list[Score]
    scores: list[Score]  # one a token, if they were asked for
    failed: bool  # its logits or vectors were not finite
    vectors: NDArray[np.float32] | None = None  # those rows of the result that this step computed


class Backend(Protocol):
    """Holds weights and cache memory. Knows nothing of requests."""

    @property
    def fingerprint(self) -> bytes:
        """A hash of everything but the tokens that decides what a block holds."""

    def block_bytes(self, group: CacheGroup) -> int: ...

    def read_block(self, group: CacheGroup, block: int) -> bytes | None:
        """Any thread may call this. None if the KV cache has been lost."""

    def write_block(self, group: CacheGroup, block: int, contents: memoryview) -> None:
        """Called between steps."""

    def read_store(self, store: str, blocks: Sequence[int]) -> NDArray[Any]:
        """The hidden states that these full-attention blocks carry, a row a position."""
        raise InputError("hidden states are read from the native backend; unset WARMLINE_BACKEND")

    def load_adapter(self, slot: int, adapter: Adapter) -> None:
        """Called on another thread than the loop's, for a slot that no step is using."""

    def drop_adapter(self, slot: int) -> None:
        """Called as `load_adapter` is."""

    def load_tower(self) -> None:
        """Loads the vision tower, unless it has. Called on another thread than the loop's."""
        raise NotImplementedError

    def encode(self, tile: Tile | None, seconds: float) -> NDArray[np.float32] | None:
        """Starts the tower on a tile, or goes on with the last, for about that long.

        Called between steps. Returns the tile's embeddings once they are whole.
        """
        raise NotImplementedError

    def submit(self, step: Step) -> None: ...

    def result(self) -> list[Outcome]:
        """Waits for the submitted step."""

    def interrupt(self) -> None:
        """Ends the running step after its current round. Any thread may call this."""

    @property
    def is_lost(self) -> bool:
        """Whether it has lost its KV cache, and runs nothing until it is restarted."""
        return False

    def restart(self) -> dict[int, Exception]:
        """Returns, by slot, why any adapter could not be loaded again."""
        return {}

    def close(self) -> None:
        return None
