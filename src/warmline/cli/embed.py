"""`warmline embed`."""

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from warmline.cli.flags import Adapter, Encoding, Model, with_options
from warmline.errors import InputError
from warmline.pooling_params import PoolingParams
from warmline.runtime.loaded_model import LoadedModel
from warmline.runtime.options import Options
from warmline.runtime.pooling import Pooler
from warmline.tools.batch.embedding import check_output, embed_rows, read_texts
from warmline.tools.batch.rows import Row


@with_options
def embed(
    model: Model,
    texts: Annotated[list[str] | None, typer.Argument(help="Texts to embed.")] = None,
    file: Annotated[
        Path | None,
        typer.Option("--file", "-f", help="A table, JSON or a text a line; - is standard input."),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A .jsonl or .npy file to write.")
    ] = None,
    column: Annotated[str | None, typer.Option(help="The column that holds the texts.")] = None,
    dimensions: Annotated[int | None, typer.Option(help="Keep a vector's first ones.")] = None,
    prompt_name: Annotated[
        str | None, typer.Option(help="One of the model's prompts, such as query or document.")
    ] = None,
    truncate: Annotated[
        bool, typer.Option("--truncate", help="Keep the start of a text that is too long.")
    ] = False,
    encoding: Encoding = "UTF-8",
    adapter: Adapter = None,
    *,
    options: Options,
) -> None:
    """Write a vector for each text, in the same order."""
    if bool(texts) == bool(file):
        raise InputError("give texts, or a file of them with --file, but not both")
    check_output(output, file)
    params = PoolingParams(
        dimensions=dimensions,
        prompt_name=prompt_name,
        truncate_prompt_tokens=-1 if truncate else None,
    )
    typed = ((Row(f"text {n}", {"text": text}), text) for n, text in enumerate(texts or (), 1))
    rows = read_texts(file, column, encoding) if file else typed
    with closing(LoadedModel(model, options)) as loaded:
        embed_rows(loaded, Pooler(loaded, params, adapter), rows, output)
