"""Models load on demand, and make way for each other."""

import json
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from threading import Event
from unittest.mock import Mock

import pytest

from checks import wait_until
from serving import serving_config
from tuning import save_adapter
from warmline.backends.memory import MARGIN
from warmline.runtime.model_files import ModelFiles
from warmline.runtime.options import Options
from warmline.server.catalog import ServedModel
from warmline.server.service import ServiceConfig

CACHE_BYTES = 10**8  # which dwarfs the rest of a tiny model


@pytest.fixture(scope="module")
def shared_state(tmp_path_factory):
    return tmp_path_factory.mktemp("state")


@pytest.fixture
def server(llama, gpt2, shared_state, tmp_path):
    """With room for two."""
    options = Options(state_dir=shared_state, threads=1, kv_cache_memory_bytes=CACHE_BYTES)
    huge = Options(state_dir=shared_state, kv_cache_memory_bytes=10 * CACHE_BYTES)
    sources = {"a": llama, "b": gpt2, "c": llama, "broken": tmp_path}
    models = [ServedModel(str(source), [name], options) for name, source in sources.items()]
    models.append(ServedModel(str(llama), ["huge"], huge))
    budget = MARGIN + int(2.5 * CACHE_BYTES)
    with serving_config(ServiceConfig(models, options, tmp_path, budget)) as server:
        yield server


def complete(server, model, **fields):
    body = {"model": model, "prompt": [7] * 40, "max_tokens": 4, "temperature": 0, "logprobs": 1}
    return server.http.post("/v1/completions", json=body | fields)


def loaded(server):
    return sorted(model["name"] for model in server.http.get("/api/ps").json()["models"])


@contextmanager
def busy(server, name):
    """A request that lasts until the block ends."""
    complete(server, name)
    engine, may_end = server.service.catalog.get(name).base.loaded.engine, Event()
    with ThreadPoolExecutor(2) as threads:
        has_stopped = Event()
        threads.submit(engine.call, lambda: (has_stopped.set(), may_end.wait()))
        has_stopped.wait()
        reply = threads.submit(complete, server, name)
        wait_until(lambda: leases(server, name) == 1)
        try:
            yield
        finally:
            may_end.set()
        assert reply.result().is_success


def leases(server, name):
    resident = server.service.pool.residents.get(server.service.catalog.get(name).base)
    return resident and resident.leases


def test_the_least_recently_used_goes_and_comes_back_to_its_cache(server):
    assert server.http.get("/v1/sessions").is_success
    assert len(server.http.get("/v1/models").json()["data"]) == 5
    assert loaded(server) == []
    first, _ = (complete(server, name).json() for name in "ba")
    backends = [weakref.ref(each.loaded.engine.backend) for each in server.service.pool.loaded]
    assert backends[0]().replay is backends[1]().replay
    complete(server, "c").raise_for_status()
    assert loaded(server) == ["a", "c"]
    assert backends[0]() is None  # so its memory is free
    again = complete(server, "b").json()
    assert again["choices"] == first["choices"]
    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] == 32

    for name, cause in {"broken": "config.json", "huge": "memory"}.items():
        failed = complete(server, name)
        assert (failed.status_code, cause in failed.text) == (500, True)
    assert complete(server, str(server.service.catalog.models[0].source)).status_code == 404
    assert loaded(server) == ["b", "c"]
    assert server.http.get("/health").is_success


def test_a_request_waits_for_busy_models_and_is_not_overtaken(server):
    with ThreadPoolExecutor(2) as threads, busy(server, "b"):
        with busy(server, "a"):
            waiting = threads.submit(complete, server, "c")
            wait_until(lambda: any(each.is_draining for each in server.service.pool.loaded))
            later = threads.submit(complete, server, "b")
            assert loaded(server) == ["a", "b"]
            assert not waiting.done()
            assert leases(server, "b") == 1
        assert waiting.result().is_success  # in place of whichever was idle first
        assert loaded(server) == ["b", "c"]
    assert later.result().is_success


def test_adapters_and_sessions_outlast_their_models_stay(server, llama, tmp_path):
    save_adapter(llama, tmp_path / "tuned")
    adding = {"lora_name": "t", "lora_path": "tuned", "model": "c"}
    complete(server, "c")
    size = server.service.pool.loaded[0].size
    server.http.post("/v1/load_lora_adapter", json=adding).raise_for_status()
    assert server.service.pool.loaded[0].size > size
    assert server.http.post("/v1/load_lora_adapter", json=adding | {"model": "a"}).is_client_error
    tuned = complete(server, "t", keep_alive=0).json()["choices"]
    wait_until(lambda: not loaded(server))
    assert (
        complete(server, "t").json()["choices"] == tuned != complete(server, "c").json()["choices"]
    )

    id = server.http.post("/v1/sessions").json()["id"]
    turn = {"session_id": id, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
    for fields in ({"model": "b", "keep_alive": "10ms"}, {}):
        assert server.http.post("/v1/chat/completions", json=turn | fields).json()["model"] == "b"
        wait_until(lambda fields=fields: not fields or "b" not in loaded(server))
    lines = server.http.post("/api/generate", json={"model": "nothing", "prompt": "a"})
    assert "does not exist" in json.loads(lines.text)["error"]


def test_describing_models_holds_up_no_session(server, monkeypatch):
    id, pool, may_end = server.http.post("/v1/sessions").json()["id"], server.service.pool, Event()
    complete(server, "a")
    asked, plan_of, plan = [], pool.plan_of, pool._plan(server.service.catalog.get("b").base)
    monkeypatch.setattr(pool, "_plan", lambda _: may_end.wait() and plan)
    monkeypatch.setattr(pool, "plan_of", lambda model: asked.append(model) or plan_of(model))
    count = 33  # more than asyncio ever has threads
    turn = {"session_id": id, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    with ThreadPoolExecutor(count) as threads:
        show = partial(server.http.post, "/api/show", json={"model": "b"})
        shown = [threads.submit(show) for _ in range(count)]
        try:
            wait_until(lambda: len(asked) == count)
            assert server.http.post("/v1/chat/completions", json=turn).is_success
        finally:
            may_end.set()
    assert all(each.result().is_success for each in shown)


def test_a_download_that_fills_the_disk_stops_no_other_model(server, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(ModelFiles, "downloaded", Mock(side_effect=OSError("No space left")))
        server.service.start()
    assert complete(server, "a").is_success
