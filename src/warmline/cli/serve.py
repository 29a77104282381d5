"""`warmline serve`."""

import socket
import sys
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Annotated

import typer

from warmline.cli.flags import Model, with_options
from warmline.errors import InputError, require_extra
from warmline.runtime.loaded_model import LoadedModel
from warmline.runtime.options import Options


@with_options
def serve(
    model: Model,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(envvar="WARMLINE_API_KEY", help="That clients must send.")
    ] = None,
    served_model_name: Annotated[
        list[str] | None, typer.Option(help="What clients call the model; MODEL by default.")
    ] = None,
    allowed_origins: Annotated[
        list[str] | None, typer.Option(help="A web origin whose pages may call this server.")
    ] = None,
    lora_dir: Annotated[
        Path | None,
        typer.Option(exists=True, file_okay=False, help="Let clients load adapters from here."),
    ] = None,
    max_requests: Annotated[
        int, typer.Option(min=1, help="Running and waiting together; more get a 429.")
    ] = 256,
    replicas: Annotated[
        int | None, typer.Option(min=1, help="Copies of the model to run on a Ray cluster.")
    ] = None,
    drain_seconds: Annotated[
        int, typer.Option(min=0, help="How long requests may go on after SIGTERM.")
    ] = 30,
    *,
    options: Options,
) -> None:
    """Serve the OpenAI and Anthropic APIs, sessions and a chat page."""
    # Slow to import, so kept from the other commands.
    from warmline.server.app import DrainingServer, make_app, serve_until_signal
    from warmline.server.guard import Access, is_loopback
    from warmline.server.served import Served

    if api_key == "":
        raise InputError("--api-key is empty")
    # Bound first, so that a taken port is reported before a long load.
    with _bind(host, port) as listener, ExitStack() as stack:
        address, port = listener.getsockname()[:2]
        access = Access(api_key, is_loopback(address), tuple(allowed_origins or ()), max_requests)
        if not (api_key or access.is_loopback):
            print(
                "With no --api-key, anyone who can connect can read every session.", file=sys.stderr
            )
        names = served_model_name or [model]
        if replicas:
            require_extra("--replicas", "ray", "ray")
            from warmline.server.replicas import Router

            router = stack.enter_context(closing(Router(model, options, names, lora_dir, replicas)))
            server = DrainingServer(router, access, drain_seconds, router.fail_all)
        else:
            loaded = stack.enter_context(closing(LoadedModel(model, options)))
            app = make_app(Served(loaded, names, lora_dir))
            server = DrainingServer(app, access, drain_seconds, loaded.engine.fail_all)
        listener.listen()
        shown = f"[{host}]" if ":" in host else host
        print(f"Serving {model} at http://{shown}:{port}", file=sys.stderr, flush=True)
        serve_until_signal(server, listener)


def _bind(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    # Naming the protocol is what makes asyncio turn Nagle's delay off.
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise InputError(f"can't listen on {host}, port {port}: {error.strerror}") from error
    return listener
