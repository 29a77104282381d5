"""Drafts with a draft model or a head (EAGLE, Medusa, MTP), which run on the target's backend.

Its KV cache lies beside the target's, under the same block numbers. It is prefilled only when
drafts are wanted, from the tokens and from the hidden states that the target's blocks carry. So a
drafter costs nothing while it is not used, and needs nothing of the target after a cache hit.
"""

import math
import time
from array import array
from weakref import WeakKeyDictionary

from warmline.engine.sequence import Sequence
from warmline.engine.step import BLOCK_TOKENS, NO_ADAPTER, Backend, Entry, Outcome, Settings, Step
from warmline.program.ops import CacheGroup
from warmline.spec_decode.draft_state import DraftStateBuffers
from warmline.spec_decode.drafter import Draft
from warmline.spec_decode.estimates import Confidence, ForwardTime
from warmline.spec_decode.loading import DraftNetwork

CONFIDENCE_BUCKETS = 8  # of the drafter's own probability for its token
MAX_PREFILL_ROWS = 256  # between two of the target's steps, so that no stream stalls for long


class ModelDrafter:
    def __init__(
        self, drafter: DraftNetwork, backend: Backend, rows: int, buffers: DraftStateBuffers | None
    ) -> None:
        """`rows` fit in one of its steps. A recurrent draft model needs `buffers`."""
        self._backend, self._rows, self._buffers = backend, rows, buffers
        self._programs = len(drafter.network.programs)
        self._has_kv_cache = bool(drafter.network.programs[0].states)
        # A head reads the previous position's hidden state, which position 0 lacks.
        self._first_position = int(drafter.network.is_head)
        self._max_tokens, self._positions = drafter.max_draft_tokens, drafter.positions
        self._forward = ForwardTime()
        # For each sequence: its count of preemptions, and the tokens computed since the last.
        self._cursors: WeakKeyDictionary[Sequence, tuple[int, int]] = WeakKeyDictionary()
        self._hash_of_block: dict[int, bytes] = {}  # its own prefix cache, of the blocks it filled

    def prior(self, confidence: Confidence) -> float:
        return 0.6 if confidence is None else 0.15 + 0.8 * (confidence + 0.5) / CONFIDENCE_BUCKETS

    def extend_seconds(self, drafts: int) -> float:
        return self._forward.seconds(drafts)

    def prefill_seconds(self, sequence: Sequence) -> float:
        unseen = len(sequence.tokens) - self._cursor(sequence)
        return self._forward.seconds(unseen) - self._forward.seconds(1)

    def extend(self, drafts: list[Draft]) -> None:
        depth, budget = len(drafts[0].tokens), max(MAX_PREFILL_ROWS, len(drafts))
        due = [
            d
            for d in drafts
            if depth < min(self._max_tokens, self._positions + 1 - len(d.sequence.tokens))
            and self._take_buffer(d.sequence)
        ]
        while due and budget:
            budget -= self._step(due, depth, min(budget, self._rows))
            due = [draft for draft in due if len(draft.tokens) == depth and draft.room]
        for draft in drafts:
            if len(draft.tokens) == depth:  # past the drafter's limits, or still being prefilled
                draft.room = 0

    def warm_up(self) -> None:
        """Times a prefill, and a decode with each program, all in block 0."""
        settings, tables = Settings(temperature=1, logprobs=0), [[0] * 8 for _ in CacheGroup]
        length = min(self._first_position + min(self._rows, BLOCK_TOKENS), self._positions)

        def run(start: int, end: int, depth: int) -> None:
            self._run([Entry(array("i", [0] * end), tables, start, end, 1, 0, settings)], depth)

        for _ in ("with page faults", "timed"):
            self._forward = ForwardTime()
            run(self._first_position, length, 0)
            for depth in range(self._programs):
                run(length + depth - 1, length + depth, depth)

    def _take_buffer(self, sequence: Sequence) -> bool:
        if self._buffers and not self._buffers.has(sequence):
            self._cursors.pop(sequence, None)
        return not self._buffers or self._buffers.take(sequence)

    def _step(self, drafts: list[Draft], depth: int, budget: int) -> int:
        """One forward pass of up to `budget` rows. Returns how many it computed."""
        entries: dict[Draft, Entry] = {}
        rows = 0
        for draft in drafts:
            length = len(draft.sequence.tokens) + depth
            start = length - 1 if depth else self._cursor(draft.sequence)
            if rows < budget:
                entries[draft] = self._entry(draft, start, min(length, start + budget - rows))
                rows += entries[draft].end - start
        outcomes = self._run(list(entries.values()), depth)
        for (draft, entry), outcome in zip(entries.items(), outcomes, strict=True):
            self._record_rows(draft.sequence, entry.start, entry.end, are_drafts=depth > 0)
            if outcome.tokens:
                bucket = int(math.exp(outcome.scores[0].logprobs[0]) * CONFIDENCE_BUCKETS)
                draft.add(outcome.tokens[0], min(bucket, CONFIDENCE_BUCKETS - 1))
            elif outcome.failed:
                draft.room = 0
        return rows

    def _entry(self, draft: Draft, start: int, end: int) -> Entry:
        """With the target's seed and so its sampling noise, which makes sampled drafts agree."""
        sequence, tables = draft.sequence, list(draft.sequence.block_tables)
        if self._buffers:
            tables[CacheGroup.RECURRENT] = self._buffers.table(sequence)
        return sequence.entry(0, 1)._replace(
            tokens=sequence.tokens + array("i", draft.tokens),
            block_tables=tables,
            start=start,
            end=end,
            settings=sequence.settings._replace(logprobs=0, prompt_logprobs=-1),
            masks=b"" if draft.tokens else sequence.mask,
            adapter_slot=NO_ADAPTER,
        )

    def _run(self, entries: list[Entry], depth: int) -> list[Outcome]:
        started = time.monotonic()
        self._backend.submit(Step.of(entries, program=min(depth + 1, self._programs)))
        outcomes = self._backend.result()
        self._forward.record(sum(e.end - e.start for e in entries), time.monotonic() - started)
        return outcomes

    def _cursor(self, sequence: Sequence) -> int:
        """The first position that the drafter has yet to compute."""
        last = len(sequence.tokens) - 1
        if not self._has_kv_cache:
            return last
        preemptions, cursor = self._cursors.get(sequence, (-1, 0))
        if preemptions != sequence.preemptions:
            hits = 0
            while hits < last // BLOCK_TOKENS and self._has_filled(sequence, hits):
                hits += 1
            cursor = max(hits * BLOCK_TOKENS, self._first_position)
            self._cursors[sequence] = (sequence.preemptions, cursor)
        return min(cursor, last)

    def _has_filled(self, sequence: Sequence, index: int) -> bool:
        return self._hash_of_block.get(sequence.blocks[index]) == sequence.block_hash(index)

    def _record_rows(self, sequence: Sequence, start: int, end: int, are_drafts: bool) -> None:
        """State computed from draft tokens is provisional, so it is never reused."""
        for index in range(start // BLOCK_TOKENS, math.ceil(end / BLOCK_TOKENS)):
            if (index + 1) * BLOCK_TOKENS <= end and not (are_drafts or self._buffers):
                self._hash_of_block[sequence.blocks[index]] = sequence.block_hash(index)
            else:
                self._hash_of_block.pop(sequence.blocks[index], None)
        if not are_drafts:
            self._cursors[sequence] = (sequence.preemptions, end)
