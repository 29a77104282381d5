"""`warmline run-batch`."""

from contextlib import ExitStack, closing
from pathlib import Path
from typing import Annotated

import typer

from warmline.cli.flags import Model, Resume, with_options
from warmline.runtime.options import Options
from warmline.tools.batch.rows import RowFile
from warmline.tools.batch.runner import is_finished, open_journal, open_output, run
from warmline.tools.batch.writers import write_json_line


@with_options
def run_batch(
    model: Model,
    input_file: Annotated[
        Path, typer.Option("--input-file", "-i", help="OpenAI's batch lines; - for standard input.")
    ],
    output_file: Annotated[
        Path | None, typer.Option("--output-file", "-o", help="Standard output by default.")
    ] = None,
    resume: Resume = False,
    *,
    options: Options,
) -> None:
    """Answer a file of requests in the format of OpenAI's Batch API."""
    # Slow to import, so kept from the other commands.
    from warmline.server.app import make_app
    from warmline.server.service import Service, ServiceConfig
    from warmline.tools.batch.openai_batch import Requester, add_requests

    with open_journal(input_file, output_file, resume) as journal:
        add_requests(RowFile(input_file, is_json=True), model, journal)
        if resume and is_finished(journal, output_file):
            return
        with ExitStack() as stack:
            service = stack.enter_context(closing(Service(ServiceConfig.of(model, options))))
            service.start()
            stream = stack.enter_context(open_output(output_file))
            requester = Requester(make_app(service), model, options.lora_modules or ())
            run(
                journal,
                requester.answer,
                lambda _, record: write_json_line(stream, record),
                options.max_num_seqs,
                is_reported=True,
            )
