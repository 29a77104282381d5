"""Decides what each step computes.

There are no phases: a step spends a budget of rows closing the gap between each sequence's
`computed` cursor and its length, so pieces of prompts and decoding rows share a batch.
"""

import math
import time
from collections import deque
from dataclasses import dataclass
from itertools import islice

from warmline.engine.adapter_pool import AdapterPool
from warmline.engine.blocks import BlockPool
from warmline.engine.disk_tier import DiskTier
from warmline.engine.sequence import Sequence
from warmline.engine.speculator import Speculator
from warmline.engine.step import BLOCK_TOKENS, Entry, Outcome, Step
from warmline.options import Options

# Adaptive steps run rounds for this long: soon enough to look like a stream, and long enough that
# the time between steps is lost in it.
ROUNDS_SECONDS = 0.05
MAX_ADAPTIVE_ROUNDS = 32
# How long prompts may hold up a stream, unless that means fewer rows than kernels run well on.
PAUSE_SECONDS = 0.25
MIN_PROMPT_ROWS = 32
RESTORE_SECONDS = 0.1  # a step, reading blocks from disk while others are decoding


@dataclass(frozen=True, slots=True)
class Plan:
    rows: dict[Sequence, int]  # in the order of the step's entries, drafts aside
    entries: list[Entry]
    step: Step


class Scheduler:
    def __init__(
        self,
        pool: BlockPool,
        disk: DiskTier,
        adapters: AdapterPool,
        speculator: Speculator,
        options: Options,
    ) -> None:
        self.pool, self.adapters = pool, adapters
        self._disk, self._speculator = disk, speculator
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
        if self._options.enable_prefix_caching:
            self._disk.keep(sequence.keys(), sequence.owner, is_new=False)  # marks them as used
        self._release(sequence)
        if sequence.adapter:
            self.adapters.release(sequence.adapter, sequence.seat)

    def next_in_line(self) -> list[Sequence]:
        """The waiting sequences that a step considers."""
        return list(islice(self.waiting, 2 * self._options.max_num_seqs))

    def plan(self) -> Plan | None:
        """None if nothing can run until an adapter has been read."""
        self._seat_adapters()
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
        entries = [
            s.entry(count, self._reserve_ahead(s, rounds + len(drafts.get(s, ()))), drafts.get(s))
            for s, count in rows.items()
        ]
        seconds = math.inf if self._options.num_scheduler_steps else ROUNDS_SECONDS
        return Plan(rows, entries, Step.of(entries, rounds, seconds))

    def commit(self, sequence: Sequence, rows: int, tokens: list[int]) -> None:
        """Records computed rows, and those of the tokens sampled after them that were kept."""
        self._speculator.judge(sequence, tokens)
        full_before = sequence.computed // BLOCK_TOKENS
        sequence.tokens.extend(tokens)
        sequence.computed += rows + max(0, len(tokens) - 1)
        if self._options.enable_prefix_caching:
            filled = sequence.keys(full_before)
            for index, key in enumerate(filled, full_before):
                self.pool.publish(sequence.blocks[index], key)
            self._disk.keep(filled, sequence.owner, is_new=True)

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

    def _propose(self, rows: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        """Drafts take only rows and blocks that are to spare."""
        most, taken = self._speculator.most, sum(rows.values())
        spare = self._options.max_num_batched_tokens - taken
        if not (most and spare):
            return {}
        room = {s: self._reserve_ahead(s, most + 1) - 1 for s in rows if s.is_decoding}
        return self._speculator.propose(room, taken, spare) if room else {}

    def _make_room(self) -> bool:
        """Gives running sequences blocks for their tokens. False if the newest had to give way."""
        undisturbed = True
        for sequence in self.running:  # which loses only entries that are still ahead
            while not self._grow(sequence, len(sequence.tokens)):
                undisturbed = False
                newest = self.running.pop()
                newest.preemptions += 1
                self._release(newest)
                self.waiting.appendleft(newest)
                if newest is sequence:
                    break
        return undisturbed or not self.running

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
            cached_before = sequence.cached_tokens
            self._reuse_blocks(sequence)
            if not self._grow(sequence, len(sequence.tokens)):
                sequence.cached_tokens = cached_before
                self._release(sequence)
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
        readers = [sequence for sequence in readers if self._restore_blocks(sequence, deadline)]
        kept = budget // 4
        underway: set[bytes] = set()
        for sequence in sorted(readers, key=lambda sequence: sequence.pending):
            if sequence is readers[0]:
                kept = 0
            key = sequence.next_reusable_key if self._options.enable_prefix_caching else None
            if key in underway or budget <= kept:
                continue  # in the first case, it will find that block in the cache next step
            if key:
                underway.add(key)
            rows[sequence] = min(sequence.pending, budget - kept)
            budget -= rows[sequence]
        return rows

    def _reuse_blocks(self, sequence: Sequence) -> None:
        """Moves the cursor over blocks that are in memory."""
        while (key := sequence.next_reusable_key) and (block := self.pool.share(key)) is not None:
            index = sequence.computed // BLOCK_TOKENS
            if index < len(sequence.blocks):
                self.pool.release([sequence.blocks[index]])
                sequence.blocks[index] = block
            else:
                sequence.blocks.append(block)
            sequence.skip_block()

    def _restore_blocks(self, sequence: Sequence, deadline: float) -> bool:
        """Does the same for blocks on disk. False if time ran out, and there may be more."""
        while True:
            self._reuse_blocks(sequence)
            key = sequence.next_reusable_key
            block = sequence.blocks[sequence.computed // BLOCK_TOKENS]
            if not (key and self._disk.restore(key, block)):
                return True
            self.pool.publish(block, key)
            sequence.skip_block()
            if time.monotonic() > deadline:
                return False

    def _reserve_ahead(self, sequence: Sequence, rounds: int) -> int:
        """How many tokens it may sample. Later rounds use only blocks that are to spare."""
        length = len(sequence.tokens)
        limit = min(rounds, sequence.max_length - length)
        spare = (len(sequence.blocks) + self.pool.available) * BLOCK_TOKENS
        self._grow(sequence, min(length + limit - 1, spare))
        return min(limit, len(sequence.blocks) * BLOCK_TOKENS - length + 1)

    def _grow(self, sequence: Sequence, positions: int) -> bool:
        missing = math.ceil(positions / BLOCK_TOKENS) - len(sequence.blocks)
        if missing > self.pool.available:
            return False
        sequence.blocks.extend(self.pool.allocate() for _ in range(missing))
        return True

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        del sequence.blocks[:]
        sequence.computed = 0
