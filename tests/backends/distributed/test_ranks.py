"""Tensor parallelism on this host."""

import random
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import tiny
from checks import SMOLLM, assert_idle, bits, cache_bytes, greedy, wait_until
from drafting import save_head
from serving import MODEL, serving
from tuning import save_adapter
from warmline import LLM, SamplingParams, StructuredOutputsParams
from warmline.backends.distributed import backend as group
from warmline.errors import EngineError
from workloads import ALONE, random_requests

PROMPT = tiny.random_tokens(random.Random(0), 70)


def rank_processes(llm):
    return [psutil.Process(rank._process.pid) for rank in llm._loaded.engine.backend._ranks]


@pytest.mark.parametrize(("ranks", "rounds"), [(2, 1), (2, 8), (3, 1), (3, 8)])
def test_any_size_gives_the_bits_of_one_rank(ranks, rounds, llama, gpt2):
    model = llama if ranks == 2 else gpt2
    prompts, params = random_requests(random.Random(rounds), 8)
    params[0] = SamplingParams(
        seed=0, structured_outputs=StructuredOutputsParams(regex="[a-f]{20}")
    )
    with LLM(model, **ALONE) as llm:
        alone = [*map(bits, llm.generate(prompts, params))]
    options = {"tensor_parallel_size": ranks, "num_scheduler_steps": rounds}
    with LLM(model, **options, kv_cache_memory_bytes=cache_bytes(model, 40, **options)) as llm:
        cancelled = llm.stream(PROMPT, greedy(400))
        next(cancelled)
        results = llm._loaded.run(requests := llm._requests(prompts, params, None))
        first = next(results)
        cancelled.close()
        by_id = {result.request_id: result for result in (first, *results)}
        assert [bits(by_id[request.id]) for request in requests] == alone
        assert_idle(llm)


def test_nine_heads_split_unevenly_and_each_rank_has_only_its_share(smollm):
    params = SamplingParams(max_tokens=12, seed=3, logprobs=2)
    with LLM(SMOLLM, tensor_parallel_size=2, disk_cache_bytes=0) as llm:
        assert bits(llm.generate("Once upon", params)[0]) == bits(
            smollm.generate("Once upon", params)[0]
        )
        plans = llm._loaded.plan.rank_plans
    whole, table = smollm._loaded.plan.memory.weights, 49152 * 576 * 2
    assert plans[1].blocks[0].size == 2 * plans[0].blocks[0].size
    assert sum(plan.needs.weights - table for plan in plans) < 1.02 * (whole - table)


@pytest.mark.parametrize("kind", ["eagle3", "eagle", "medusa", "mlp_speculator"])
def test_each_head_and_adapters_of_every_part(kind, llama, tmp_path):
    save_head(llama, kind, tmp_path / "head")
    targets = {
        "target_modules": ["embed_tokens", "lm_head", "k_proj", "down_proj"],
        "use_dora": True,
    }
    save_adapter(llama, tmp_path / "a", **targets, modules_to_save=["norm", "up_proj"])
    options = {"lora_modules": {"a": tmp_path / "a"}, "speculative_model": tmp_path / "head"}
    results = []
    for ranks in (1, 2):
        with LLM(llama, **options, num_speculative_tokens=3, tensor_parallel_size=ranks) as llm:
            results.append(llm.generate([PROMPT] * 2, greedy(30, logprobs=1), ["a", None]))
    one, two = ([(bits(r), r.metrics.num_accepted_tokens) for r in each] for each in results)
    assert one == two


@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
def test_a_session_and_its_blocks_move_between_sizes(name, family_folder, tmp_path):
    replies = []
    for ranks in (2, 1, 3):
        with LLM(family_folder(name), tensor_parallel_size=ranks, state_dir=tmp_path) as llm:
            held = len(llm.session("s").token_ids)
            replies.append(llm.session("s").send("Tell me more of that.", greedy(30, logprobs=1)))
            assert replies[-1].num_cached_tokens >= held - 17
    with LLM(family_folder(name), **ALONE) as llm:
        for reply in replies:
            assert bits(llm.generate(reply.prompt_token_ids, greedy(30, logprobs=1))[0]) == bits(
                reply
            )


