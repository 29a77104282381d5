"""Decides how many tokens to draft and to verify, by their expected gain.

The cost model. A step has R rows, plus k draft tokens with acceptance probabilities p_1..p_k. The
target's forward pass takes T(rows), and drafting has taken D. The step is expected to make

    rate = (R + p_1 + ... + p_k) / (T(R + k) + D)      tokens a second.

Adding m more draft tokens, which take d to draft, raises that rate if each has a probability above

    break_even = MARGIN * rate * (T(R + k + m) - T(R + k) + d) / m.

Verification is the backend's: see `Entry` in engine/step.py.
"""

import time
from collections.abc import Mapping
from weakref import WeakKeyDictionary

from warmline.engine.sequence import Sequence
from warmline.spec_decode.drafter import Draft, Drafter
from warmline.spec_decode.estimates import AcceptanceRate, ForwardTime

MAX_DRAFT_TOKENS = 15
MARGIN = 1.1  # so that noise in the estimates does not turn a small gain into a loss
MAX_BREAK_EVEN = 0.9  # above this, as in a large batch, no drafter is asked
PROBING_SHARE = 0.01  # of the time, spent finding out whether a poor drafter has become good
INITIAL_PROBES = 8  # so that one early rejection does not rule a drafter out
EXPECTED_TOKENS = 64  # a reply is assumed to go on for this many, plus as many as it has so far


