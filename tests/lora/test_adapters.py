"""Many adapters in one engine: exactness, paging, fairness, changes and refusals."""

import random
import shutil
import threading
import tracemalloc

import numpy as np
import openai
import pytest
from safetensors.numpy import load_file, save_file

import tiny
from checks import assert_idle, bits, cache_bytes, greedy, record_steps, wait_until
from commands import GREEDY, texts, warmline
from serving import MODEL, serving
from tuning import save_adapter
from warmline import LLM, LoadError, LoRARequest, NotFoundError
from workloads import ALONE, random_requests

PROMPT = tiny.random_tokens(random.Random(0), 40)
REPLY = greedy(12, logprobs=1)
WEIGHTS = "adapter_model.safetensors"


@pytest.fixture(scope="module")
def folders(llama, tmp_path_factory):
    kinds = [
        {"r": 2},
        {"r": 20, "target_modules": "all-linear"},
        {"use_dora": True},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"modules_to_save": ["lm_head", "norm"]},
    ]
    root = tmp_path_factory.mktemp("adapters")
    return {
        name: save_adapter(llama, root / name, seed, 0.2, **kind)
        for seed, (name, kind) in enumerate(zip("abcde", kinds, strict=True))
    }


@pytest.fixture(scope="module")
def replies(llama, folders):
    with LLM(llama, lora_modules=folders, **ALONE) as llm:
        found = {name: bits(llm.generate(PROMPT, REPLY, name)[0]) for name in (*folders, None)}
    assert len({repr(reply) for reply in found.values()}) == len(found)
    return found


@pytest.fixture
def copied(folders, tmp_path):
    return shutil.copytree(folders["a"], tmp_path / "adapter")


def pool_of(llm):
    return llm._loaded.engine.scheduler.lora_slots


@pytest.mark.parametrize("seed", range(12))
def test_any_mix_equals_each_request_alone(seed, llama, folders):
    rng = random.Random(seed)
    prompts, params = random_requests(rng, rng.choice([3, 14]))
    names = rng.choices([*folders, None], k=len(prompts))
    shared = {"lora_modules": folders, "dtype": rng.choice(["int8", "float32"])}
    with LLM(llama, **shared, **ALONE) as llm:
        alone = [bits(llm.generate(*each)[0]) for each in zip(prompts, params, names, strict=True)]
    most = rng.choice([1, 2, 5])
    with LLM(
        llama,
        **shared,
        max_loras=most,
        max_cpu_loras=most + rng.choice([0, 1]),
        threads=rng.choice([1, 3]),
        max_num_seqs=rng.choice([2, 64]),
        max_num_batched_tokens=rng.choice([17, 512]),
        kv_cache_memory_bytes=cache_bytes(llama, rng.choice([22, 500]), dtype=shared["dtype"]),
    ) as llm:
        steps = record_steps(llm)
        for _ in ("cold", "warm"):
            results = llm.generate(prompts, params, names)
            assert [*map(bits, results)] == alone
            assert [result.adapter for result in results] == names
        assert_idle(llm)
        assert max(len(set(step.adapter_slots) - {-1}) for step in steps) <= most
        assert max(step.adapter_slots.max() for step in steps) <= most


def test_the_caches_keep_adapters_apart(llama, folders, replies, tmp_path):
    for cached in (0, 32):  # the second time, from the disk and under other names
        renamed = {f"{name}{cached}": folder for name, folder in folders.items()}
        with LLM(llama, lora_modules=renamed, state_dir=tmp_path) as llm:
            for name in ("a", "b", None):
                (result,) = llm.generate(PROMPT, REPLY, name and f"{name}{cached}")
                assert (result.num_cached_tokens, bits(result)) == (cached, replies[name])


def test_a_rare_adapter_does_not_starve(llama, folders):
    names = ["a", "a", "b", *["a"] * 60]
    params = [greedy(3 + index % 7) for index in range(len(names))]
    with LLM(llama, lora_modules=folders, max_loras=1, max_num_seqs=4) as llm:
        results = llm.generate([PROMPT] * len(names), params, names)
    rare = results[2].metrics.finished_time
    assert 2 < sum(result.metrics.finished_time < rare for result in results) <= 2 + 4


def test_others_go_on_while_an_adapter_is_read(llama, folders, replies):
    with LLM(llama, lora_modules=folders, max_cpu_loras=1) as llm:
        backend, may_read, results = llm._loaded.engine.backend, threading.Event(), []
        load = backend.load_adapter
        backend.load_adapter = lambda *arguments: (may_read.wait(), load(*arguments))
        waiter = threading.Thread(target=lambda: results.extend(llm.generate(PROMPT, REPLY, "b")))
        waiter.start()
        wait_until(lambda: pool_of(llm).page_ins == 2)
        assert bits(llm.generate(PROMPT, REPLY)[0]) == replies[None]
        may_read.set()
        waiter.join()
    assert bits(results[0]) == replies["b"]


