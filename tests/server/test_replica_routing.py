"""The router and its replicas, in one process. tests/backends/distributed runs them on Ray."""

import asyncio
import itertools
import pickle
from contextlib import closing
from types import SimpleNamespace

import httpx
import pytest

from tuning import save_adapter
from warmline.errors import LoadError
from warmline.runtime.options import Options
from warmline.server import replicas
from warmline.server.catalog import ServedModel
from warmline.server.guard import Access, guarded
from warmline.server.service import ServiceConfig
from warmline.server.users import User
from warmline.storage.database import Database
from warmline.storage.transcripts import Transcripts

USERS = {"a": User("ada", is_admin=True), "b": User("bob")}
ADDING = {"lora_name": "t", "lora_path": "tuned"}


@pytest.fixture
def replica(llama, state, tmp_path, monkeypatch):
    save_adapter(llama, tmp_path / "tuned")
    monkeypatch.setattr(replicas, "_RoutersDatabase", Database)
    monkeypatch.setattr(replicas.serve, "get_multiplexed_model_id", str)
    monkeypatch.setattr(replicas.ray.util, "get_node_ip_address", lambda: "here")
    options = Options(state_dir=state, threads=1)
    config = ServiceConfig([ServedModel(str(llama), ["base"], options)], options, tmp_path)
    replica = replicas._Replica(config, tmp_path / "sessions.sqlite")
    with closing(replica._service):
        yield replica


def client_of(replica, transcripts):
    def carried(value):
        return pickle.loads(pickle.dumps(value))

    async def remote(*arguments):
        async for message in replica.answer(*carried(arguments)):
            yield carried(message)

    class Answer:
        def __init__(self, *arguments):
            self._messages = remote(*arguments)

        def __aiter__(self):
            return self._messages

        def cancel(self):
            pass

    router = object.__new__(replicas.Router)
    handle = SimpleNamespace(answer=SimpleNamespace(remote=Answer))
    router._replicas, router._transcripts = SimpleNamespace(options=lambda **_: handle), transcripts
    router._changes, router._ending, router._underway = {}, [], set()
    router._numbers = itertools.count(1)
    transport = httpx.ASGITransport(guarded(router, Access(USERS), print))
    return httpx.AsyncClient(transport=transport, base_url="http://x", headers={"x-api-key": "b"})


def test_only_an_admins_request_gives_replicas_an_adapter(replica, tmp_path):
    async def run():
        # The router's own store can't be opened, which must cost no more than affinity.
        async with client_of(replica, Transcripts(tmp_path)) as http:
            path, admin = "/v1/sessions/load_lora_adapter", {"x-api-key": "a"}
            await http.post("/v1/sessions", json={"id": "load_lora_adapter"})
            assert (await http.patch(path, json=ADDING)).is_success
            assert (await http.get(path)).is_success
            assert (await http.get(path, headers=admin)).status_code == 404
            assert (await http.post("/v1/load_lora_adapter", json=ADDING)).status_code == 403
            assert (await http.get("/v1/models/t")).status_code == 404
            assert 'request_errors_total{status="404"} 2' in (await http.get("/metrics")).text
            await http.post("/v1/load_lora_adapter", json=ADDING, headers=admin)
            assert (await http.get("/v1/models/t")).is_success
            assert replica._changes == {"t": (ADDING, 1)}

    asyncio.run(run())


def test_a_hang_up_does_not_cost_a_replica_an_adapter(replica):
    async def run():
        first = asyncio.create_task(replica._follow({"t": (ADDING, 1)}))
        await asyncio.sleep(0)
        first.cancel()
        await replica._follow({"t": (ADDING, 1)})

    asyncio.run(run())
    assert replica._service.catalog.get("t")


def test_a_bad_model_stops_the_router_only_if_it_is_the_only_one(llama, tmp_path):
    good, bad = (ServedModel(str(path), ["name"], Options()) for path in (llama, tmp_path))
    models = [replicas._pinned(model, is_alone=False) for model in (good, bad)]
    config = pickle.loads(pickle.dumps(ServiceConfig(models, Options())))
    assert [model.source for model in config.models] == [str(llama.resolve()), str(tmp_path)]
    with pytest.raises(LoadError):
        replicas._pinned(bad, is_alone=True)
