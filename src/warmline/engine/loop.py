"""The engine's one loop, and the only writer of the scheduler's state."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from itertools import count
from queue import SimpleQueue
from typing import TypeVar

from warmline.engine.encoder import ImageEncoder
from warmline.engine.proposer import Proposer
from warmline.engine.request import Choice, Listener, Request
from warmline.engine.scheduler import Schedule, Scheduler
from warmline.engine.sequence import Sequence
from warmline.engine.step import Backend, Entry, Outcome, Step
from warmline.errors import EngineError, InputError
from warmline.lora.adapter import about_adapter
from warmline.system.fair_lock import FairLock
from warmline.system.job_thread import settle

logger = logging.getLogger("warmline")

T = TypeVar("T")

LOAD_SECONDS = 0.1  # the longest that reading blocks from disk holds up decoding, in one step


class Engine:
    """Runs on a thread of its own. Other threads reach it through its public methods."""

    def __init__(
        self,
        backend: Backend,
        scheduler: Scheduler,
        proposer: Proposer,
        cores: FairLock,
        encoder: ImageEncoder,
    ) -> None:
        """Engines that are given the same `cores` take turns, a step each."""
        self.backend = backend
        self.scheduler = scheduler
        self.encoder = encoder
        self._proposer, self._cores = proposer, cores
        self._listeners: dict[Request, Listener] = {}
        self._choices: dict[Sequence, Choice] = {}  # the unfinished ones
        self._submissions = count()
        self._inbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._closing = threading.RLock()  # so that no request is queued behind the close command
        self._closed = False
        self._can_recover = True
        scheduler.lora_slots.on_loaded = lambda: self._send(lambda: None)  # which wakes the loop
        self._thread = threading.Thread(target=self._run, name="warmline-engine", daemon=True)
        self._thread.start()

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive() and self._can_recover

    def submit(self, requests: list[Request], listener: Listener) -> None:
        self._send_unless_closed(lambda: self._add(requests, listener))

    def call(self, function: Callable[[], T]) -> T:
        """Runs it between steps, where it may change the scheduler's state."""
        result: Future[T] = Future()
        self._send_unless_closed(lambda: settle(result, function))
        return result.result()

    def abort(self, requests: list[Request]) -> None:
        """Their listener hears no more. Requests that have ended are passed over."""
        self._send(lambda: self._drop(requests))

    def fail_all(self, error: Exception) -> None:
        self._send(lambda: self._fail(self._listeners, error))

    def close(self) -> None:
        with self._closing:
            self._closed = True
            self._send(None)
        if threading.current_thread() is not self._thread:  # a finalizer may run on that thread
            self._thread.join()

    def _send_unless_closed(self, command: Callable[[], None]) -> None:
        with self._closing:
            if self._closed:
                raise InputError("this model has been closed")
            self._send(command)

    def _send(self, command: Callable[[], None] | None) -> None:
        self._inbox.put(command)
        self.backend.interrupt()

    def _run(self) -> None:
        is_stalled = False  # only a command can change that
        while True:
            while is_stalled or not (self._choices and self._inbox.empty()):
                command = self._inbox.get()
                if command is None:
                    self._fail(self._listeners, EngineError("the model was closed in mid-request"))
                    self.scheduler.lora_slots.close()
                    self.encoder.close()
                    return
                command()
                is_stalled = False
            is_stalled = not self._step()

    def _step(self) -> bool:
        """Schedule, draft, run, commit, emit. False if nothing can run until an adapter loads."""
        at_risk: Iterable[Request] = self._listeners
        try:
            self._recover()
            self.scheduler.admit()
            has_failed = self.scheduler.lora_slots.is_wanted and self._fail_unreadable()
            if not self.scheduler.running:
                return has_failed
            self._load_prefixes()
            self._encode_images()
            schedule = self.scheduler.schedule(
                self._proposer.max_draft_tokens, self._cores.is_taken
            )
            if not schedule.rows:  # they wait for images, or loading has preempted them all
                return True
            entries, step = self.scheduler.make_step(schedule, self._propose(schedule))
            at_risk = dict.fromkeys(self._choices[sequence].request for sequence in schedule.rows)
            with self._cores:
                started = time.monotonic()
                self.backend.submit(step)
                outcomes = self.backend.result()
            self._record_time(step, outcomes, time.monotonic() - started)
            self._commit(schedule, entries, outcomes, started)
            for request in at_risk:
                self._emit(request)
        except Exception as cause:
            logger.exception("a step failed")
            reason = cause if isinstance(cause, EngineError) else repr(cause)
            error = EngineError(f"a step failed: {reason}")
            error.__cause__ = cause
            self._fail(at_risk, error)
            if self._can_recover:
                with suppress(Exception):  # the next step tries again, and reports it
                    self._recover()
        return True

    def _load_prefixes(self) -> None:
        running = list(self.scheduler.running)
        is_decoding = any(sequence.is_decoding for sequence in running)
        deadline = time.monotonic() + LOAD_SECONDS if is_decoding else math.inf
        for sequence in running:
            if not self.scheduler.kv_cache.load_prefix(sequence, deadline):
                self.scheduler.preempt(sequence)

    def _encode_images(self) -> None:
        for sequence, cause in self.encoder.supply(self.scheduler.running).items():
            error = cause
            if not isinstance(cause, InputError | EngineError):
                error = EngineError(f"an image could not be encoded: {cause}")
                error.__cause__ = cause
            if sequence in self._choices:
                self._fail([self._choices[sequence].request], error)
        self._recover()

    def _propose(self, schedule: Schedule) -> dict[Sequence, list[int]]:
        if not schedule.draft_room:
            return {}
        rows = sum(schedule.rows.values())
        return self._proposer.propose(schedule.draft_room, rows, schedule.spare_rows)

    def _record_time(self, step: Step, outcomes: list[Outcome], seconds: float) -> None:
        rows = int((step.ends - step.starts).sum())
        if step.rounds == 1:
            self.scheduler.record_forward_pass(rows, seconds)
            self._proposer.record_step(rows, 1, seconds)
        elif rows == len(outcomes) and (rounds := max(len(o.tokens) for o in outcomes)):
            mean_rows = sum(len(outcome.tokens) for outcome in outcomes) // rounds
            self._proposer.record_step(mean_rows, rounds, seconds)

    def _recover(self) -> None:
        if self.backend.is_lost:
            self.scheduler.reset_kv_cache()
            self.encoder.reset()
            try:
                self.scheduler.lora_slots.mark_failed(self.backend.restart())
            finally:
                self._can_recover = not self.backend.is_lost

    def _fail_unreadable(self) -> bool:
        """Fails the requests whose adapter could not be read, and says if there were any."""
        waiting = len(self.scheduler.waiting)
        for sequence in self.scheduler.next_in_line():
            cause = sequence.lora_slot.failure if sequence.lora_slot else None
            if cause and sequence.adapter and sequence in self._choices:
                error = about_adapter(sequence.adapter.name, cause)
                self._fail([self._choices[sequence].request], error)
        return len(self.scheduler.waiting) < waiting

    def _commit(
        self, schedule: Schedule, entries: list[Entry], outcomes: list[Outcome], started: float
    ) -> None:
        for (sequence, rows), entry, outcome in zip(
            schedule.rows.items(), entries, outcomes, strict=True
        ):
            choice = self._choices.get(sequence)
            if choice is None:  # another choice of its request has just failed
                continue
            if outcome.failed:
                self._fail([choice.request], EngineError("the model's logits were not finite"))
                continue
            metrics = choice.request.metrics
            metrics.first_scheduled_time = metrics.first_scheduled_time or started
            if outcome.tokens:
                metrics.first_token_time = metrics.first_token_time or time.monotonic()
            try:
                kept = choice.accept(rows, outcome)
            except InputError as error:  # its grammar has passed a limit
                self._fail([choice.request], error)
                continue
            if entry.drafts:
                metrics.num_draft_tokens += entry.drafts
                metrics.num_accepted_tokens += entry.accepted(kept)
            self._proposer.record_tokens(sequence, kept)
            self.scheduler.commit(sequence, rows, kept)
            if choice.finish_reason:
                for store in choice.request.options.hidden_states:
                    states = self.backend.read_store(store, sequence.blocks)
                    choice.request.hidden_states[store] = states[: sequence.computed]
                self._retire(sequence)

    def _emit(self, request: Request) -> None:
        if request in self._listeners and (output := request.take_output()):
            self._listeners[request](output)
            if output.finished:
                del self._listeners[request]

    def _add(self, requests: list[Request], listener: Listener) -> None:
        submission = next(self._submissions)
        for request in requests:
            self._listeners[request] = listener
            for choice in request.choices:
                choice.sequence.submission = submission
                self._choices[choice.sequence] = choice
                self.scheduler.add(choice.sequence)

    def _fail(self, requests: Iterable[Request], error: Exception) -> None:
        listeners = {r: self._listeners[r] for r in requests if r in self._listeners}
        self._drop(listeners)
        for listener in listeners.values():
            listener(error)

    def _drop(self, requests: Iterable[Request]) -> None:
        for request in requests:
            self._listeners.pop(request, None)
            for choice in request.choices:
                self._retire(choice.sequence)

    def _retire(self, sequence: Sequence) -> None:
        if self._choices.pop(sequence, None):
            self.scheduler.remove(sequence)