class Speculator:
    def __init__(self, drafters: list[Drafter], fixed_length: int | None) -> None:
        """`drafters` come cheapest first. With a `fixed_length`, the cost model is not used."""
        self._drafters, self._fixed_length = drafters, fixed_length
        self.max_draft_tokens = (fixed_length or MAX_DRAFT_TOKENS) if drafters else 0
        self._forward = ForwardTime()
        self._probing_seconds = INITIAL_PROBES * sum(d.extend_seconds(1) for d in drafters)
        # A drafter's rate over all sequences is the prior of its rate on each one.
        self._global_rates = {d: AcceptanceRate(d.prior, memory=100) for d in drafters}
        self._rates = WeakKeyDictionary[Sequence, dict[Drafter, AcceptanceRate]]()
        self._proposed: dict[Sequence, list[Draft]] = {}  # in this step, by every drafter

    def propose(
        self, room: Mapping[Sequence, int], rows: int, spare: int
    ) -> dict[Sequence, list[int]]:
        self._proposed = {}
        if not self._fixed_length and self._break_even(rows, [], 1, 0) > MAX_BREAK_EVEN:
            return {}
        best: dict[Sequence, Draft] = {}
        for drafter in self._drafters:
            drafts = [Draft(s, drafter, self._rate(s, drafter), n) for s, n in room.items() if n]
            # A cheaper drafter's draft stands, if its first token is as likely to be accepted.
            drafts = [
                d for d in drafts if _first_prob(best.get(d.sequence)) < d.next_acceptance_prob
            ]
            self._draft(drafter, drafts, rows)
            for draft in (draft for draft in drafts if draft.tokens):
                self._proposed.setdefault(draft.sequence, []).append(draft)
                if _expected_accepted(draft) > _expected_accepted(best.get(draft.sequence)):
                    best[draft.sequence] = draft
        return self._choose_to_verify(list(best.values()), rows, spare)

    def record_tokens(self, sequence: Sequence, tokens: list[int]) -> None:
        """Drafts that were not sent for verification are compared with `tokens` too."""
        for draft in self._proposed.pop(sequence, ()):
            for ours, confidence, token in zip(
                draft.tokens, draft.confidences, tokens, strict=False
            ):
                draft.acceptance_rate.record(confidence, ours == token)
                self._global_rates[draft.drafter].record(confidence, ours == token)
                if ours != token:
                    break

    def record_step(self, rows: int, rounds: int, seconds: float) -> None:
        self._forward.record(rows, seconds / rounds)
        self._probing_seconds = min(self._probing_seconds + PROBING_SHARE * seconds, 1)

    def _draft(self, drafter: Drafter, drafts: list[Draft], rows: int) -> None:
        if self._fixed_length or not drafter.extend_seconds(1):
            while drafts := [draft for draft in drafts if draft.room]:
                drafter.extend(drafts)
            return
        probs: list[float] = []
        active, spent = drafts, 0.0
        while active := self._choose_to_extend(active, rows, probs, spent):
            spent += drafter.extend_seconds(len(active))
            drafter.extend(active)
            probs = [prob for draft in drafts for prob in draft.acceptance_probs]
        if drafts and not probs:
            self._probe(min(drafts, key=lambda draft: drafter.prefill_seconds(draft.sequence)))

    def _choose_to_extend(
        self, drafts: list[Draft], rows: int, probs: list[float], spent: float
    ) -> list[Draft]:
        """Those whose expected saving exceeds their share of the draft model's forward pass."""
        ranked = sorted((d for d in drafts if d.room), key=lambda d: -d.next_acceptance_prob)
        while ranked:
            weakest, count = ranked[-1], len(ranked)
            drafting = weakest.drafter.extend_seconds(count)
            surplus = weakest.next_acceptance_prob - self._break_even(
                rows, probs, count, spent, drafting
            )
            saving = surplus * self._forward.seconds(rows) / rows
            if saving > 0 and (weakest.tokens or self._repays_prefill(weakest, saving)):
                break
            ranked.pop()
        return ranked

    def _repays_prefill(self, draft: Draft, seconds_saved_per_token: float) -> bool:
        """Whether the rest of the reply should save more than the draft model's prefill costs."""
        sequence, length = draft.sequence, len(draft.sequence.tokens)
        generated = length - sequence.settings.prompt_length
        to_come = min(sequence.max_length - length, EXPECTED_TOKENS + generated)
        return draft.drafter.prefill_seconds(sequence) < seconds_saved_per_token * to_come

    def _probe(self, draft: Draft) -> None:
        """Drafts one token at a loss, to keep the acceptance rate up to date."""
        drafter = draft.drafter
        seconds = drafter.extend_seconds(1) + drafter.prefill_seconds(draft.sequence)
        if draft.room and seconds < self._probing_seconds:
            started = time.monotonic()
            drafter.extend([draft])
            self._probing_seconds -= time.monotonic() - started

    def _choose_to_verify(
        self, drafts: list[Draft], rows: int, spare: int
    ) -> dict[Sequence, list[int]]:
        """The likeliest draft tokens of all sequences, for as long as each pays for its row."""
        tokens = [(prob, i, d) for d in drafts for i, prob in enumerate(d.acceptance_probs)]
        tokens.sort(key=lambda token: (-token[0], token[1]))
        chosen: dict[Sequence, list[int]] = {}
        probs: list[float] = []
        for prob, index, draft in tokens[:spare]:
            if not self._fixed_length and prob <= self._break_even(rows, probs, 1, 0):
                break
            chosen[draft.sequence] = draft.tokens[: index + 1]
            probs.append(prob)
        return chosen

    def _break_even(
        self, rows: int, probs: list[float], more: int, spent: float, drafting: float = 0
    ) -> float:
        """The formula above. The arguments are R, p_1..p_k, m, D and d."""
        before, after = (self._forward.seconds(rows + len(probs) + n) for n in (0, more))
        rate = (rows + sum(probs)) / (before + spent) if before else 0
        return MARGIN * rate * (after - before + drafting) / more

    def _rate(self, sequence: Sequence, drafter: Drafter) -> AcceptanceRate:
        if sequence not in self._rates:
            self._rates[sequence] = {
                d: AcceptanceRate(rate.estimate, memory=24)
                for d, rate in self._global_rates.items()
            }
        return self._rates[sequence][drafter]


def _first_prob(draft: Draft | None) -> float:
    return draft.acceptance_probs[0] if draft else 0


def _expected_accepted(draft: Draft | None) -> float:
    return sum(draft.acceptance_probs) if draft else -1
