"""Copies of the server as a Ray Serve deployment, behind one address.

Serve's multiplexing, with a conversation in place of a model, sends each to the replica that has
it, and a new one to a replica that is not busy. Transcripts stay on the router's host, so any
replica can answer any conversation.
"""

import asyncio
import itertools
import json
import logging
import os
from collections.abc import AsyncGenerator
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from typing import Any

import ray
from ray import serve
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from starlette.types import Message, Receive, Scope, Send

from warmline.backends.distributed.ray_executor import connect, fit_threads
from warmline.errors import EngineError, InputError, NotFoundError
from warmline.runtime.config import disk_cache_config
from warmline.runtime.host import forget_blocks
from warmline.runtime.loader import ModelPlan
from warmline.runtime.options import Options
from warmline.server import adapters
from warmline.server.affinity import conversation_of
from warmline.server.app import make_app
from warmline.server.catalog import ServedModel
from warmline.server.failures import Failure
from warmline.server.request_log import record_of
from warmline.server.service import Service, ServiceConfig
from warmline.server.users import user_of
from warmline.server.wire import Json, event, failure_response, late_failure
from warmline.storage.database import Database
from warmline.storage.disk_cache import DiskCache
from warmline.storage.transcripts import Transcripts

logger = logging.getLogger("warmline")

CONVERSATIONS = 1024  # per replica, that the router remembers sending there
_SCOPE_FIELDS = ("type", "method", "path", "raw_path", "query_string", "headers", "scheme", "user")
_LOAD_PATH, _UNLOAD_PATH = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
FORGET_SECONDS = 30  # for the other hosts to remove a deleted conversation's blocks

# Loaded and unloaded while serving: by name, the route's fields or None, and the change's number.
Changes = dict[str, tuple[Json | None, int]]


class _RoutersDatabase(Database):
    def __init__(self, keeper: Any) -> None:
        super().__init__(None)
        self._keeper = keeper

    def execute(self, statement: str, values: tuple[object, ...] = ()) -> tuple[list[Any], int]:
        try:
            rows, changed = ray.get(self._keeper.execute.remote(statement, values))
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None
        return rows, changed


class ClusterDiskCache(DiskCache):
    """A conversation may have been answered on any host, so its blocks are removed from all."""

    def __init__(self, options: Options) -> None:
        super().__init__(disk_cache_config(options))
        self._options = options

    def forget(self, *owners: str) -> None:
        super().forget(*owners)
        here, task = ray.get_runtime_context().get_node_id(), ray.remote(forget_blocks)
        others = [
            node["NodeID"] for node in ray.nodes() if node["Alive"] and node["NodeID"] != here
        ]
        places = [NodeAffinitySchedulingStrategy(node, soft=False) for node in others]
        calls = [
            task.options(num_cpus=0, scheduling_strategy=place).remote(self._options, owners)
            for place in places
        ]
        for call in calls:
            try:
                ray.get(call, timeout=FORGET_SECONDS)
            except ray.exceptions.RayError as error:
                logger.warning("a host keeps a deleted session's blocks until evicted: %s", error)


class _Replica:
    def __init__(self, config: ServiceConfig, keeper: Any) -> None:
        transcripts = Transcripts(_RoutersDatabase(keeper))
        # A copy, since serving fills in its models, and Ray pickles these arguments again.
        self._service = Service(deepcopy(config), transcripts, ClusterDiskCache(config.options))
        self._service.start()
        self._app = make_app(self._service)
        self._changes: Changes = {}
        self._changing = asyncio.Lock()

    def check_health(self) -> None:
        if not self._service.is_healthy:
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
                await self._follow(changes)
        received, sent = asyncio.Queue[Message](), asyncio.Queue[Message | None]()
        received.put_nowait({"type": "http.request", "body": body})
        record = record_of(scope)
        route = asyncio.ensure_future(self._app(scope, received.get, sent.put))
        route.add_done_callback(lambda _: sent.put_nowait(None))
        try:
            while message := await sent.get():
                if "headers" in message:
                    self._service.metrics.record_status(message["status"])
                    own = (
                        b"x-warmline-replica",
                        f"{ray.util.get_node_ip_address()}/{os.getpid()}".encode(),
                    )
                    message["headers"] = [*message["headers"], own]
                elif not message.get("more_body"):
                    message["record"] = record  # for the router's log
                yield message
        finally:
            route.cancel()

    async def _follow(self, changes: Changes) -> None:
        for name, (fields, number) in changes.items():
            if number <= self._changes.get(name, (None, 0))[1]:  # requests may arrive out of order
                continue
            try:
                if fields:
                    await adapters.load(self._service, adapters.Load(**fields))
                else:
                    with suppress(NotFoundError):
                        await adapters.unload(self._service, name)
            except (InputError, Failure) as error:
                logger.warning("this replica lacks an adapter: %s", error)
            # Only now: if this request's client hangs up, the next request makes the change.
            self._changes[name] = (fields, number)


