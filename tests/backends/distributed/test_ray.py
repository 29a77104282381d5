"""Ranks and replicas on Ray: a local one, or the cluster that RAY_ADDRESS names."""

import os
import random
import re
import subprocess
import sys
from contextlib import closing
from functools import partial

import httpx
import psutil
import pytest
import ray

import tiny
from checks import bits, greedy, wait_until
from tuning import save_adapter
from warmline import LLM
from warmline.backends.distributed import ray_executor
from warmline.errors import EngineError, LoadError
from warmline.runtime.options import Options
from warmline.server.replicas import ClusterDiskCache
from warmline.storage.block_files import BlockFiles
from warmline.storage.disk_cache import DiskCache
from workloads import ALONE, random_requests


@pytest.fixture(scope="module")
def cluster():
    local = {"num_cpus": 2, "object_store_memory": 10**8, "include_dashboard": False}
    context = ray.init(**{} if "RAY_ADDRESS" in os.environ else local, log_to_driver=False)
    yield context.address_info["gcs_address"]
    ray.shutdown()


def test_ranks_give_the_bits_of_one_and_restart(cluster, llama):
    prompts, params = random_requests(random.Random(0), 3)
    with LLM(llama, **ALONE) as llm:
        alone = [*map(bits, llm.generate(prompts, params))]
    with pytest.raises(LoadError, match="no room for 99 ranks"):
        LLM(
            llama,
            tensor_parallel_size=99,
            distributed_executor_backend="ray",
            kv_cache_memory_bytes=10**6,
        )
    with LLM(llama, tensor_parallel_size=2, distributed_executor_backend="ray") as llm:
        assert [*map(bits, llm.generate(prompts, params))] == alone
        backend = llm._loaded.engine.backend
        submit, victim = backend.submit, backend._ranks[1]

        def fatal(step):
            del backend.submit
            ray.kill(victim._actor)  # which returns while the actor still lives
            wait_until(lambda: victim.call("progress").exception())
            submit(step)

        backend.submit = fatal
        with pytest.raises(EngineError, match="rank 1 died"):
            llm.generate(tiny.random_tokens(random.Random(1), 9), greedy(4))
        assert [*map(bits, llm.generate(prompts, params))] == alone


def test_threads_are_shared_out_by_cores_and_not_by_smt_siblings(monkeypatch):
    nodes = [{"Alive": True, "Resources": {"CPU": cpus}} for cpus in (0, 32, 8)]
    monkeypatch.setattr(ray, "nodes", lambda: nodes)
    monkeypatch.setattr(ray_executor, "_usable_cores_of", lambda nodes: [16, 4])
    fit = partial(ray_executor.fit_threads, what="replicas", threads=None, needs_gpu=False)
    assert [fit(count) for count in (1, 2, 5, 40)] == [(16, 32), (8, 16), (4, 8), (1, 1)]
    assert fit(2, ranks=2) == (4, 8)
    assert fit(1, threads=32) == (32, 32)


def test_ranks_get_the_drivers_nccl_settings(cluster, monkeypatch):
    monkeypatch.setenv("NCCL_DEBUG", "INFO")
    (rank,) = ray_executor.launch(1, 1, needs_gpu=False)
    try:
        assert ray.get(rank._actor.__ray_call__.remote(lambda _: os.getenv("NCCL_DEBUG"))) == "INFO"
    finally:
        rank.kill()


def test_a_deleted_sessions_blocks_leave_other_hosts(cluster, state, monkeypatch):
    """This host passes for another, and the replica's own disk is left out."""
    files = BlockFiles(state / "blocks", 10**6)
    for owner, key in (("session a", b"a" * 32), ("session b", b"b" * 32)):
        files.write(key, b"block")
        files.claim(owner, [key])
    monkeypatch.setattr(DiskCache, "forget", lambda *_: None)
    monkeypatch.setattr(ray.runtime_context.RuntimeContext, "get_node_id", lambda _: "elsewhere")
    with closing(ClusterDiskCache(Options(state_dir=state))) as disk:
        disk.forget("session a")
    assert [files.has(key * 32) for key in (b"a", b"b")] == [False, True]


def test_replicas_keep_conversations_and_outlive_each_other(cluster, llama, tmp_path):
    save_adapter(llama, tmp_path / "tuned")
    command = [sys.executable, "-m", "warmline", "serve", llama, "--replicas", "2", "--port", "0"]
    command += ["--state-dir", tmp_path, "--lora-dir", tmp_path, "--disk-cache-bytes", "0"]
    environment = os.environ | {"RAY_ADDRESS": cluster}
    with psutil.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as server:
        try:
            printed = ""
            while not (found := re.search("Serving .* at (.*)", printed)):
                line = server.stderr.readline()
                assert line, printed
                printed += line
            url = found[1]
            with httpx.Client(base_url=url, timeout=60) as http:
                check_replicas(http)
        finally:
            server.terminate()


def check_replicas(http):
    def turn(id, **fields):
        messages = [{"role": "user", "content": f"I am {id}, and here is what I ask."}]
        body = {"session_id": id, "messages": messages, "max_tokens": 8, "ignore_eos": True}
        return http.post("/v1/chat/completions", json=body | fields)

    ids = [http.post("/v1/sessions").json()["id"] for _ in range(14)]
    homes = {id: turn(id).headers["x-warmline-replica"] for id in ids}
    assert len(set(homes.values())) == 2
    http.post(
        "/v1/load_lora_adapter", json={"lora_name": "t", "lora_path": "tuned"}
    ).raise_for_status()
    for id in ids:
        response = turn(id)
        assert response.headers["x-warmline-replica"] == homes[id]
        assert response.json()["usage"]["prompt_tokens_details"]["cached_tokens"] >= 32
        assert turn(id, model="t", stream=True).text.endswith("data: [DONE]\n\n")

    psutil.Process(int(homes[ids[0]].partition("/")[2])).kill()
    wait_until(lambda: turn(ids[0], model="t").status_code == 200)
    assert len(http.get(f"/v1/sessions/{ids[0]}").raise_for_status().json()["messages"]) == 8
    assert http.post("/v1/chat/completions", json={"messages": 5}).status_code == 400
