"""What the speculator asks of a drafter."""

from dataclasses import dataclass, field
from typing import Protocol

from warmline.engine.sequence import Sequence
from warmline.spec_decode.estimates import AcceptanceRate, Confidence


@dataclass(eq=False, slots=True)
class Draft:
    """One drafter's draft tokens for one sequence."""

    sequence: Sequence
    drafter: "Drafter"
    acceptance_rate: AcceptanceRate
    room: int  # for more tokens; the sequence has blocks for them
    tokens: list[int] = field(default_factory=list)
    confidences: list[int] = field(default_factory=list)
    # For each token, the probability that it and all before it are accepted.
    acceptance_probs: list[float] = field(default_factory=list)

    @property
    def next_acceptance_prob(self) -> float:
        """Of a token that is not drafted yet."""
        return self._acceptance_prob(None)

    def add(self, token: int, confidence: int) -> None:
        self.acceptance_probs.append(self._acceptance_prob(confidence))
        self.tokens.append(token)
        self.confidences.append(confidence)
        self.room -= 1

    def _acceptance_prob(self, confidence: Confidence) -> float:
        so_far = self.acceptance_probs[-1] if self.acceptance_probs else 1
        return so_far * self.acceptance_rate.estimate(confidence)


class Drafter(Protocol):
    def prior(self, confidence: Confidence) -> float:
        """The acceptance rate to assume until some draft tokens have been verified."""

    def extend_seconds(self, drafts: int) -> float:
        """What one call of `extend` takes, for that many drafts. 0 if it is negligible."""

    def prefill_seconds(self, sequence: Sequence) -> float:
        """What it would take to prefill the tokens of the sequence that it has not seen."""

    def extend(self, drafts: list[Draft]) -> None:
        """Adds a token or more to each draft, or sets its room to 0. All are of one length."""
