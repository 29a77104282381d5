"""A recurrent model's next turn resumes where its template really parts from the last prompt."""

import pytest

from checks import greedy
from families import save_family
from warmline import LLM
from warmline.chat.prompt import common_length

# As Qwen3.5's, it keeps reasoning only since the last question. Its opening is several blocks long.
OPENING = "<think>Let me go through all of this slowly, one step after another, and check it twice."
DROPS_REASONING = (
    "{% set ns = namespace(asked=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set ns.asked = loop.index0 %}{% endif %}"
    "{% endfor %}{% for m in messages %}<|start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and loop.index0 > ns.asked %}" + OPENING + "</think>{% endif %}"
    "{{ m.content }}{{ m.tool_calls or '' }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n" + OPENING + "{% endif %}{# tools #}"
)
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = save_family("qwen3_5", tmp_path_factory.mktemp("hybrid"), max_position_embeddings=4096)
    (folder / "chat_template.jinja").write_text(DROPS_REASONING)
    return folder


def test_each_turn_reuses_all_that_it_shares_with_an_earlier_one(hybrid):
    question = [{"role": "user", "content": "What is in the next file? " * 4}]
    answer = [{"role": "assistant", "content": "Nothing much."}]
    call = [
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "1", "content": "A few lines of text. " * 3},
    ]
    messages, prompts = [], []
    with (
        LLM(hybrid, disk_cache_bytes=0, threads=1) as llm,
        LLM(hybrid, enable_prefix_caching=False, threads=1) as cold,
    ):
        for more in (question, answer + question, *[call] * 6, answer + question):
            messages += more
            (result,) = llm.chat(messages, greedy(3, logprobs=0), tools=TOOLS)
            shared = (common_length(result.prompt_token_ids, prompt) for prompt in prompts)
            assert result.num_cached_tokens >= max(shared, default=0) - 16
            prompts.append(result.prompt_token_ids)
        (expected,) = cold.chat(messages, greedy(3, logprobs=0), tools=TOOLS)
    assert result.num_cached_tokens > 0
    assert result.outputs == expected.outputs
