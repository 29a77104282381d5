"""Decides how much to guess and how much of it to check, so that guessing is never a loss.

A guess is worth its chance of being kept. It costs the tokens that its time would have made.
"""

import time
from collections.abc import Mapping
from weakref import WeakKeyDictionary

from warmline.engine.sequence import Sequence
from warmline.spec_decode.drafter import Draft, Drafter
from warmline.spec_decode.estimates import AcceptanceRate, CostCurve

MAX_DRAFT_TOKENS = 15
MARGIN = 1.1  # on costs, so that noise in the estimates does not turn into a loss
PROBING_SHARE = 0.01  # of the time, for finding out whether a poor drafter has become good
TRIAL_GUESSES = 8  # allowed at the start, so that one early miss does not rule a drafter out
HOPELESS = 0.9  # a price at which no drafter gains enough to be worth asking
HORIZON = 64  # tokens that a reply is expected to go on for, besides as many as it has so far


class Speculator:
    def __init__(self, drafters: list[Drafter], fixed_length: int | None) -> None:
        """`drafters` come cheapest first. With a `fixed_length`, costs are ignored."""
        self._drafters, self._fixed_length = drafters, fixed_length
        self.most = (fixed_length or MAX_DRAFT_TOKENS) if drafters else 0
        self._cost = CostCurve()
        self._probing_seconds = TRIAL_GUESSES * sum(d.seconds_a_guess(1) for d in drafters)
        self._shared_odds = {
            drafter: AcceptanceRate(drafter.prior, memory=100) for drafter in drafters
        }
        self._own_odds: WeakKeyDictionary[Sequence, dict[Drafter, AcceptanceRate]] = (
            WeakKeyDictionary()
        )
        self._unjudged: dict[Sequence, list[Draft]] = {}

    def propose(
        self, room: Mapping[Sequence, int], rows: int, spare: int
    ) -> dict[Sequence, list[int]]:
        """Drafts of up to `room` each, and `spare` in all, for a step that has `rows` so far."""
        self._unjudged = {}
        if not self._fixed_length and self._price(rows, [], 1, 0) > HOPELESS:
            return {}
        best: dict[Sequence, Draft] = {}
        for drafter in self._drafters:
            drafts = [Draft(s, drafter, self._odds(s, drafter), n) for s, n in room.items() if n]
            # A cheaper drafter's guess stands, if it is as likely as this one's would be.
            drafts = [d for d in drafts if _first_chance(best.get(d.sequence)) < d.next_chance]
            self._fill(drafter, drafts, rows)
            for draft in (draft for draft in drafts if draft.tokens):
                self._unjudged.setdefault(draft.sequence, []).append(draft)
                if _worth(draft) > _worth(best.get(draft.sequence)):
                    best[draft.sequence] = draft
        return self._choose(list(best.values()), rows, spare)

    def judge(self, sequence: Sequence, tokens: list[int]) -> None:
        """Learns from the tokens that came, also about guesses that were not checked."""
        for draft in self._unjudged.pop(sequence, ()):
            for guess, grade, token in zip(draft.tokens, draft.grades, tokens, strict=False):
                draft.odds.record(grade, guess == token)
                self._shared_odds[draft.drafter].record(grade, guess == token)
                if guess != token:
                    break

    def observe(self, rows: int, rounds: int, seconds: float) -> None:
        """`rows` is the mean of the rounds."""
        self._cost.record(rows, seconds / rounds)
        self._probing_seconds = min(self._probing_seconds + PROBING_SHARE * seconds, 1)

    def _fill(self, drafter: Drafter, drafts: list[Draft], rows: int) -> None:
        if self._fixed_length or not drafter.seconds_a_guess(1):
            while drafts := [draft for draft in drafts if draft.room]:
                drafter.extend(drafts)
            return
        chances: list[float] = []
        active, spent = drafts, 0.0
        while active := self._worth_extending(active, rows, chances, spent):
            spent += drafter.seconds_a_guess(len(active))
            drafter.extend(active)
            chances = [chance for draft in drafts for chance in draft.chances]
        if drafts and not chances:
            self._probe(min(drafts, key=lambda draft: drafter.seconds_behind(draft.sequence)))

    def _worth_extending(
        self, drafts: list[Draft], rows: int, chances: list[float], spent: float
    ) -> list[Draft]:
        """The most of the likeliest that each gain, when they share the drafter's call."""
        ranked = sorted((d for d in drafts if d.room), key=lambda draft: -draft.next_chance)
        while ranked:
            last, count = ranked[-1], len(ranked)
            price = self._price(rows, chances, count, spent, last.drafter.seconds_a_guess(count))
            gain = (last.next_chance - price) * self._cost.seconds(rows) / rows
            if gain > 0 and (last.tokens or self._repays_reading(last, gain)):
                break
            ranked.pop()
        return ranked

    def _repays_reading(self, draft: Draft, seconds_gained_a_token: float) -> bool:
        sequence, length = draft.sequence, len(draft.sequence.tokens)
        to_come = min(
            sequence.max_length - length, HORIZON + length - sequence.settings.prompt_length
        )
        return draft.drafter.seconds_behind(sequence) < seconds_gained_a_token * to_come

    def _probe(self, draft: Draft) -> None:
        drafter = draft.drafter
        seconds = drafter.seconds_a_guess(1) + drafter.seconds_behind(draft.sequence)
        if draft.room and seconds < self._probing_seconds:
            started = time.monotonic()
            drafter.extend([draft])
            self._probing_seconds -= time.monotonic() - started

    def _choose(self, drafts: list[Draft], rows: int, spare: int) -> dict[Sequence, list[int]]:
        """The likeliest guesses, for as long as each pays for its row."""
        guesses = [(chance, i, d) for d in drafts for i, chance in enumerate(d.chances)]
        guesses.sort(key=lambda guess: (-guess[0], guess[1]))
        chosen: dict[Sequence, list[int]] = {}
        chances: list[float] = []
        for chance, index, draft in guesses[:spare]:
            if not self._fixed_length and chance <= self._price(rows, chances, 1, 0):
                break
            chosen[draft.sequence] = draft.tokens[: index + 1]
            chances.append(chance)
        return chosen

    def _price(
        self, rows: int, chances: list[float], more: int, spent: float, drafting: float = 0
    ) -> float:
        """In tokens, of each of `more` rows on top of guesses that have these chances."""
        before, after = (self._cost.seconds(rows + len(chances) + n) for n in (0, more))
        rate = (rows + sum(chances)) / (before + spent) if before else 0
        return MARGIN * rate * (after - before + drafting) / more

    def _odds(self, sequence: Sequence, drafter: Drafter) -> AcceptanceRate:
        if sequence not in self._own_odds:
            shared = self._shared_odds.items()
            self._own_odds[sequence] = {
                d: AcceptanceRate(odds.chance, memory=24) for d, odds in shared
            }
        return self._own_odds[sequence][drafter]


def _first_chance(draft: Draft | None) -> float:
    return draft.chances[0] if draft else 0


def _worth(draft: Draft | None) -> float:
    return sum(draft.chances) if draft else -1
