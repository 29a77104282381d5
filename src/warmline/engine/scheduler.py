"""Decides what each step computes.

There are no phases: a step spends a budget of rows closing the gap between each sequence's
`computed` cursor and its length, so pieces of prompts and decoding rows share a batch.
"""

import math
import time
from collections import deque
from dataclasses import dataclass
from itertools import islice

from warmline.engine.kv_cache.manager import Cache
from warmline.engine.lora_slots import LoRASlots
from warmline.engine.sequence import Sequence
from warmline.engine.step import BLOCK_TOKENS, Entry, Outcome, Step
from warmline.runtime.options import Options
from warmline.spec_decode.speculator import Speculator

# Adaptive steps run rounds for this long: soon enough to look like a stream, and long enough that
# the time between steps is lost in it.
ROUNDS_SECONDS = 0.05
MAX_ADAPTIVE_ROUNDS = 32
# How long prompts may hold up a stream, unless that means fewer rows than kernels run well on.
PAUSE_SECONDS = 0.25
MIN_PROMPT_ROWS = 12
RESTORE_SECONDS = 0.1  # a step, reading blocks from disk while others are decoding


@dataclass(frozen=True, slots=True)
class Plan:
    rows: dict[Sequence, int]  # in the order of the step's entries, drafts aside
    entries: list[Entry]
    step: Step