def _pinned(model: ServedModel, is_alone: bool) -> ServedModel:
    """So that every replica gets the same commits, and a mistake is reported here, by name."""
    try:
        source, options = ModelPlan(model.source, model.options).portable()
    except (InputError, OSError) as error:
        if is_alone:
            raise
        logger.error("requests for %s will fail: %s", model.name, error)
        return model
    return replace(model, source=str(source), options=options)


class Router:
    """An ASGI app, for behind the guard, which has read the body."""

    def __init__(self, config: ServiceConfig, count: int) -> None:
        pinned = [_pinned(model, is_alone=len(config.models) == 1) for model in config.models]
        options = config.models[0].options if config.models else config.options
        connect()
        # Ranks on Ray reserve their own.
        ranks = options.tensor_parallel_size * (options.distributed_executor_backend == "mp")
        on_gpu = options.device == "cuda"
        threads, cpus = (
            fit_threads(count, "replicas", options.threads, on_gpu, ranks) if ranks else (0, 0)
        )
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        keeping = ray.remote(Database).options(
            num_cpus=0, max_restarts=-1, scheduling_strategy=here
        )
        self._keeper = keeping.remote(options.transcripts_file.resolve())
        self._transcripts = Transcripts(options.transcripts_file)
        self._changes: Changes = {}
        self._numbers, self._ending = itertools.count(1), list[Exception]()
        self._underway: set[asyncio.Task[Any]] = set()

        resources = {"num_cpus": cpus * ranks, "num_gpus": ranks * on_gpu}
        deployment = serve.deployment(
            _Replica,
            name="warmline",
            num_replicas=count,
            max_ongoing_requests=4 * options.max_num_seqs,
            ray_actor_options=resources,
            logging_config={"enable_access_log": False, "log_level": "WARNING"},
        )
        models = [
            replace(model, options=replace(model.options, threads=threads or model.options.threads))
            for model in pinned
        ]
        common = replace(
            config.options,
            threads=threads or options.threads,
            state_dir=options.state_dir and options.cache_dir.resolve(),
        )
        serve.start(proxy_location="Disabled")
        app = deployment.bind(replace(config, models=models, options=common), self._keeper)
        self._replicas = serve.run(app, name="warmline", route_prefix=None)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body, path = (await receive())["body"], scope["path"]
        transcripts, record = self._transcripts.of(user_of(scope).name), record_of(scope)
        conversation = await asyncio.to_thread(conversation_of, path, body, transcripts)
        handle = self._replicas.options(stream=True, multiplexed_model_id=conversation)
        answer = handle.answer.remote(
            {name: scope[name] for name in _SCOPE_FIELDS}, body, self._changes
        )
        has_begun, task = False, asyncio.current_task()
        self._underway |= {task} if task else set()
        try:
            async for message in answer:
                if message.get("status") == 200 and path in (_LOAD_PATH, _UNLOAD_PATH):
                    self._record(json.loads(body), is_unloaded=path == _UNLOAD_PATH)
                if theirs := message.pop("record", None):
                    vars(record).update(vars(theirs), started=record.started, user=record.user)
                has_begun = True
                await send(message)
        except (ray.exceptions.RayError, asyncio.CancelledError) as error:
            answer.cancel()
            failure = Failure(503, "the replica was lost; send the request again", "replica_lost")
            if isinstance(error, asyncio.CancelledError):
                if not self._ending:  # the client hung up
                    raise
                failure = Failure.of(self._ending[0])
            if not has_begun:
                return await failure_response(failure, scope)(scope, receive, send)
            last = late_failure(failure, scope).body(path)
            text = f"{json.dumps(last)}\n" if path.startswith("/api/") else event(last)
            await send({"type": "http.response.body", "body": text.encode()})
        finally:
            self._underway -= {task}

    def fail_all(self, error: Exception) -> None:
        self._ending.append(error)
        for task in self._underway:
            task.cancel()

    def close(self) -> None:
        serve.delete("warmline")
        self._transcripts.close()

    def _record(self, fields: Json, is_unloaded: bool) -> None:
        change = (None if is_unloaded else fields, next(self._numbers))
        self._changes = self._changes | {fields["lora_name"]: change}
