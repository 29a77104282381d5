"""Guesses with a draft model or a head, which run on the target's backend.

Its cache lies beside the target's, under the same block numbers. It is filled only when guesses
are wanted, from the tokens and from the hidden states that the target's blocks carry. So a drafter
costs nothing while it is not used, and needs nothing of the target after a cache hit.
"""

import math
import time
from array import array
from weakref import WeakKeyDictionary

from warmline.engine.sequence import Sequence
from warmline.engine.step import BLOCK_TOKENS, NO_ADAPTER, Backend, Entry, Outcome, Settings, Step
from warmline.spec_decode.draft_state import DraftStateBuffers
from warmline.spec_decode.drafter import Draft
from warmline.spec_decode.estimates import CostCurve, Grade
from warmline.spec_decode.loading import DraftNetwork

GRADES = 8  # of the drafter's own probability for its guess
READING_ROWS = 256  # between two of the target's steps, so that catching up holds no stream long


class ModelDrafter:
    def __init__(
        self, drafter: DraftNetwork, backend: Backend, rows: int, rings: DraftStateBuffers | None
    ) -> None:
        """`rows` fit in one of its steps. A recurrent one needs `rings`."""
        self._backend, self._rows, self._rings = backend, rows, rings
        self._programs = len(drafter.network.programs)
        self._has_memory = bool(drafter.network.programs[0].states)
        self._first_position = int(drafter.network.is_head)  # which has no hidden state before it
        self._most, self._positions = drafter.max_draft_tokens, drafter.positions
        self._cost = CostCurve()
        # How far it has read each sequence, since the preemption with that number.
        self._cursors: WeakKeyDictionary[Sequence, tuple[int, int]] = WeakKeyDictionary()
        self._key_of_block: dict[int, bytes] = {}  # of the full blocks that it has read

    def prior(self, grade: Grade) -> float:
        return 0.6 if grade is None else 0.15 + 0.8 * (grade + 0.5) / GRADES

    def seconds_a_guess(self, drafts: int) -> float:
        return self._cost.seconds(drafts)

    def seconds_behind(self, sequence: Sequence) -> float:
        return self._cost.seconds(
            len(sequence.tokens) - self._cursor(sequence)
        ) - self._cost.seconds(1)

    def extend(self, drafts: list[Draft]) -> None:
        made, allowance = len(drafts[0].tokens), max(READING_ROWS, len(drafts))
        due = [
            d
            for d in drafts
            if made < min(self._most, self._positions + 1 - len(d.sequence.tokens))
            and self._finds_room(d.sequence)
        ]
        while due and allowance:
            allowance -= self._step(due, made, min(allowance, self._rows))
            due = [draft for draft in due if len(draft.tokens) == made and draft.room]
        for draft in drafts:
            if len(draft.tokens) == made:  # past its limits, or with more to read in a later step
                draft.room = 0

    def _finds_room(self, sequence: Sequence) -> bool:
        if self._rings and not self._rings.has(sequence):
            self._cursors.pop(sequence, None)
        return not self._rings or self._rings.take(sequence)

    def _step(self, drafts: list[Draft], made: int, budget: int) -> int:
        """Returns how many rows it computed."""
        entries: dict[Draft, Entry] = {}
        rows = 0
        for draft in drafts:
            length = len(draft.sequence.tokens) + made
            start = length - 1 if made else self._cursor(draft.sequence)
            if rows < budget:
                entries[draft] = _entry(draft, start, min(length, start + budget - rows))
                if self._rings:
                    table = self._rings.table(draft.sequence)
                    entries[draft] = entries[draft]._replace(passing_blocks=table)
                rows += entries[draft].end - start
        outcomes = self._run(list(entries.values()), made)
        for (draft, entry), outcome in zip(entries.items(), outcomes, strict=True):
            # Only the first guess reads true tokens and hidden states.
            self._wrote(draft.sequence, entry.start, entry.end, is_true=not made)
            if outcome.tokens:
                confidence = math.exp(outcome.scores[0].logprobs[0])
                draft.add(outcome.tokens[0], min(int(confidence * GRADES), GRADES - 1))
            elif outcome.failed:
                draft.room = 0
        return rows

    def warm_up(self) -> None:
        """Reads a run of rows, then guesses with each program, on the target's first block."""
        settings, blocks = Settings(temperature=1, logprobs=0), array("i", [0] * 8)
        length = min(self._first_position + min(self._rows, BLOCK_TOKENS), self._positions)
        for _ in ("with page faults", "timed"):
            self._cost = CostCurve()
            tokens = array("i", [0] * length)
            first = Entry(tokens, blocks, self._first_position, length, 1, 0, settings, blocks)
            self._run([first], 0)
            for made in range(self._programs):
                end = length + made
                self._run(
                    [Entry(array("i", [0] * end), blocks, end - 1, end, 1, 0, settings, blocks)],
                    made,
                )

    def _run(self, entries: list[Entry], made: int) -> list[Outcome]:
        started = time.monotonic()
        self._backend.submit(Step.of(entries, program=min(made + 1, self._programs)))
        outcomes = self._backend.result()
        self._cost.record(sum(e.end - e.start for e in entries), time.monotonic() - started)
        return outcomes

    def _cursor(self, sequence: Sequence) -> int:
        last = len(sequence.tokens) - 1
        if not self._has_memory:
            return last
        preemptions, cursor = self._cursors.get(sequence, (-1, 0))
        if preemptions != sequence.preemptions:
            shared = 0
            while shared < last // BLOCK_TOKENS and self._key_of_block.get(
                sequence.blocks[shared]
            ) == sequence.key(shared):
                shared += 1
            cursor = max(shared * BLOCK_TOKENS, self._first_position)
            self._cursors[sequence] = (sequence.preemptions, cursor)
        return min(cursor, last)

    def _wrote(self, sequence: Sequence, start: int, end: int, is_true: bool) -> None:
        for index in range(start // BLOCK_TOKENS, math.ceil(end / BLOCK_TOKENS)):
            if is_true and (index + 1) * BLOCK_TOKENS <= end and not self._rings:
                self._key_of_block[sequence.blocks[index]] = sequence.key(index)
            else:
                self._key_of_block.pop(sequence.blocks[index], None)
        if is_true:
            self._cursors[sequence] = (sequence.preemptions, end)


def _entry(draft: Draft, start: int, end: int) -> Entry:
    """With the sequence's own settings and so its noise, which makes sampled guesses agree."""
    sequence = draft.sequence
    return sequence.entry(0, 1)._replace(
        tokens=sequence.tokens + array("i", draft.tokens),
        start=start,
        end=end,
        settings=sequence.settings._replace(logprobs=0, prompt_logprobs=-1),
        masks=b"" if draft.tokens else sequence.mask,
        adapter_slot=NO_ADAPTER,
    )
