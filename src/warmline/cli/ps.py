"""`warmline ps`."""

import json
import time
from datetime import datetime
from typing import Annotated

import typer

from warmline.backends.memory import size_text
from warmline.cli.flags import AsJson
from warmline.cli.table import print_table
from warmline.errors import InputError
from warmline.system.progress import duration

TIMEOUT_SECONDS = 10
YEAR_SECONDS = 365 * 86400


def ps(
    url: Annotated[
        str, typer.Option(envvar="WARMLINE_URL", help="The server's address.")
    ] = "http://127.0.0.1:8000",
    api_key: Annotated[
        str | None, typer.Option(envvar="WARMLINE_API_KEY", help="Any user's.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show the models that a server has loaded."""
    from urllib.request import Request, urlopen  # slow to import

    base = url.rstrip("/").removesuffix("/v1")
    address = f"{base if base.startswith(('http://', 'https://')) else f'http://{base}'}/api/ps"
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    try:
        with urlopen(Request(address, headers=headers), timeout=TIMEOUT_SECONDS) as reply:
            models = json.load(reply)["models"]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"{address} can't be read ({error}); check --url and --api-key") from error
    if as_json:
        print(json.dumps(models))
        return
    rows = [("NAME", "MEMORY", "CONTEXT", "REQUESTS", "UNLOADS")]
    for model in models:
        left = datetime.fromisoformat(model["expires_at"]).timestamp() - time.time()
        unloads = f"in {duration(max(left, 0))}" if left < YEAR_SECONDS else "when room is needed"
        counts = (str(model.get(name, "")) for name in ("context_length", "requests"))
        rows.append((model["name"], size_text(model["size"]), next(counts), next(counts), unloads))
    print_table(rows)