@pytest.mark.parametrize(
    ("number", "cause"), [(signal.SIGKILL, "died"), (signal.SIGSTOP, "has not answered")]
)
def test_a_lost_rank_fails_its_requests_and_the_group_restarts(
    number, cause, llama, tmp_path, monkeypatch
):
    monkeypatch.setattr(group, "SILENT_SECONDS", 1)
    save_adapter(llama, tmp_path / "a")
    with LLM(
        llama, tensor_parallel_size=2, state_dir=tmp_path, lora_modules={"a": tmp_path / "a"}
    ) as llm:
        chat = llm.session(adapter="a")
        chat.send("Hello", greedy(5))
        expected, old = chat.fork().send("Go on", greedy(20, logprobs=1)), rank_processes(llm)
        backend = llm._loaded.engine.backend
        submit = backend.submit

        def fatal(step):
            del backend.submit
            old[1].send_signal(number)
            submit(step)

        backend.submit = fatal
        with pytest.raises(EngineError, match=f"rank 1 {cause}"):
            chat.send("Go on", greedy(20))
        assert len(chat.messages) == 2
        assert bits(chat.send("Go on", greedy(20, logprobs=1))) == bits(expected)
        assert not any(process.is_running() for process in old)


def test_a_rank_that_dies_while_idle_costs_no_request(llama):
    with serving(llama, tensor_parallel_size=2) as server:
        body = {"model": MODEL, "prompt": PROMPT, "temperature": 0, "max_tokens": 8}
        before = server.http.post("/v1/completions", json=body).json()["choices"]
        rank_processes(server)[0].kill()
        wait_until(lambda: server._loaded.engine.backend.is_lost)
        assert server.http.post("/v1/completions", json=body).json()["choices"] == before


def test_an_adapter_that_a_restart_cannot_read_fails_only_its_own_requests(llama, tmp_path):
    with LLM(
        llama, tensor_parallel_size=2, lora_modules={"a": save_adapter(llama, tmp_path)}
    ) as llm:
        save_adapter(llama, tmp_path, seed=1)
        rank_processes(llm)[0].kill()
        wait_until(lambda: llm._loaded.engine.backend.is_lost)
        with pytest.raises(ValueError, match="have changed") as raised:
            llm.generate([PROMPT] * 2, greedy(4), ["a", None])
    assert raised.value.outputs[1].finished


def test_a_killed_driver_leaves_nothing_behind_not_even_a_stopped_rank(llama):
    script = (
        "import sys, warmline\n"
        "llm = warmline.LLM(sys.argv[1], tensor_parallel_size=2)\n"
        "print(flush=True)\n"
        "while True: llm.generate([[5]] * 8)"
    )
    before = set(Path("/dev/shm").glob("*"))
    with psutil.Popen([sys.executable, "-c", script, llama], stdout=subprocess.PIPE) as driver:
        driver.stdout.readline()
        children = driver.children()
        stopped = next(child for child in children if "mp_rank" in " ".join(child.cmdline()))
        if sys.platform == "linux":
            stopped.suspend()
            wait_until(lambda: stopped.status() == psutil.STATUS_STOPPED)
        driver.kill()

    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert len(children) == 3  # the ranks, and the template's process
    wait_until(lambda: all(map(is_gone, children)))
    wait_until(lambda: set(Path("/dev/shm").glob("*")) <= before)  # other tests' files come and go


def test_more_ranks_than_cores_warns(llama, caplog, monkeypatch):
    monkeypatch.setattr("warmline.runtime.startup.usable_cores", lambda: 1)
    LLM(llama, tensor_parallel_size=2).close()
    assert "more threads than the 1 usable cores" in caplog.text


def test_a_missing_extra_names_its_command(llama, monkeypatch):
    monkeypatch.setattr("warmline.errors.find_spec", lambda module: None)
    with pytest.raises(ValueError, match=r"pip install '\.\[ray\]'"):
        LLM(llama, tensor_parallel_size=2, distributed_executor_backend="ray")
