"""Times OpenVINO, inside its own environment: MODEL THREADS. A line of loads in, rates out."""

import json
import sys
import time
from pathlib import Path

import numpy as np
import openvino
import openvino_genai as genai


def main() -> None:
    model, threads = Path(sys.argv[1]), int(sys.argv[2])
    vocabulary = json.loads((model / "config.json").read_text())["vocab_size"]
    scheduler = genai.SchedulerConfig()
    scheduler.cache_size = 1  # GB
    scheduler.max_num_batched_tokens = 512
    scheduler.enable_prefix_caching = False
    properties = {"INFERENCE_NUM_THREADS": threads}
    pipeline = genai.ContinuousBatchingPipeline(model, scheduler, "CPU", properties)
    random = np.random.default_rng(0)

    def tokens_a_second(streams: int, prompt_tokens: int, new_tokens: int) -> float:
        config = genai.GenerationConfig(max_new_tokens=new_tokens + 1, ignore_eos=True)
        prompts = random.integers(vocabulary, size=(streams, 1, prompt_tokens))
        handles = [
            pipeline.add_request(index, openvino.Tensor(prompt), config)
            for index, prompt in enumerate(prompts)
        ]
        started = time.monotonic()
        pipeline.step()  # reads every prompt
        read = time.monotonic()
        steps = 0
        while pipeline.has_non_finished_requests():
            pipeline.step()
            steps += 1
        ended = time.monotonic()
        assert steps == new_tokens
        assert all(len(handle.read_all()[0].generated_ids) == new_tokens + 1 for handle in handles)
        return streams * new_tokens / (ended - read) if steps else prompts.size / (read - started)

    for round, loads in enumerate(map(json.loads, sys.stdin)):
        for load in () if round else loads:  # compiles kernels for these shapes
            tokens_a_second(*load[:2], min(load[2], 2))
        tokens_a_second(1, 16, 2)  # in case idle weights were paged out
        print(json.dumps([tokens_a_second(*load) for load in loads]), flush=True)


if __name__ == "__main__":
    main()
