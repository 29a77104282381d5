"""What a request gives back.

In a stream, each output holds only the text, tokens and log probabilities that are new.
"""

from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float
    rank: int  # 1 for the likeliest token
    decoded_token: str


@dataclass(slots=True)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    logprobs: list[dict[int, Logprob]] | None
    cumulative_logprob: float | None  # of all tokens so far; needs `logprobs`
    finish_reason: str | None  # "stop" or "length"
    stop_reason: int | str | None  # which of `stop` or `stop_token_ids`


@dataclass(slots=True)
class RequestMetrics:
    """Times are in seconds, on the clock of `time.monotonic`."""

    arrival_time: float
    first_scheduled_time: float | None = None
    first_token_time: float | None = None
    finished_time: float | None = None
    num_preemptions: int = 0
    num_draft_tokens: int = 0  # that were verified
    num_accepted_tokens: int = 0


@dataclass(slots=True)
class RequestOutput:
    request_id: str
    finished: bool
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    num_cached_tokens: int
    metrics: RequestMetrics
    outputs: list[CompletionOutput]
    num_dropped_messages: int = 0  # the oldest, which `truncate` kept from the model
    adapter: str | None = None


@dataclass(slots=True)
class EmbeddingOutput:
    embedding: list[float]


@dataclass(slots=True)
class ScoringOutput:
    score: float


@dataclass(slots=True)
class ClassificationOutput:
    probs: list[float]  # by label, in the model's order
    label: str  # the likeliest


@dataclass(slots=True)
class PoolingRequestOutput(Generic[T]):
    request_id: str
    outputs: T
    prompt_token_ids: list[int]
    num_cached_tokens: int
    finished: bool = True
