"""What a drafter is asked for."""

from dataclasses import dataclass, field
from typing import Protocol

from warmline.engine.sequence import Sequence
from warmline.spec_decode.estimates import AcceptanceRate, Grade


@dataclass(eq=False, slots=True)
class Draft:
    """One drafter's guesses at what follows a sequence's tokens."""

    sequence: Sequence
    drafter: "Drafter"
    odds: AcceptanceRate
    room: int  # for more guesses; the sequence has blocks for them
    tokens: list[int] = field(default_factory=list)
    grades: list[int] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)  # that it is right this far

    @property
    def next_chance(self) -> float:
        return (self.chances[-1] if self.chances else 1) * self.odds.chance(None)

    def add(self, token: int, grade: int) -> None:
        self.chances.append((self.chances[-1] if self.chances else 1) * self.odds.chance(grade))
        self.tokens.append(token)
        self.grades.append(grade)
        self.room -= 1


class Drafter(Protocol):
    def prior(self, grade: Grade) -> float:
        """The chance of a guess, before any has been seen."""

    def seconds_a_guess(self, drafts: int) -> float:
        """For one call of `extend`. 0 if it is too little to weigh."""

    def seconds_behind(self, sequence: Sequence) -> float:
        """For reading what it has yet to read of the sequence."""

    def extend(self, drafts: list[Draft]) -> None:
        """Adds to each, or sets its room to 0. They are all of one length."""
