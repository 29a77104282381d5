"""Copies of the server as a Ray Serve deployment, behind one address.

Serve's multiplexing, with a conversation in place of a model, sends each to the replica that has
it, and a new one to a replica that is not busy. Transcripts stay on the router's host, so any
replica can answer any conversation.
"""

import asyncio
import json
import os
import uuid
from collections.abc import AsyncGenerator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
from ray import serve
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from starlette.types import Message, Receive, Scope, Send

from warmline.errors import EngineError, LoadError
from warmline.loading import Blueprint
from warmline.options import Options
from warmline.server.affinity import conversation_of
from warmline.server.app import make_app
from warmline.server.failures import Failure
from warmline.server.served import Served
from warmline.server.wire import event, failure_response
from warmline.service import Service
from warmline.storage.transcripts import Transcripts

CONVERSATIONS = 1024  # that a replica is remembered to have
_SCOPE_FIELDS = ("type", "method", "path", "raw_path", "query_string", "headers", "scheme")

# Loaded and unloaded while serving: by name, a path or None, and an id of the change.
Changes = dict[str, tuple[str | None, str]]


class _RoutersTranscripts(Transcripts):
    def __init__(self, keeper: Any) -> None:
        super().__init__(None)
        self._keeper = keeper

    def execute(self, statement: str, values: tuple[object, ...] = ()) -> tuple[list[Any], int]:
        try:
            rows, changed = ray.get(self._keeper.execute.remote(statement, values))
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None
        return rows, changed


class _Replica:
    def __init__(
        self, model: str, options: Options, names: Sequence[str], lora_dir: Path | None, keeper: Any
    ) -> None:
        self._service = Service(model, options, _RoutersTranscripts(keeper))
        self._app, self._lora_dir = make_app(Served(self._service, names, lora_dir)), lora_dir
        self._changes: Changes = {}
        self._changing = asyncio.Lock()

    def check_health(self) -> None:
        if not self._service.engine.is_running:
            raise EngineError("the engine has stopped")

    @serve.multiplexed(max_num_models_per_replica=CONVERSATIONS)  # type: ignore[untyped-decorator]
    async def _claim(self, conversation: str) -> str:
        return conversation

    async def answer(
        self, scope: Scope, body: bytes, changes: Changes
    ) -> AsyncGenerator[Message, None]:
        if conversation := serve.get_multiplexed_model_id():
            await self._claim(conversation)
        async with self._changing:
            if changes != self._changes:
                await asyncio.to_thread(self._follow, changes)
        received, sent = asyncio.Queue[Message](), asyncio.Queue[Message | None]()
        received.put_nowait({"type": "http.request", "body": body})
        route = asyncio.ensure_future(self._app(scope, received.get, sent.put))
        route.add_done_callback(lambda _: sent.put_nowait(None))
        try:
            while message := await sent.get():
                if "headers" in message:
                    own = (
                        b"x-warmline-replica",
                        f"{ray.util.get_node_ip_address()}/{os.getpid()}".encode(),
                    )
                    message["headers"] = [*message["headers"], own]
                yield message
        finally:
            route.cancel()

    def _follow(self, changes: Changes) -> None:
        adapters = self._service.adapters
        for name, change in dict(changes.items() - self._changes.items()).items():
            self._changes[name] = change
            if self._lora_dir and change[0] is not None:
                adapters.load(name, self._lora_dir.resolve() / change[0])
            elif name in adapters.by_name:
                adapters.unload(name)


class Router:
    """An ASGI app, for behind the guard, which has read the body."""

    def __init__(
        self, model: str, options: Options, names: Sequence[str], lora_dir: Path | None, count: int
    ) -> None:
        Blueprint(model, options)  # so that a mistake is reported here, by name
        if not ray.is_initialized():
            ray.init(log_to_driver=False)
        # Ranks on Ray reserve their own.
        ranks = options.tensor_parallel_size * (options.distributed_executor_backend == "mp")
        nodes = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
        fitting = [
            n
            for n in range(1, max(nodes) + 1)
            if sum(cpus // (n * ranks or 1) for cpus in nodes) >= count
        ]
        threads = options.threads or max(fitting, default=1)
        if ranks and threads not in fitting:
            raise LoadError(
                f"the Ray cluster has no room for {count} replicas of {threads * ranks} CPUs: "
                f"its nodes have {nodes}"
            )
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        keeping = ray.remote(Transcripts).options(
            num_cpus=0, max_restarts=-1, scheduling_strategy=here
        )
        self._keeper = keeping.remote(options.transcripts_file)
        self._transcripts = Transcripts(options.transcripts_file)
        self._changes: Changes = {}
        self._underway: set[asyncio.Task[Any]] = set()

        resources = {"num_cpus": threads * ranks, "num_gpus": ranks * (options.device == "cuda")}
        deployment = serve.deployment(
            _Replica,
            name="warmline",
            num_replicas=count,
            max_ongoing_requests=4 * options.max_num_seqs,
            ray_actor_options=resources,
            logging_config={"enable_access_log": False, "log_level": "WARNING"},
        )
        theirs = replace(options, threads=threads) if ranks else options
        serve.start(proxy_location="Disabled")
        app = deployment.bind(model, theirs, names, lora_dir, self._keeper)
        self._replicas = serve.run(app, name="warmline", route_prefix=None)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body, path = (await receive())["body"], scope["path"]
        conversation = await asyncio.to_thread(conversation_of, path, body, self._transcripts)
        handle = self._replicas.options(stream=True, multiplexed_model_id=conversation)
        answer = handle.answer.remote(
            {name: scope[name] for name in _SCOPE_FIELDS}, body, self._changes
        )
        has_begun, task = False, asyncio.current_task()
        self._underway |= {task} if task else set()
        try:
            async for message in answer:
                if message.get("status") == 200 and path.endswith("load_lora_adapter"):
                    self._record(json.loads(body), is_unloaded=path.endswith("unload_lora_adapter"))
                has_begun = True
                await send(message)
        except ray.exceptions.RayError:
            failure = Failure(503, "the replica was lost; send the request again", "replica_lost")
            if not has_begun:
                return await failure_response(failure, path)(scope, receive, send)
            await send({"type": "http.response.body", "body": event(failure.body(path)).encode()})
        except asyncio.CancelledError:
            answer.cancel()
            raise
        finally:
            self._underway -= {task}

    def fail_all(self, error: Exception) -> None:
        for task in self._underway:
            task.cancel()

    def close(self) -> None:
        serve.delete("warmline")
        self._transcripts.close()

    def _record(self, fields: dict[str, str], is_unloaded: bool) -> None:
        change = (None if is_unloaded else fields["lora_path"], uuid.uuid4().hex)
        self._changes = self._changes | {fields["lora_name"]: change}
