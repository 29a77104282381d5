"""The experts' stage schedules its groups in three ways, which must agree to the bit."""

import random

import pytest

import tiny
from checks import bits, greedy, largest_error
from families import save_family
from tuning import STACKS, reference_adapter, save_adapter
from warmline import LLM

PROMPTS = [tiny.random_tokens(random.Random(length), length) for length in (170, 130, 1)]
A_TASK_EACH = {"num_experts": 40, "num_experts_per_tok": 3}
BEYOND_THE_WORKSPACE = {"num_experts": 3, "moe_intermediate_size": 15_000, "hidden_size": 8}


@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [(A_TASK_EACH, "float32"), (A_TASK_EACH, "int8"), (BEYOND_THE_WORKSPACE, "float32")],
)
def test_a_whole_batch_gives_the_bits_of_a_few_rows_at_a_time(sizes, dtype, tmp_path):
    model = save_family("qwen3_moe", tmp_path / "model", **sizes)
    tuned = save_adapter(model, tmp_path / "tuned", target_modules=[], target_parameters=STACKS)
    options = {"dtype": dtype, "lora_modules": {"tuned": tuned}, "enable_prefix_caching": False}
    params, found = greedy(2, logprobs=2, prompt_logprobs=2), []
    for rows in (512, 3):
        with LLM(model, max_num_batched_tokens=rows, threads=2, **options) as llm:
            found.append(llm.generate(PROMPTS, params, ["tuned", None, "tuned"]))
    assert [*map(bits, found[0])] == [*map(bits, found[1])]
    if dtype == "float32":
        assert largest_error(found[0][0], reference_adapter(model, tuned)) < 2e-3
