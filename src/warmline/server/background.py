"""Responses that go on being generated with no client connected.

Their state is in the store, so any process that shares it can read or cancel one. The process that
runs one touches its transcript regularly, and stops on finding that someone else has changed it.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass, field, replace

from warmline.errors import ConflictError, InputError, StorageError
from warmline.server.failures import Failure, refuse
from warmline.server.wire import Json
from warmline.storage.sessions import Sessions
from warmline.storage.transcripts import Transcript

MAX_RUNNING = 256  # for each user
HEARTBEAT_SECONDS = 5.0
ABANDONED_SECONDS = 120.0  # without a heartbeat, after which its process is taken to have died
REPLAY_SECONDS = 600  # that a finished stream can still be resumed

_STOPPED = Failure(503, "the server stopped before this response was finished")


@dataclass
class _EventLog:
    events: list[Json] = field(default_factory=list)
    is_closed: bool = False
    changed: asyncio.Event = field(default_factory=asyncio.Event)

    def notify(self) -> None:
        self.changed.set()
        self.changed.clear()


class BackgroundResponses:
    def __init__(self, sessions: Sessions) -> None:
        self._sessions, self._transcripts = sessions, sessions.transcripts
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._logs: dict[str, _EventLog] = {}  # of the streamed ones
        self._running = Counter[str]()  # by user

    def check_room(self, user: str) -> None:
        if self._running[user] >= MAX_RUNNING:
            message = f"{MAX_RUNNING} background responses are running; try again shortly"
            raise Failure(429, message, "queue_full")

    def start(
        self,
        pending: Transcript,
        events: AsyncGenerator[Json, None],
        failed: Callable[[Failure], Json],
        is_streamed: bool,
        on_end: Callable[[], None],
    ) -> None:
        """`events` stores the finished response. `failed` gives the last event if it does not."""
        log = _EventLog()
        if is_streamed:
            self._logs[pending.id] = log
        task = self._tasks[pending.id] = asyncio.create_task(
            self._run(pending, events, failed, log)
        )
        heartbeat = asyncio.create_task(self._beat(pending))
        self._running[pending.user] += 1

        def finish(_: object) -> None:
            heartbeat.cancel()
            on_end()
            del self._tasks[pending.id]
            self._running[pending.user] -= 1
            log.is_closed = True
            log.notify()
            task.get_loop().call_later(REPLAY_SECONDS, self._logs.pop, pending.id, None)

        task.add_done_callback(finish)

    def follow(self, id: str, after: int = -1) -> AsyncGenerator[Json, None]:
        """Its events with a sequence number above `after`, as they come."""
        if (log := self._logs.get(id)) is None:
            raise refuse(
                "stream",
                "only a response made with background and stream can be streamed again, until "
                f"{REPLAY_SECONDS} seconds after its end",
            )
        return _follow(log, after + 1)

    def response_of(self, transcript: Transcript) -> Json:
        response = transcript.response or {}
        if (
            response["status"] == "in_progress"
            and self._transcripts.idle_seconds(transcript) > ABANDONED_SECONDS
        ):
            error = {"code": "server_error", "message": _STOPPED.message}
            return response | {"status": "failed", "error": error}
        return response

    def cancel(self, transcript: Transcript) -> Json:
        """Gives the response, which is unchanged if it had already ended."""
        id, response = transcript.id, self.response_of(transcript)
        if not response.get("background"):
            raise InputError(
                "only a background response can be cancelled; to stop another, hang up"
            )
        if response["status"] == "in_progress":
            with suppress(ConflictError):  # it has just ended
                cancelled = response | {"status": "cancelled"}
                self._transcripts.save(replace(transcript, response=cancelled))
            self.stop(id)
        return self.response_of(self._transcripts.of(transcript.user).get(id, "response"))

    def stop(self, id: str) -> None:
        """If this process runs it, without waiting for a heartbeat. Any thread may call this."""
        if task := self._tasks.get(id):
            task.get_loop().call_soon_threadsafe(task.cancel)

    async def _run(
        self,
        pending: Transcript,
        events: AsyncGenerator[Json, None],
        failed: Callable[[Failure], Json],
        log: _EventLog,
    ) -> None:
        try:
            async with aclosing(events):
                async for event in events:
                    log.events.append(event)
                    log.notify()
        except (Exception, asyncio.CancelledError) as error:
            event = failed(Failure.of(error) if isinstance(error, Exception) else _STOPPED)
            # A conflict means that it was cancelled or deleted, which stands.
            with suppress(ConflictError, StorageError):
                stored = replace(pending, response=event["response"])
                await asyncio.to_thread(self._sessions.save_turn, stored)
                log.events.append(event)

    async def _beat(self, pending: Transcript) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            with suppress(StorageError):
                if not await asyncio.to_thread(self._transcripts.touch, pending):
                    break
        # The change may be its own final save, whose last event must get out first.
        await asyncio.sleep(HEARTBEAT_SECONDS)
        self.stop(pending.id)


async def _follow(log: _EventLog, index: int) -> AsyncGenerator[Json, None]:
    while index < len(log.events) or not log.is_closed:
        if index < len(log.events):
            yield log.events[index]
            index += 1
        else:
            await log.changed.wait()
