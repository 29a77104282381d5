"""`warmline serve`."""

import os
import socket
import sys
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Annotated

import typer

from warmline.cli.flags import with_options
from warmline.cli.serve_config import ConfigFile, apply_config_file, served_models
from warmline.cli.serve_log import logging_to_stderr
from warmline.errors import InputError, check_choice, require_extra
from warmline.runtime.option_values import parse_duration, parse_size
from warmline.runtime.options import Options

FOUND_MODELS_KEEP_ALIVE = "5m"  # as in Ollama


@with_options
def serve(
    context: typer.Context,
    model: Annotated[
        list[str] | None,
        typer.Argument(help="One or more. With none, all that `list` shows, loaded on demand."),
    ] = None,
    config: Annotated[
        Path | None,
        typer.Option(
            callback=apply_config_file, is_eager=True, help="YAML: flags, models and users."
        ),
    ] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    api_key: Annotated[
        list[str] | None,
        typer.Option(help="That clients must send; each is a user's. Or set WARMLINE_API_KEY."),
    ] = None,
    metrics_key: Annotated[str | None, typer.Option(help="A key for /metrics alone.")] = None,
    served_model_name: Annotated[
        list[str] | None, typer.Option(help="What clients call the first model; MODEL by default.")
    ] = None,
    allowed_origins: Annotated[
        list[str] | None, typer.Option(help="A web origin whose pages may call this server.")
    ] = None,
    lora_dir: Annotated[
        Path | None,
        typer.Option(exists=True, file_okay=False, help="Let admins load adapters from here."),
    ] = None,
    enable_model_admin: Annotated[
        bool, typer.Option("--enable-model-admin", help="Let admins pull and delete models.")
    ] = False,
    max_memory: Annotated[
        str | None, typer.Option(help="For all models, such as 12GB. By default, what is free.")
    ] = None,
    max_loaded_models: Annotated[
        int | None, typer.Option(min=1, help="Most models in memory at once.")
    ] = None,
    keep_alive: Annotated[
        str | None, typer.Option(help="How long an idle model stays loaded: seconds, or as 5m.")
    ] = None,
    truncate: Annotated[
        bool, typer.Option("--truncate", help="By default, drop the oldest turns of a full chat.")
    ] = False,
    response_ttl: Annotated[
        str | None, typer.Option(help="Delete stored responses after this long, such as 30d.")
    ] = None,
    max_requests: Annotated[
        int, typer.Option(min=1, help="Running and waiting together; more get a 429.")
    ] = 256,
    replicas: Annotated[
        int | None, typer.Option(min=1, help="Copies of the server to run on a Ray cluster.")
    ] = None,
    drain_seconds: Annotated[
        int, typer.Option(min=0, help="How long requests may go on after SIGTERM.")
    ] = 30,
    log_level: Annotated[
        str, typer.Option(help="error, warning, info (each request) or debug (its body too).")
    ] = "info",
    log_format: Annotated[str, typer.Option(help="text or json.")] = "text",
    *,
    options: Options,
) -> None:
    """Serve the OpenAI, Anthropic and Ollama APIs, sessions and a chat page."""
    # Slow to import, so kept from the other commands.
    from warmline.server.app import DrainingServer, make_app, serve_until_signal
    from warmline.server.guard import Access, is_loopback
    from warmline.server.service import Service, ServiceConfig
    from warmline.server.users import User, users_of_keys

    file = context.ensure_object(ConfigFile)
    keys = api_key or list(filter(None, [os.environ.get("WARMLINE_API_KEY")]))
    if "" in (*keys, metrics_key):
        raise InputError(f"{'--api-key' if '' in keys else '--metrics-key'} is empty")
    named = {key: User(each.name, each.is_admin) for each in file.users for key in each.keys}
    if named.keys() & {*keys, metrics_key} or metrics_key in keys:
        raise InputError("a key is given twice, among users, --api-key and --metrics-key")
    if metrics_key and not (keys or named):
        raise InputError("--metrics-key needs --api-key or users, without which all is open")
    if replicas and enable_model_admin:
        raise InputError("--enable-model-admin would change one replica; pull on each host instead")
    check_choice("--log-level", log_level.lower(), ("error", "warning", "info", "debug"))
    check_choice("--log-format", log_format, ("text", "json"))
    models, common = served_models(model or [], served_model_name or [], file, options)
    keep_alive = keep_alive or ("-1" if models else FOUND_MODELS_KEEP_ALIVE)
    settings = ServiceConfig(
        models,
        common,
        lora_dir=lora_dir and lora_dir.resolve(),
        max_memory=parse_size("--max-memory", max_memory) if max_memory else None,
        max_loaded_models=max_loaded_models,
        keep_alive=parse_duration("--keep-alive", keep_alive),
        truncate=truncate,
        enable_model_admin=enable_model_admin,
        response_ttl=parse_duration("--response-ttl", response_ttl) if response_ttl else None,
    )
    if settings.response_ttl == 0:
        raise InputError("--response-ttl must be above 0; without it, responses are kept")
    # Bound first, so that a taken port is reported before a long load.
    with _bind(host, port) as listener, ExitStack() as stack:
        log = stack.enter_context(logging_to_stderr(log_level.upper(), log_format == "json"))
        address, port = listener.getsockname()[:2]
        users, origins = users_of_keys(keys) | named, tuple(allowed_origins or ())
        access = Access(users, is_loopback(address), origins, max_requests, metrics_key)
        if not (users or access.is_loopback):
            print(
                "With no --api-key, anyone who can connect can read every session.", file=sys.stderr
            )
        if replicas:
            require_extra("--replicas", "ray", "ray")
            from warmline.server.replicas import Router

            router = stack.enter_context(closing(Router(settings, replicas)))
            server = DrainingServer(router, access, drain_seconds, router.fail_all)
        else:
            service = stack.enter_context(closing(Service(settings)))
            service.start()
            app, on_status = make_app(service), service.metrics.record_status
            server = DrainingServer(app, access, drain_seconds, service.pool.fail_all, on_status)
        listener.listen()
        log.flush()
        shown = f"[{host}]" if ":" in host else host
        what = ", ".join(each.source for each in models) or "all that `warmline list` shows"
        print(f"Serving {what} at http://{shown}:{port}", file=sys.stderr, flush=True)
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
