"""Five models under a budget for two, and 16 clients that pick among them and their adapters.

Fails unless each reply equals that model's alone, every client and model is served throughout,
/health stays prompt, and the server's resident memory stays inside the budget. The models are
random, and 100 MB each, so that one which stayed in memory would show.
"""

import argparse
import asyncio
import json
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import httpx
import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))

import tiny
from checks import greedy
from serving import serving_process
from tuning import save_adapter
from warmline import LLM
from warmline.backends.memory import MARGIN
from warmline.runtime.loader import ModelPlan
from warmline.runtime.options import Options

CLIENTS, TOKENS = 16, 6
SHAPE = {"hidden_size": 512, "num_hidden_layers": 8, "num_attention_heads": 8, "head_dim": 64}
OPTIONS = {"dtype": "float32", "kv_cache_memory_bytes": 10**7, "max_num_batched_tokens": 64}
PROMPTS = [tiny.random_tokens(random.Random(seed), 18 + seed) for seed in range(4)]


def make_models(folder):
    models = {}
    for index in range(5):
        path = tiny.save_llama(folder / f"m{index}", intermediate_size=1536 + 16 * index, **SHAPE)
        adapters = {f"a{index}": str(save_adapter(path, folder / f"a{index}"))} if index % 2 else {}
        models[f"m{index}"] = {"model": str(path), "lora_modules": adapters} | OPTIONS
    return models


def replies_alone(models, state):
    """By name and prompt, each token's log probability; and the largest memory plan."""
    expected, largest = {}, 0
    for name, entry in models.items():
        options = {key: value for key, value in entry.items() if key != "model"}
        largest = max(largest, ModelPlan(entry["model"], Options(**options)).memory.total - MARGIN)
        with LLM(entry["model"], state_dir=state, enable_prefix_caching=False, **options) as llm:
            for adapter in (None, *entry["lora_modules"]):
                results = llm.generate(PROMPTS, greedy(TOKENS, logprobs=0), adapter=adapter)
                replies = (result.outputs[0] for result in results)
                expected[adapter or name] = [
                    [row[token].logprob for token, row in zip(r.token_ids, r.logprobs, strict=True)]
                    for r in replies
                ]
    return expected, largest


async def load(url, server, expected, seconds):
    deadline, served, waits, health, memory = time.monotonic() + seconds, Counter(), [], [], []

    async def client(http, number):
        rng = random.Random(number)
        while (started := time.monotonic()) < deadline:
            name, index = rng.choice(list(expected)), rng.randrange(len(PROMPTS))
            body = {"model": name, "prompt": PROMPTS[index], "max_tokens": TOKENS, "logprobs": 0}
            reply = await http.post(
                "/v1/completions", json=body | {"temperature": 0, "ignore_eos": True}
            )
            scores = reply.raise_for_status().json()["choices"][0]["logprobs"]["token_logprobs"]
            assert scores == expected[name][index], name
            waits.append(time.monotonic() - started)
            served.update([name, number])

    async def watch(http):
        while (started := time.monotonic()) < deadline:
            (await http.get("/health")).raise_for_status()
            health.append(time.monotonic() - started)
            memory.append(server.memory_info().rss)
            await asyncio.sleep(0.1)

    async with httpx.AsyncClient(base_url=url, timeout=120, trust_env=False) as http:
        await asyncio.gather(watch(http), *(client(http, number) for number in range(CLIENTS)))
        loads = (await http.get("/metrics")).text.split("\nwarmline:model_loads ")[1].split()[0]
    return served, sorted(waits), max(health), memory, float(loads)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    seconds = 60 * parser.parse_args().minutes
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        models = make_models(folder)
        expected, largest = replies_alone(models, folder / "state")
        budget = MARGIN + int(2.2 * largest)
        config = {"models": models, "state_dir": str(folder / "state"), "max_memory": budget}
        (folder / "serve.yaml").write_text(json.dumps(config | {"log_level": "error"}))
        with serving_process("--config", folder / "serve.yaml") as (process, url):
            served, waits, health, memory, loads = asyncio.run(
                load(url, psutil.Process(process.pid), expected, seconds)
            )
    by_client, by_model = ([served[key] for key in keys] for keys in (range(CLIENTS), expected))
    half = len(memory) // 2
    print(f"{len(waits)} replies, each equal to its model's alone, over {loads:.0f} loads")
    print(
        f"{min(by_client)} to {max(by_client)} a client, {min(by_model)} to {max(by_model)} a model"
    )
    print(f"waits: median {waits[len(waits) // 2]:.2f} s, longest {waits[-1]:.2f} s")
    print(f"slowest /health: {health:.2f} s")
    peaks = " and ".join(f"{max(part) / 1e6:.0f}" for part in (memory[:half], memory[half:]))
    print(f"peak memory in each half: {peaks} MB, of {budget / 1e6:.0f} MB")
    assert min(by_client + by_model) > 0
    assert waits[-1] < seconds / 2, "a request starved"
    assert max(memory) <= budget
    assert health < 1


if __name__ == "__main__":
    main()
