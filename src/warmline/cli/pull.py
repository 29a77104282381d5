"""`warmline pull`."""

from typing import Annotated

import typer

from warmline.errors import InputError
from warmline.system.progress import download_bars
from warmline.weights.sources.locate import locate
from warmline.weights.sources.selection import select_anything


def pull(
    model: Annotated[str, typer.Argument(help="A hub id, as ORG/REPO or ORG/REPO:Q4_K_M.")],
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit.")] = None,
) -> None:
    """Download a model, a drafter or an adapter from the hub, or update its cached copy."""
    location = locate(model, select_anything, revision, is_update=True)
    if not location.download:
        advice = "`ollama pull` updates it" if location.ollama else "there is nothing to download"
        raise InputError(f"{model} is on this machine, not on the hub: {advice}")
    with download_bars() as report:
        location.download.run(report)
    print(location.pinned)
