"""Quantised checkpoints, run as stored: close to their decoded weights, and never copied."""

import random

import pytest

import prequantized
import tiny
from checks import bits, divergence, greedy, prompt_table
from families import save_family
from gguf_files import Contents
from prequantized import CASES, save_pair
from warmline import LLM
from warmline.runtime.options import Options

PROMPT = tiny.random_tokens(random.Random(0), 40)
SCORED = greedy(4, logprobs=5, prompt_logprobs=5)


def assert_close_to_its_decoded_weights(model, formats, **options):
    with LLM(model, dtype="float32", threads=1) as llm:
        exact = prompt_table(llm, PROMPT)
    with LLM(model, threads=1, **options) as llm:
        assert formats <= set(llm.precision_plan.values())
        assert divergence(exact, prompt_table(llm, PROMPT)) < 2e-3
        return llm.precision_plan


@pytest.mark.parametrize(
    "case", ["awq", "gptq act-order", "gptq dynamic", "w8a8", "mixed groups", "block fp8 ragged"]
)
def test_each_layout_runs_as_stored(case, tmp_path):
    source = tiny.save_llama(tmp_path / "float", **prequantized.SIZES)
    stored, _ = save_pair(source, tmp_path, *CASES[case][:2])
    assert_close_to_its_decoded_weights(stored, CASES[case][2])


def test_each_expert_may_have_its_own_order_of_inputs_on_any_rank(tmp_path):
    source = save_family(
        "qwen3_moe", tmp_path / "float", **prequantized.SIZES, moe_intermediate_size=128
    )
    stored, _ = save_pair(source, tmp_path, *CASES["w4a16 asymmetric act-order"][:2])
    plan = assert_close_to_its_decoded_weights(stored, {"uint4_g32"})
    assert {dtype for name, dtype in plan.items() if ".experts." in name} == {"uint4_g32"}
    found = []
    for ranks in (1, 2):
        with LLM(stored, threads=1, tensor_parallel_size=ranks, disk_cache_bytes=0) as llm:
            found.append(bits(llm.generate(PROMPT, SCORED)[0]))
    assert found[0] == found[1]


@pytest.fixture(scope="module")
def gguf_file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    source = tiny.save_llama(folder / "float", **prequantized.SIZES, tie_word_embeddings=True)
    return Contents(source).write(folder / "model.gguf", "Q5_1")


def test_stored_float_and_requantised_modules_mix_within_a_stage(gguf_file):
    options = {"keep_in_fp32": ["k_proj"], "precision": {"v_proj": "int8"}}
    plan = assert_close_to_its_decoded_weights(gguf_file, {"q5_1"}, **options)
    attention = [plan[f"model.layers.0.self_attn.{name}_proj"] for name in "qkvo"]
    assert attention == ["q5_1", "float32", "int8", "q5_1"]
    assert plan["model.embed_tokens"] == plan["lm_head"] == "q5_1"


def test_stored_weights_take_no_more_memory_than_the_file_and_no_disk(gguf_file, tmp_path):
    with LLM(gguf_file, threads=1, state_dir=tmp_path) as llm:
        assert llm._loaded.plan.memory.weights < gguf_file.stat().st_size
    kept = (Options(state_dir=tmp_path).cache_dir / "weights").iterdir()
    assert sum(file.stat().st_size for file in kept) < 1000
