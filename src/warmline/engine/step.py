"""One call to a backend, and its result."""

import operator
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from warmline.lora.reader import Adapter

BLOCK_TOKENS = 16
NO_ADAPTER = -1  # in place of a slot


class Settings(NamedTuple):
    """A sequence's sampling settings. The defaults are greedy."""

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


_SETTINGS = np.dtype(
    [
        (name, np.uint64 if name == "seed" else np.float32 if kind is float else np.int32)
        for name, kind in Settings.__annotations__.items()
    ]
)


class Entry(NamedTuple):
    """One sequence's part in a step.

    The first round computes positions `start` to `end`. If that reaches the last token, it samples
    the next, and each later round computes that sample, until `limit` or a stop token. The last
    `drafts` tokens are guesses: each is sampled too, and they are kept for as long as they agree.
    """

    tokens: "array[int]"  # all of them, which penalties and prompt scores need
    blocks: "array[int]"
    start: int
    end: int
    limit: int = 0
    scored_from: int = 0  # the first position whose next prompt token has no score yet
    settings: Settings = Settings()
    passing_blocks: Sequence[int] = ()  # as `blocks`; those out of reach are never read
    stop_tokens: Sequence[int] = ()
    bias_tokens: Sequence[int] = ()
    biases: Sequence[float] = ()
    masks: bytes = b""  # for each sample of the first round, a bit for each token that it may be
    drafts: int = 0
    adapter_slot: int = NO_ADAPTER

    def accepted(self, sampled: list[int]) -> int:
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

    tokens: Ragged
    blocks: Ragged
    passing_blocks: Ragged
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
    rounds: int
    seconds: float  # no round starts after this long
    program: int  # 0 is the target's, and the drafter's follow

    @classmethod
    def of(
        cls, entries: Sequence[Entry], rounds: int = 1, seconds: float = 0, program: int = 0
    ) -> Self:
        return cls(
            tokens=Ragged.of([entry.tokens for entry in entries]),
            blocks=Ragged.of([entry.blocks for entry in entries]),
            passing_blocks=Ragged.of([entry.passing_blocks for entry in entries]),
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
            rounds=rounds,
            seconds=seconds,
            program=program,
        )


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
    failed: bool  # its logits were not finite


class Backend(Protocol):
    """Holds weights and cache memory. Knows nothing of requests."""

    @property
    def fingerprint(self) -> bytes:
        """Covers all but the tokens that shapes the contents of a block."""

    def block_bytes(self, is_passing: bool) -> int: ...

    def read_block(self, is_passing: bool, block: int) -> bytes | None:
        """Any thread may call this. None if the cache has been lost."""

    def write_block(self, is_passing: bool, block: int, contents: memoryview) -> None:
        """Between steps."""

    def load_adapter(self, slot: int, adapter: Adapter) -> None:
        """Beside the loop, on a slot that no step names."""

    def drop_adapter(self, slot: int) -> None:
        """The same."""

    def submit(self, step: Step) -> None: ...

    def result(self) -> list[Outcome]:
        """Waits for the submitted step."""

    def interrupt(self) -> None:
        """Ends the running step after its current round. Any thread may call this."""

    @property
    def is_lost(self) -> bool:
        """Whether it has lost its cache, and runs nothing until it is restarted."""
        return False

    def restart(self) -> dict[int, Exception]:
        """Returns, by slot, why any adapter could not be loaded again."""
        return {}

    def close(self) -> None:
        return None
