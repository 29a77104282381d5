"""Keeps the engine full from a journal, and writes the answers in the input's order."""

import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import TextIO

from warmline.errors import EngineError, InputError
from warmline.system.progress import duration, progress_bar
from warmline.tools.batch.journal import Journal, Record
from warmline.tools.batch.rows import Row

MAX_FAILURES_SHOWN = 10


@dataclass(frozen=True)
class Answer:
    record: Record
    failure: InputError | EngineError | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    is_cut_off: bool = False


@dataclass
class Summary:
    rows: int
    resumed: int
    failed: int = 0
    cut_off: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    first_failure: tuple[int, InputError | EngineError] | None = None  # with its row's number
    started: float = field(default_factory=time.monotonic)

    def add(self, number: int, answer: Answer) -> None:
        self.prompt_tokens += answer.prompt_tokens
        self.cached_tokens += answer.cached_tokens
        self.generated_tokens += answer.generated_tokens
        self.cut_off += answer.is_cut_off
        if answer.failure:
            self.failed += 1
            if not self.first_failure or number < self.first_failure[0]:
                self.first_failure = (number, answer.failure)

    def __str__(self) -> str:
        counts = {
            "from an earlier run": self.resumed,
            "cut off at the length limit": self.cut_off,
            "failed": self.failed,
        }
        notes = "".join(f", {count:,} {what}" for what, count in counts.items() if count)
        return (
            f"{self.rows:,} rows in {duration(time.monotonic() - self.started)}{notes}. "
            f"{self.prompt_tokens:,} prompt tokens, {self.cached_tokens:,} of them cached; "
            f"{self.generated_tokens:,} generated."
        )


def journal_file(output: Path) -> Path:
    return output.with_name(f"{output.name}.resume")


@contextmanager
def open_journal(source: Path | None, output: Path | None, resume: bool) -> Iterator[Journal]:
    """It stays beside the output until every row has its answer."""
    if output is None:
        if resume:
            raise InputError("--resume needs the --output of the run to go on with")
        with closing(Journal(None)) as journal:
            yield journal
        return
    if source and output.exists() and source.exists() and output.samefile(source):
        raise InputError(f"{output} is the input; write the answers to another file")
    if output.is_dir() or not output.parent.is_dir():
        raise InputError(f"{output} must be a file in a folder that exists")
    file = journal_file(output)
    with closing(Journal(file)) as journal:
        if journal.has_answers() and not resume:
            raise InputError(
                f"an earlier run left {output} unfinished; go on with --resume, or delete {file}"
            )
        is_unfinished = True
        try:
            yield journal
            is_unfinished = False
        except KeyboardInterrupt:
            if journal.has_answers():
                print(f"{output} is unfinished; go on with --resume.", file=sys.stderr)
            raise
        finally:
            if not (is_unfinished and journal.has_begun):
                journal.close()
                file.unlink()


def is_finished(journal: Journal, output: Path | None) -> bool:
    """Whether a run that is to be resumed has already ended, and so removed its journal."""
    if journal.has_begun or not (output and output.exists()):
        return False
    with output.open(encoding="utf-8-sig", errors="replace", newline="") as lines:
        if output.suffix.lower() in (".csv", ".tsv"):
            # A line break is inside a cell if an odd number of quotation marks came before it.
            quotes = accumulate(line.count('"') for line in lines)
            written = sum(count % 2 == 0 for count in quotes) - 1
        else:
            written = sum(1 for _ in lines)
    if written == journal.row_count:
        print(f"{output} is finished; leave out --resume to start again.", file=sys.stderr)
    return written == journal.row_count


@contextmanager
def open_output(output: Path | None) -> Iterator[TextIO]:
    if output is None:
        yield sys.stdout
        return
    # Half a surrogate pair in a user's field must not end the run.
    with output.open("w", encoding="utf-8", errors="backslashreplace", newline="") as opened:
        yield opened


def run(
    journal: Journal,
    answer_row: Callable[[Row], Awaitable[Answer]],
    write: Callable[[Row, Record], None],
    max_num_seqs: int,
    is_reported: bool,
) -> None:
    """Once all rows have run, raises if any failed."""
    import asyncio  # slow to import, and a single prompt does without it

    unanswered = journal.queue_unanswered()
    summary = Summary(journal.row_count, resumed=journal.row_count - unanswered)
    places = iter(range(unanswered))

    def write_due() -> None:
        for row, record in journal.due():
            write(row, record)

    async def work(advance: Callable[[], None]) -> None:
        for place in places:
            number, row = journal.queued(place)
            answer = await answer_row(row)
            journal.record(number, answer.record, has_failed=answer.failure is not None)
            summary.add(number, answer)
            if is_reported and answer.failure and summary.failed <= MAX_FAILURES_SHOWN:
                print(answer.failure, file=sys.stderr)
            write_due()
            advance()

    async def work_together(advance: Callable[[], None]) -> None:
        # More than can run at once, so that a freed place is filled in the next step.
        await asyncio.gather(*(work(advance) for _ in range(2 * max_num_seqs)))

    write_due()
    with progress_bar("Generating", unanswered, is_logged=is_reported) as advance:
        asyncio.run(work_together(advance))
    if is_reported:
        print(summary, file=sys.stderr)
    if summary.first_failure:
        _, first = summary.first_failure
        kind = InputError if isinstance(first, InputError) else EngineError
        raise kind(f"{summary.failed:,} of {summary.rows:,} rows failed, first {first}")
