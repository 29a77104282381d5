"""What speculation learns as it goes: how often guesses are right, and what rows cost."""

import math
from collections.abc import Callable

Grade = int | None  # a drafter's confidence in a guess; None stands for guesses of any grade


class AcceptanceRate:
    """The chance that a guess is right, given that those before it were."""

    def __init__(self, prior: Callable[[Grade], float], memory: int) -> None:
        """The prior counts for a few guesses, and about the last `memory` of a grade count."""
        self._prior, self._decay = prior, 1 - 1 / memory
        self._counts: dict[Grade, tuple[float, float]] = {}

    def chance(self, grade: Grade) -> float:
        hits, tries = self._counts.get(grade, (0, 0))
        return (hits + 4 * self._prior(grade)) / (tries + 4)

    def record(self, grade: int, is_hit: bool) -> None:
        for key in (grade, None):
            hits, tries = self._counts.get(key, (0, 0))
            self._counts[key] = (hits * self._decay + is_hit, tries * self._decay + 1)


class CostCurve:
    """The seconds of a round, as the hypotenuse of reading the weights and multiplying the rows.

    Each measurement corrects the two in proportion to their shares in it. The first few count for
    more, since where the two are equal differs severalfold between machines.
    """

    def __init__(self) -> None:
        self._reading = self._a_row = 0.0
        self._corrections = 0

    def seconds(self, rows: int) -> float:
        """0 until something has been measured."""
        return math.hypot(self._reading, self._a_row * rows)

    def record(self, rows: int, seconds: float) -> None:
        if not self._reading:
            self._a_row = seconds / math.hypot(7, rows)  # a guess: the two are equal at 7 rows
            self._reading = 7 * self._a_row
            return
        self._corrections += 1
        weight = max(1 / self._corrections, 0.25)
        expected = self.seconds(rows)
        share = (self._a_row * rows / expected) ** 2
        error = min(seconds / expected, 5**weight)  # a stall says little; nothing is fast by luck
        self._a_row *= error ** (weight * share)
        self._reading *= error ** (weight * (1 - share))