class Scheduler:
    def __init__(
        self,
        cache: Cache,
        adapters: LoRASlots,
        speculator: Speculator,
        options: Options,
    ) -> None:
        self.cache, self.adapters, self._speculator = cache, adapters, speculator
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self._options = options
        self._seconds_a_row = math.inf

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)
        if sequence.adapter:
            self.adapters.want(sequence.adapter)

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self.cache.retire(sequence)
        if sequence.adapter:
            self.adapters.release(sequence.adapter, sequence.seat)

    def forget_cache(self) -> None:
        """After the backend has lost it. What was running is computed again."""
        for sequence in self.running[::-1]:
            self._preempt(sequence)
        self.cache.forget()

    def next_in_line(self) -> list[Sequence]:
        """The waiting sequences that a step considers."""
        return list(islice(self.waiting, 2 * self._options.max_num_seqs))

    def plan(self) -> Plan | None:
        """None if nothing can run until an adapter has been read."""
        self._seat_adapters()
        rows: dict[Sequence, int] = {}
        while not rows:  # more than once only if the cache failed a sequence
            if self._make_room():
                self._admit()
            if not self.running:
                return None
            rows = self._share_rows()
        drafts = self._propose(rows)
        # A first token is sent at once, and the rest of a prompt is not kept waiting.
        rounds = self._options.num_scheduler_steps or (1 if drafts else MAX_ADAPTIVE_ROUNDS)
        # A grammar needs Python after each token.
        if not all(s.is_decoding and s in rows and not s.mask for s in self.running):
            rounds = 1
        entries = [self._entry(s, count, rounds, drafts.get(s, [])) for s, count in rows.items()]
        seconds = math.inf if self._options.num_scheduler_steps else ROUNDS_SECONDS
        return Plan(rows, entries, Step.of(entries, rounds, seconds))

    def commit(self, sequence: Sequence, rows: int, tokens: list[int]) -> None:
        """Records computed rows, and those of the tokens sampled after them that were kept."""
        self._speculator.judge(sequence, tokens)
        full_before = sequence.computed // BLOCK_TOKENS
        sequence.tokens.extend(tokens)
        sequence.computed += rows + max(0, len(tokens) - 1)
        self.cache.commit(sequence, full_before)

    def observe(self, plan: Plan, outcomes: list[Outcome], seconds: float) -> None:
        rows = int((plan.step.ends - plan.step.starts).sum())
        if plan.step.rounds == 1:
            self._speculator.observe(rows, 1, seconds)
            if rows >= MIN_PROMPT_ROWS:
                self._seconds_a_row = seconds / rows
        elif rows == len(outcomes) and (rounds := max(len(o.tokens) for o in outcomes)):
            self._speculator.observe(
                sum(len(o.tokens) for o in outcomes) // rounds, rounds, seconds
            )

    def _entry(self, sequence: Sequence, rows: int, rounds: int, draft: list[int]) -> Entry:
        limit = (
            self._reserve_ahead(sequence, rounds + len(draft)) if rows == sequence.pending else 0
        )
        return sequence.entry(rows, limit, draft)

    def _propose(self, rows: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        """Drafts take only rows and blocks that are to spare."""
        most, taken = self._speculator.most, sum(rows.values())
        spare = self._options.max_num_batched_tokens - taken
        if not (most and spare):
            return {}
        room = {s: self._reserve_ahead(s, min(most, spare) + 1) - 1 for s in rows if s.is_decoding}
        return self._speculator.propose(room, taken, spare) if room else {}

    def _make_room(self) -> bool:
        """Gives running sequences blocks for their tokens. False if the newest had to give way."""
        undisturbed = True
        for sequence in self.running:  # which loses only entries that are still ahead
            while not self.cache.grow(sequence, len(sequence.tokens)):
                undisturbed, newest = False, self.running[-1]
                self._preempt(newest)
                if newest is sequence:
                    break
        return undisturbed or not self.running

    def _preempt(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        sequence.preemptions += 1
        self.cache.release(sequence)
        self.waiting.appendleft(sequence)

    def _seat_adapters(self) -> None:
        """In order. The first to find no seat lets a batch of others share those that are held.

        After that the line stops, so a seat comes free however popular the other adapters are.
        """
        first: Sequence | None = None
        for sequence in self.next_in_line():
            if sequence.seat or not sequence.adapter:
                continue
            if first and first.overtaken >= self._options.max_num_seqs:
                return
            sequence.seat = self.adapters.hold(sequence.adapter)
            if not sequence.seat:
                first = first or sequence
            elif first:
                first.overtaken += 1

    def _admit(self) -> None:
        """First come, first served, and only with room for the whole prompt."""
        for sequence in self.next_in_line():
            if len(self.running) == self._options.max_num_seqs:
                return
            if not sequence.has_weights:
                continue
            if not self.cache.admit(sequence):
                return
            self.waiting.remove(sequence)
            self.running.append(sequence)

    def _share_rows(self) -> dict[Sequence, int]:
        """Decoding rows first, then the shortest prompts, with a share kept for the oldest."""
        budget = self._options.max_num_batched_tokens
        rows = dict.fromkeys([s for s in self.running if s.is_decoding][:budget], 1)
        if any(sequence.is_streamed for sequence in rows):
            paced = max(len(rows) + MIN_PROMPT_ROWS, int(PAUSE_SECONDS / self._seconds_a_row))
            budget = min(budget, paced)
        budget -= len(rows)

        readers = [sequence for sequence in self.running if not sequence.is_decoding]
        deadline = time.monotonic() + RESTORE_SECONDS if rows else math.inf
        readers = [s for s in readers if self.cache.catch_up(s, deadline) and self._resume(s)]
        rows = {sequence: 1 for sequence in rows if self._resume(sequence)}
        kept = budget // 4
        underway: set[bytes] = set()
        for sequence in sorted(readers, key=lambda sequence: sequence.pending):
            if sequence is readers[0]:
                kept = 0
            key = self.cache.awaited_key(sequence)
            if key in underway or budget <= kept:
                continue  # in the first case, it will find that block in the cache later
            if key:
                underway.add(key)
            end = sequence.computed + min(sequence.pending, budget - kept)
            rows[sequence] = self.cache.reserve(sequence, end) - sequence.computed
            budget -= rows[sequence]
        return rows

    def _resume(self, sequence: Sequence) -> bool:
        if not (is_ready := self.cache.resume(sequence)):
            self._preempt(sequence)
        return is_ready

    def _reserve_ahead(self, sequence: Sequence, rounds: int) -> int:
        """How many tokens it may sample. Later rounds use only blocks that are to spare."""
        length = len(sequence.tokens)
        limit = min(rounds, sequence.max_length - length)
        return min(limit, self.cache.reserve(sequence, length + max(limit - 1, 0)) - length + 1)
