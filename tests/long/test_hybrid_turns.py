"""Under its publisher's template, from llama.cpp's checkout, a hybrid reads no turn twice."""

import pytest

from checks import greedy, record_steps, rows_in
from converter import LLAMA_CPP, needs_llama_cpp
from families import save_family
from warmline import LLM
from warmline.chat.prompt import common_length

pytestmark = needs_llama_cpp

TEMPLATES = {
    "ibm-granite-granite-4.0": "granitemoehybrid",
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": "nemotron_h",
    "NVIDIA-Nemotron-Nano-v2": "nemotron_h",
    "LFM2.5-Instruct": "lfm2",
    "LFM2-8B-A1B": "lfm2_moe",
    "LFM2.5-8B-A1B": "lfm2_moe",
    "Qwen3-Coder": "qwen3_next",
}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
QUESTION = [{"role": "user", "content": "What is in the next file? " * 4}]
ANSWER = [{"role": "assistant", "content": "Not much.", "reasoning_content": "Let me see. " * 5}]
TOOL_ROUND = [
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "A few lines of text. " * 3},
]


@pytest.mark.parametrize("template", TEMPLATES)
def test_each_turn_computes_only_what_it_shares_with_no_earlier_one(template, tmp_path):
    model = save_family(TEMPLATES[template], tmp_path, max_position_embeddings=4096)
    source = (LLAMA_CPP / f"models/templates/{template}.jinja").read_text()
    (model / "chat_template.jinja").write_text(source)
    messages, prompts = [], []
    with LLM(model, disk_cache_bytes=0, threads=1) as llm:
        steps = record_steps(llm)
        for more in (QUESTION, ANSWER + QUESTION, TOOL_ROUND, TOOL_ROUND, ANSWER + QUESTION):
            messages += more
            steps.clear()
            (result,) = llm.chat(messages, greedy(1, logprobs=0), tools=TOOLS)
            prompt = result.prompt_token_ids
            shared = max((common_length(prompt, earlier) for earlier in prompts), default=0)
            assert rows_in(steps) <= len(prompt) - shared + 16
            prompts.append(prompt)
    with LLM(model, enable_prefix_caching=False, threads=1) as cold:
        assert cold.chat(messages, greedy(1, logprobs=0), tools=TOOLS)[0].outputs == result.outputs
