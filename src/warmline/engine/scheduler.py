"""Continuous batching with chunked prefill: decides what each step computes.

There are no separate prefill and decode phases. A step has a budget of rows, a row being one token
to compute, and spends it on the gap between each sequence's `computed` cursor and its length.
Nothing here reads the disk or runs a model: the loop does both, between these calls.
"""

import math
from collections import Counter
from dataclasses import dataclass

from warmline.engine.kv_cache.manager import KVCacheManager
from warmline.engine.lora_slots import LoRASlots
from warmline.engine.sequence import Sequence
from warmline.engine.step import Entry, Step
from warmline.engine.waiting_queue import WaitingQueue

# Multi-step scheduling: by default a step decodes for this long. That is short enough to look like
# a stream, and long enough to hide Python's time between steps.
MULTI_STEP_SECONDS = 0.05
MAX_ADAPTIVE_ROUNDS = 32
# While a reply streams, prefill chunks are cut to take about this long...
PREFILL_CHUNK_SECONDS = 0.25
MIN_PREFILL_ROWS = 12  # ...but not to fewer rows than the GEMM kernels run well on


@dataclass(frozen=True)
class SchedulerConfig:
    max_num_seqs: int
    max_num_batched_tokens: int
    num_scheduler_steps: int | None  # rounds in a step; None to adapt them to MULTI_STEP_SECONDS
    chunks_prefill: bool = True  # False for an encoder, which reads a sequence in one step

    def most_rows(self, context_length: int) -> int:
        """In one step."""
        budget = self.max_num_batched_tokens
        return budget if self.chunks_prefill else max(budget, context_length + budget // 4)


@dataclass(frozen=True, slots=True)
class Schedule:
    rows: dict[Sequence, int]  # pending tokens to compute for each, in the step's order
    draft_room: dict[Sequence, int]  # draft tokens that each decoding sequence has blocks for
    spare_rows: int  # of the budget, for all the drafts together


class Scheduler:
    def __init__(
        self, kv_cache: KVCacheManager, lora_slots: LoRASlots, config: SchedulerConfig
    ) -> None:
        self.kv_cache, self.lora_slots, self._config = kv_cache, lora_slots, config
        self.waiting = WaitingQueue()
        self._waiting_with_slots: dict[Sequence, None] = {}  # that have pinned a LoRA slot
        self.running: list[Sequence] = []  # oldest first
        self._seconds_per_row = math.inf
        self._program = 0  # of the step being planned

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)
        if sequence.adapter:
            self.lora_slots.want(sequence.adapter)

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self._waiting_with_slots.pop(sequence, None)
        self.kv_cache.finish(sequence)
        if sequence.adapter:
            self.lora_slots.release(sequence.adapter, sequence.lora_slot)

    def preempt(self, sequence: Sequence) -> None:
        """By recomputation: it gives up its blocks, and later prefills what is no longer cached."""
        self.running.remove(sequence)
        sequence.preemptions += 1
        self.kv_cache.free(sequence)
        self.waiting.appendleft(sequence)
        if sequence.lora_slot:
            self._waiting_with_slots[sequence] = None

    def reset_kv_cache(self) -> None:
        """After the backend has lost its contents."""
        for sequence in self.running[::-1]:
            self.preempt(sequence)
        self.kv_cache.reset_prefix_cache()

    def next_in_line(self, count: int | None = None) -> list[Sequence]:
        """The waiting sequences that a step considers.

        One with a LoRA slot stays among them, since those that pass it may be waiting for its slot.
        """
        count = 2 * self._config.max_num_seqs if count is None else count
        first = self.waiting.first(count, self.running)
        return list(dict.fromkeys(first) | self._waiting_with_slots)

    def admit(self) -> None:
        """Decides who runs: in the queue's order, and only with blocks for the whole prompt."""
        if self.lora_slots.is_wanted:
            self._assign_lora_slots()
        if self._allocate_or_preempt() and self.running:
            return  # the pool is full
        places = self._config.max_num_seqs - len(self.running)
        # Only a sequence that waits for its adapter is ever passed over.
        for sequence in self.next_in_line(None if self.lora_slots.is_wanted else places):
            if len(self.running) == self._config.max_num_seqs:
                return
            if not sequence.is_adapter_ready:
                continue
            if not self.kv_cache.admit(sequence):
                return
            self.waiting.remove(sequence)
            self._waiting_with_slots.pop(sequence, None)
            self.running.append(sequence)

    def schedule(self, max_draft_tokens: int, shares_cores: bool = False) -> Schedule:
        """Shares out the step's rows: to decoding first, then prefill, and the rest to drafts."""
        budget = self._config.max_num_batched_tokens
        rows = dict.fromkeys([s for s in self.running if s.is_decoding][:budget], 1)
        # Another model that is running waits for this step as a stream does.
        if shares_cores or any(sequence.is_streamed for sequence in rows):
            paced = int(PREFILL_CHUNK_SECONDS / self._seconds_per_row)
            budget = min(budget, max(paced, len(rows) + MIN_PREFILL_ROWS))
        if self._config.chunks_prefill:
            unpaced = self._config.max_num_batched_tokens - budget
            rows |= self._chunk_prefills(budget - len(rows), unpaced)
        else:
            rows |= self._pack_whole(budget - len(rows))

        spare = max(0, self._config.max_num_batched_tokens - sum(rows.values()))
        drafts = min(max_draft_tokens, spare)
        room = {
            s: self._allocate_lookahead(s, drafts + 1) - 1 for s in rows if drafts and s.is_decoding
        }
        return Schedule(rows, room, spare)

    def make_step(
        self, schedule: Schedule, drafts: dict[Sequence, list[int]]
    ) -> tuple[list[Entry], Step]:
        fixed = self._config.num_scheduler_steps
        rounds = fixed or (1 if drafts else MAX_ADAPTIVE_ROUNDS)
        # One round if any is prefilling, so that neither its next chunk nor its first token waits;
        # or if any has a grammar, whose masks Python computes after each token.
        if not all(s.is_decoding and s in schedule.rows and not s.mask for s in self.running):
            rounds = 1
        entries = []
        for sequence, rows in schedule.rows.items():
            draft, samples = drafts.get(sequence, []), rows == sequence.pending
            limit = self._allocate_lookahead(sequence, rounds + len(draft)) if samples else 0
            entries.append(sequence.entry(rows, limit, draft))
        seconds = math.inf if fixed else MULTI_STEP_SECONDS
        return entries, Step.of(entries, rounds, seconds, self._program)

    def commit(self, sequence: Sequence, rows: int, tokens: list[int]) -> None:
        """Appends sampled tokens, and moves the cursor over `rows` and all but the last of them.

        Rejected draft tokens need no undoing: they lie beyond the cursor, and are overwritten.
        """
        computed_before = sequence.computed
        sequence.tokens.extend(tokens)
        sequence.computed += rows + max(0, len(tokens) - 1)
        self.kv_cache.commit(sequence, computed_before)

    def record_forward_pass(self, rows: int, seconds: float) -> None:
        if rows >= MIN_PREFILL_ROWS:
            self._seconds_per_row = seconds / rows

    def _chunk_prefills(self, budget: int, unpaced: int) -> dict[Sequence, int]:
        """Shortest first. A quarter of the budget is kept for the oldest, so that none starves.

        `unpaced` more rows would fit in the step, and are for an image that can't be cut.
        """
        prefills = [s for s in self.running if not (s.is_decoding or s.is_loading)]
        chunks: dict[Sequence, int] = {}
        for_oldest, being_computed = budget // 4, set[bytes]()
        for sequence in sorted(prefills, key=lambda sequence: sequence.pending):
            if sequence is prefills[0]:
                for_oldest = 0
            # Of sequences that share a prefix, one computes it. The others get cache hits later.
            needed = self.kv_cache.next_needed_hash(sequence)
            if needed in being_computed or budget <= for_oldest:
                continue
            if needed:
                being_computed.add(needed)
            end = sequence.computed + min(sequence.pending, budget - for_oldest)
            end = self._allocate_chunk(sequence, end, sequence.computed + budget + unpaced)
            if end > sequence.computed:
                chunks[sequence] = end - sequence.computed
                budget -= chunks[sequence]
        return chunks

    def _allocate_chunk(self, sequence: Sequence, end: int, furthest: int) -> int:
        """Its end: before any image that is still to be encoded, and not within a bidirectional."""
        for image in sequence.images_before(end):
            whole = image.end if image.is_bidirectional else 0
            if image.digest not in sequence.embeddings or whole > furthest:
                end = max(image.start, sequence.computed)
                break
            end = max(end, whole)
        end = self.kv_cache.allocate(sequence, end)
        for image in sequence.images_before(end):
            if image.is_bidirectional and end < image.end:  # there are too few blocks just now
                end = max(image.start, sequence.computed)
                if end == sequence.computed:
                    self.kv_cache.commit(sequence, end)  # which gives back those that it got
        return end

    def _pack_whole(self, budget: int) -> dict[Sequence, int]:
        """The oldest however long it is, then the shortest, which always get a quarter.

        A step runs one program, so sequences that need different ones take turns.
        """
        others = (s.program for s in self.running if s.program != self._program)
        self._program = next(others, self._program)
        ready = [sequence for sequence in self.running if sequence.program == self._program]
        packed = {oldest: oldest.pending for oldest in ready[:1]}
        room = max(budget - sum(packed.values()), budget // 4)
        for sequence in sorted(ready[1:], key=lambda sequence: sequence.pending):
            if (room := room - sequence.pending) < 0:
                break
            packed[sequence] = sequence.pending
        return packed

    def _allocate_or_preempt(self) -> bool:
        """Gives running sequences blocks for their tokens. True if it had to preempt any."""
        preempted = set[Sequence]()
        for sequence in list(self.running):
            while sequence not in preempted and not self.kv_cache.allocate_all(sequence):
                preempted.add(victim := self._newest_of_largest_submission())
                self.preempt(victim)
        return bool(preempted)

    def _newest_of_largest_submission(self) -> Sequence:
        shares = Counter(sequence.submission for sequence in self.running)
        users = Counter(sequence.user for sequence in self.running)
        return max(reversed(self.running), key=lambda s: (users[s.user], shares[s.submission]))

    def _assign_lora_slots(self) -> None:
        """In order. Sequences whose adapters have slots may overtake one that can't get a slot.

        After a batch of them the queue stops, so a slot comes free however popular the others are.
        """
        blocked: Sequence | None = None
        for sequence in self.next_in_line():
            if sequence.lora_slot or not sequence.adapter:
                continue
            if blocked and blocked.times_skipped >= self._config.max_num_seqs:
                return
            sequence.lora_slot = self.lora_slots.pin(sequence.adapter)
            if not sequence.lora_slot:
                blocked = blocked or sequence
                continue
            self._waiting_with_slots[sequence] = None
            if blocked:
                blocked.times_skipped += 1

    def _allocate_lookahead(self, sequence: Sequence, tokens: int) -> int:
        """How many of that many new tokens it may sample, in blocks that nobody else needs."""
        length = len(sequence.tokens)
        limit = min(tokens, sequence.max_length - length)
        return min(limit, self.kv_cache.allocate(sequence, length + max(limit - 1, 0)) - length + 1)
