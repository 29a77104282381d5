"""A client of llama.cpp's server."""

import random
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter

import httpx

from warmline.tools.bench.speed import Load


class LlamaServer:
    def __init__(self, client: httpx.Client) -> None:
        self.client = client

    def complete(self, prompt: list[int], new_tokens: int, **fields: object) -> dict:
        body = {"prompt": prompt, "n_predict": new_tokens, "temperature": 0, "cache_prompt": False}
        return self.client.post("/completion", json=body | fields).raise_for_status().json()

    def speed(self, load: Load, with_adapters: bool) -> float:
        """Stream i uses adapter i. The time of the prompts alone is measured, and left out."""

        def seconds(new_tokens: int) -> float:
            def one(stream: int) -> None:
                prompt = random.choices(range(100, 40000), k=load.prompt_tokens)
                lora = [{"id": stream, "scale": float(with_adapters)}]
                self.complete(prompt, new_tokens, ignore_eos=True, lora=lora)

            started = perf_counter()
            with ThreadPoolExecutor(load.streams) as pool:
                list(pool.map(one, range(load.streams)))
            return perf_counter() - started

        return load.streams * load.new_tokens / (seconds(1 + load.new_tokens) - seconds(1))
