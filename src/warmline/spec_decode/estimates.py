"""What speculative decoding measures as it runs: acceptance rates, and forward passes' times."""

import math
from collections.abc import Callable

Confidence = int | None  # a bucket of a drafter's confidence in a token; None pools all buckets

PRIOR_WEIGHT = 4  # in verified tokens
INITIAL_RIDGE_ROWS = 7  # at which a forward pass turns from memory-bound to compute-bound


class AcceptanceRate:
    """The probability that a draft token is accepted, given that those before it were."""

    def __init__(self, prior: Callable[[Confidence], float], memory: int) -> None:
        """A moving average for each confidence, over about its last `memory` tokens."""
        self._prior, self._decay = prior, 1 - 1 / memory
        self._counts: dict[Confidence, tuple[float, float]] = {}

    def estimate(self, confidence: Confidence) -> float:
        accepted, drafted = self._counts.get(confidence, (0, 0))
        return (accepted + PRIOR_WEIGHT * self._prior(confidence)) / (drafted + PRIOR_WEIGHT)

    def record(self, confidence: int, is_accepted: bool) -> None:
        for key in (confidence, None):
            accepted, drafted = self._counts.get(key, (0, 0))
            self._counts[key] = (accepted * self._decay + is_accepted, drafted * self._decay + 1)


class ForwardTime:
    """A smooth roofline: seconds = hypot(time to read the weights, rows * compute time a row).

    Each measurement corrects the two terms in proportion to their shares in it. The first few count
    for more, since the ridge point differs severalfold between machines.
    """

    def __init__(self) -> None:
        self._memory_seconds = self._row_seconds = 0.0
        self._corrections = 0

    def seconds(self, rows: int) -> float:
        """0 until something has been measured."""
        return math.hypot(self._memory_seconds, self._row_seconds * rows)

    def record(self, rows: int, seconds: float) -> None:
        if not self._memory_seconds:
            self._row_seconds = seconds / math.hypot(INITIAL_RIDGE_ROWS, rows)
            self._memory_seconds = INITIAL_RIDGE_ROWS * self._row_seconds
            return
        self._corrections += 1
        weight = max(1 / self._corrections, 0.25)
        expected = self.seconds(rows)
        compute_share = (self._row_seconds * rows / expected) ** 2
        # Only slow outliers are capped: a pass can stall, but is never fast by luck.
        error = min(seconds / expected, 5**weight)
        self._row_seconds *= error ** (weight * compute_share)
        self._memory_seconds *= error ** (weight * (1 - compute_share))
