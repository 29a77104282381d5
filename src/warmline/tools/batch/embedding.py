"""Embeds the rows of a file, in memory that does not grow with it."""

import json
import pickle
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np

from warmline.errors import InputError
from warmline.inputs.pooling_prompts import PoolingPrompt
from warmline.runtime.loaded_model import LoadedModel
from warmline.runtime.pooling import Pooler, Vector
from warmline.system.progress import duration, progress_bar
from warmline.tools.batch.rows import Row, RowFile
from warmline.tools.batch.runner import open_output
from warmline.tools.batch.tables import PROMPT_COLUMNS, normalized, unused_name

BATCH_ROWS = 512  # in memory at a time

Text = tuple[Row, str]


def read_texts(file: Path, column: str | None, encoding: str) -> Iterator[Text]:
    rows = RowFile(file, [column] if column else (), encoding)
    wanted = [*map(normalized, rows.columns)] or ("text", *PROMPT_COLUMNS)

    def with_text(row: Row) -> Text:
        fields = {normalized(name): value for name, value in row.fields.items()}
        text = next((fields[name] for name in wanted if name in fields), None)
        if row.problem or not isinstance(text, str):
            lacks = f"it has no text in {column or 'text'!r}; name its field with --column"
            raise InputError(f"{row.where}: {row.problem or lacks}")
        if [*row.fields] == ["prompt"] and not rows.columns:  # a plain line
            row = row._replace(fields={"text": text})
        return row, text

    return map(with_text, rows)


def check_output(output: Path | None, source: Path | None) -> None:
    if output is None:
        return
    if output.suffix.lower() not in (".jsonl", ".npy"):
        raise InputError(f"{output} must end in .jsonl or .npy")
    if output.is_dir() or not output.parent.is_dir():
        raise InputError(f"{output} must be a file in a folder that exists")
    if source and output.exists() and source.exists() and output.samefile(source):
        raise InputError(f"{output} is the input; write the vectors to another file")


def embed_rows(
    loaded: LoadedModel, pooler: Pooler, texts: Iterable[Text], output: Path | None
) -> None:
    """Every row is tokenized first, into a temporary file, so that a bad one wastes no run."""
    started, is_array = time.monotonic(), output is not None and output.suffix.lower() == ".npy"
    with tempfile.TemporaryFile() as spool:
        sizes = [_spool(pooler, batch, spool) for batch in _batches(iter(texts))]
        if not (count := sum(rows for rows, _ in sizes)):
            raise InputError("the file has no texts")
        spool.seek(0)
        with _opened(output, is_array) as stream, progress_bar("Embedding", count, True) as advance:
            if is_array:
                header = {"descr": "<f4", "fortran_order": False, "shape": (count, pooler.width)}
                np.lib.format.write_array_header_1_0(stream, header)
            for _ in sizes:
                rows, prompts = pickle.load(spool)
                job = pooler.embed_prompts(prompts, len(prompts))
                with closing(loaded.run(job.requests)) as outputs:
                    for _ in outputs:
                        advance()
                for row, vector in zip(rows, job.results(), strict=True):
                    stream.write(vector.astype("<f4").tobytes() if is_array else _line(row, vector))
    if output:
        tokens, seconds = sum(tokens for _, tokens in sizes), time.monotonic() - started
        print(f"{count:,} texts, of {tokens:,} tokens, in {duration(seconds)}.", file=sys.stderr)


def _batches(texts: Iterator[Text]) -> Iterator[list[Text]]:
    while batch := list(islice(texts, BATCH_ROWS)):
        yield batch


def _spool(pooler: Pooler, batch: list[Text], spool: IO[bytes]) -> tuple[int, int]:
    """Returns how many rows and tokens it wrote."""
    prompts: list[PoolingPrompt] = []
    encoded = pooler.prompts_to_embed([text for _, text in batch])
    try:
        prompts.extend(encoded)
    except InputError as error:
        problem = str(error).replace("truncate_prompt_tokens=-1", "--truncate")
        raise InputError(f"{batch[len(prompts)][0].where}: {problem}") from error
    pickle.dump(([row for row, _ in batch], prompts), spool)
    return len(batch), sum(len(prompt.tokens) for prompt in prompts)


def _line(row: Row, vector: Vector) -> str:
    record = row.fields | {unused_name("embedding", row.fields): vector.tolist()}
    return f"{json.dumps(record, ensure_ascii=False)}\n"


@contextmanager
def _opened(output: Path | None, is_binary: bool) -> Iterator[IO[Any]]:
    """An earlier file stays until the new one is whole."""
    if output is None:
        yield sys.stdout
        return
    partial = output.with_name(f"{output.name}.partial")
    try:
        with partial.open("wb") if is_binary else open_output(partial) as stream:
            yield stream
        partial.replace(output)
    finally:
        partial.unlink(missing_ok=True)