def test_requests_in_flight_keep_their_weights(llama, folders, replies, copied):
    with LLM(llama, lora_modules={"x": copied}, num_scheduler_steps=1) as llm:
        expected = llm.generate(PROMPT, greedy(400), "x")[0].outputs[0].token_ids
        stream = llm.stream(PROMPT, greedy(400), "x")
        tokens = next(stream).outputs[0].token_ids
        shutil.copytree(folders["b"], copied, dirs_exist_ok=True)
        llm.load_adapter("x", copied)
        assert bits(llm.generate(PROMPT, REPLY, "x")[0]) == replies["b"]
        llm.unload_adapter("x")
        assert tokens + [t for piece in stream for t in piece.outputs[0].token_ids] == expected
        wait_until(lambda: not pool_of(llm).resident)
        with pytest.raises(NotFoundError, match="no adapter 'x'"):
            llm.generate(PROMPT, REPLY, "x")


def test_files_that_change_while_paged_out_are_not_misread(llama, folders, replies, copied):
    with LLM(llama, lora_modules={"c": folders["c"], "x": copied}, max_cpu_loras=1) as llm:
        shutil.copytree(folders["b"], copied, dirs_exist_ok=True)
        with pytest.raises(LoadError, match=r"'x'.*have changed"):
            llm.generate(PROMPT, REPLY, "x")
        assert bits(llm.generate(PROMPT, REPLY, "c")[0]) == replies["c"]
        shutil.copytree(folders["a"], copied, dirs_exist_ok=True)
        assert bits(llm.generate(PROMPT, REPLY, "x")[0]) == replies["a"]


def test_a_session_keeps_its_adapter(llama, folders, tmp_path):
    with LLM(llama, lora_modules=folders, state_dir=tmp_path) as llm:
        first = llm.session("s", adapter="b").send("Hello", REPLY)
        assert bits(first) == bits(llm.chat([{"role": "user", "content": "Hello"}], REPLY, "b")[0])
    with LLM(llama, state_dir=tmp_path) as llm:
        session = llm.session("s")
        with pytest.raises(NotFoundError, match="no adapter 'b'"):
            session.send("Again", REPLY)
        session.adapter = None
        assert (session.send("Again", REPLY).adapter, len(session.messages)) == (None, 4)


def test_vllms_names(llama, folders, replies):
    with LLM(llama, enable_lora=True, max_lora_rank=8) as llm:
        for name in "ac":
            request = LoRARequest("same name", 1, str(folders[name]))
            assert bits(llm.generate(PROMPT, REPLY, lora_request=request)[0]) == replies[name]
        with pytest.raises(ValueError, match="two paths"):
            llm.generate([PROMPT] * 2, lora_request=[request, LoRARequest("same name", 2, "b")])
        with pytest.raises(LoadError, match="rank of 20"):
            llm.load_adapter("b", folders["b"])


def test_the_memory_plan_counts_the_largest_that_can_be_resident(llama, folders, monkeypatch):
    with LLM(llama, lora_modules=folders, max_cpu_loras=2) as llm:
        sizes = sorted(adapter.size for adapter in llm._loaded.plan.adapters)
        assert llm._loaded.plan.memory.adapters == sum(sizes[-2:])
    with LLM(llama, kv_cache_memory_bytes=10**6) as llm:
        needed = llm._loaded.plan.memory.total
    monkeypatch.setattr("warmline.backends.native.plan.free_memory", lambda: needed + 1000)
    with LLM(llama, kv_cache_memory_bytes=10**6) as llm, pytest.raises(LoadError, match="memory"):
        llm.load_adapter("b", folders["b"])


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_paging_an_adapter_in_stays_inside_the_memory_plan(dtype, llama, tmp_path):
    save_adapter(llama, tmp_path, r=256, target_modules="all-linear")
    stored = load_file(tmp_path / WEIGHTS)
    save_file({name: values.astype(dtype) for name, values in stored.items()}, tmp_path / WEIGHTS)
    with LLM(llama, lora_modules={"a": tmp_path}, threads=1) as llm:
        llm.generate(PROMPT, REPLY, "a")
        plan = llm._loaded.plan
        tracemalloc.start()
        llm._loaded.engine.backend.load_adapter(1, plan.adapters[0])
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert plan.memory.adapters < peak <= plan.memory.paging < 3 * peak


def config(**fields):
    return lambda folder: tiny.edit_json(folder / "adapter_config.json", **fields)


