"""What the loop asks of speculative decoding, which `spec_decode/` implements."""

from collections.abc import Mapping
from typing import Protocol

from warmline.engine.sequence import Sequence


class Proposer(Protocol):
    max_draft_tokens: int  # for one sequence in one step; 0 if speculation is off

    def propose(
        self, room: Mapping[Sequence, int], rows: int, spare: int
    ) -> dict[Sequence, list[int]]:
        """Draft tokens for a step of `rows` so far: up to `room` for each, and `spare` in all.

        It may run a draft model on the backend.
        """

    def record_tokens(self, sequence: Sequence, tokens: list[int]) -> None:
        """What the target model sampled, from which acceptance rates are learned."""

    def record_step(self, rows: int, rounds: int, seconds: float) -> None:
        """How long the target model took, for `rounds` forward passes of `rows` each."""