def tensors(change):
    def edit(folder):
        stored = load_file(folder / WEIGHTS)
        key = min(stored)
        save_file(change(key, stored.pop(key)) | stored, folder / WEIGHTS)

    return edit


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (config(init_lora_weights="pissa_niter_4"), "pissa_niter_4.*altered base"),
        (config(init_lora_weights="olora"), "olora"),
        (config(peft_type="IA3"), "IA3"),
        (config(layer_replication=[[0, 2]]), "layer_replication"),
        (config(alora_invocation_tokens=[1]), "alora_invocation_tokens"),
        (config(r=4), r"shape \[\d+, \d+\]"),
        (config(lora_alpha="x"), "lora_alpha"),
        (config(rank_pattern={"(": 2}), "rank_pattern"),
        (config(use_dora=True), "lacks its lora_magnitude_vector"),
        (tensors(lambda key, values: {}), "lacks its lora_A"),
        (tensors(lambda key, values: {key: values * np.nan}), "not finite"),
        (tensors(lambda key, values: {key: values.astype(np.int8)}), "I8"),
        (tensors(lambda key, values: {key: values[:, 1:].copy()}), "another base model"),
        (tensors(lambda key, v: {key: v, key.replace(".0.", ".7."): v}), "matches no module"),
        (lambda folder: (folder / WEIGHTS).write_bytes(b"\x08"), "truncated"),
        (lambda folder: (folder / WEIGHTS).rename(folder / "adapter_model.bin"), "Pickled"),
        (shutil.rmtree, "no folder"),
    ],
)
def test_a_bad_adapter_is_refused_and_replaces_nothing(
    llm, folders, replies, copied, damage, cause
):
    llm.load_adapter("x", folders["b"])
    damage(copied)
    with pytest.raises(LoadError, match=cause):
        llm.load_adapter("x", copied)
    assert bits(llm.generate(PROMPT, REPLY, "x")[0]) == replies["b"]


def test_a_list_of_the_wrong_length(llm):
    with pytest.raises(ValueError, match="2 prompts but 3 adapters"):
        llm.generate(["a", "b"], REPLY, [None] * 3)


def test_the_prompts_file_and_bench(llama, folders, tmp_path):
    with LLM(llama, lora_modules=folders) as llm:
        expected = [r.outputs[0].text for r in llm.generate(["Hi"] * 2, greedy(8), ["b", "a"])]
    (tmp_path / "a.jsonl").write_text('{"prompt": "Hi", "adapter": "b"}\n"Hi"')
    flags = ("--lora-modules", f"a={folders['a']}", f"b={folders['b']}")
    file = ("-f", tmp_path / "a.jsonl", "--adapter", "a")
    assert texts(warmline("generate", llama, *flags, *file, *GREEDY)) == expected
    assert "4 streams, adapters" in warmline("bench", llama, *flags, "--prompt-tokens", "32")


def test_over_http(llama, folders, tmp_path):
    def ask(model):
        hello = {"model": model, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8}
        reply = server.openai.chat.completions.create(**hello, temperature=0)
        return reply.choices[0].message.content

    def post(verb, **body):
        return server.http.post(f"/v1/{verb}_lora_adapter", json={"lora_name": "x"} | body)

    shutil.copytree(folders["b"], tmp_path / "b")
    (tmp_path / "link").symlink_to(folders["b"])
    with serving(llama, lora_dir=tmp_path, lora_modules={"b": folders["b"]}) as server:
        assert post("load", lora_path="b").status_code == 200
        listed = [(model.id, model.parent) for model in server.openai.models.list()]
        assert listed == [(MODEL, None), ("b", MODEL), ("x", MODEL)]
        assert ask("x") == ask("b") != ask(MODEL)
        assert 'adapter_tokens_total{adapter="x"} 8' in server.http.get("/metrics").text
        for path in (str(folders["b"]), "link", "..", "b/../..", "\0", "org/name", "x" * 9000):
            assert "--lora-dir" in post("load", lora_path=path).json()["error"]["message"]
        assert post("load", lora_name=MODEL, lora_path="b").status_code == 400

        server.http.post("/v1/sessions", json={"id": "s", "adapter": "b"})
        turn = {"session_id": "s", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
        assert server.http.post("/v1/chat/completions", json=turn).json()["model"] == "b"
        server.openai.responses.create(model="x", input="Hi", max_output_tokens=2)
        server.anthropic.messages.create(model="x", messages=turn["messages"], max_tokens=2)
        server.http.post("/v1/completions", json={"model": "x", "prompt": "Hi"})
        assert 'adapter_requests_total{adapter="x"} 4' in server.http.get("/metrics").text

        assert [post("unload").status_code for _ in range(2)] == [200, 404]
        with pytest.raises(openai.NotFoundError):
            ask("x")
    with serving(llama) as server:
        assert post("load", lora_path=str(folders["b"])).status_code == 403
