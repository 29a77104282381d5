"""Stops, grammars, budgets and prefills know whether the model is thinking."""

import json
import shutil

import pytest

import tiny
from checks import greedy
from histories import rendered
from serving import reply_to, saying
from warmline import LLM, SamplingParams
from warmline.chat.conversation import Chat
from warmline.chat.turn import Turn

UNIT = {"type": "object", "properties": {"unit": {"const": "m"}}, "required": ["unit"]}
TOOLS = [{"name": "size", "parameters": UNIT, "strict": True}]
CALL = '<tool_call>\n{"name": "size", "arguments": {"unit": "m"}}\n</tool_call>'
CAPPED = SamplingParams(max_tokens=300, seed=0)
OPENS = "{% if add_generation_prompt and opens %}<think>\n{% endif %}"


@pytest.fixture(scope="module", params=["text", "special"])
def model(request, llama, tmp_path_factory):
    folder = shutil.copytree(llama, tmp_path_factory.mktemp("thinker") / "model")
    (folder / "chat_template.jinja").write_text(tiny.TEMPLATE + OPENS + "{# tools <tool_call> #}")
    if request.param == "special":
        tiny.add_tokens(folder, ["<think>", "</think>", "<tool_call>"])
    return folder


@pytest.fixture(scope="module")
def thinker(model):
    with LLM(model, threads=1) as llm:
        yield llm


def said(llm, text, params=CAPPED, **fields):
    with saying(llm, text):
        return [
            (part.name or part.kind, part.text) for part in reply_to(llm, params, **fields).parts
        ]


def test_a_stop_string_applies_to_the_answer(thinker):
    params = SamplingParams(max_tokens=300, stop=["Observation:"])
    parts = said(thinker, "<think>No Observation: yet</think>Act. Observation: x", params)
    assert parts == [("reasoning", "No Observation: yet"), ("text", "Act. ")]


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_thought_may_mention_a_call(thinker, choice):
    text = f"<think>Use <tool_call> here</think>\n\n{CALL}"
    parts = said(thinker, text, tools=TOOLS, tool_choice=choice)
    assert parts == [("reasoning", "Use <tool_call> here"), ("size", '{"unit": "m"}')]


def test_a_turn_may_end_on_a_call_in_its_thought(thinker):
    parts = said(thinker, f"So\n{CALL}", tools=TOOLS, variables={"opens": True})
    assert parts == [("reasoning", "So"), ("size", '{"unit": "m"}')]


def test_a_required_call_that_is_cut_leaves_no_content(thinker):
    assert (
        said(thinker, CALL, SamplingParams(max_tokens=12), tools=TOOLS, tool_choice="required")
        == []
    )


@pytest.mark.parametrize("budget", [0, 9])
def test_a_budget_ends_the_thought_and_the_answer_keeps_its_schema(thinker, budget):
    schema = UNIT | {"additionalProperties": False}
    params = SamplingParams(max_tokens=60, seed=1, structured_outputs={"json": schema})
    reply = reply_to(thinker, params, thinking_budget=budget, variables={"opens": True})
    assert bool(reply.joined("reasoning")) == bool(budget)
    assert json.loads(reply.joined("text")) == {"unit": "m"}


def test_a_budget_cuts_at_the_same_token_with_speculation_and_multi_step(model):
    def tokens(**options):
        chat = Chat(
            messages=[{"role": "user", "content": "ab " * 9}],
            thinking_budget=21,
            variables={"opens": True},
        )
        with LLM(model, threads=1, **options) as llm:
            turn = Turn(llm._loaded, chat, greedy(50))
            (output,) = llm._loaded.run([turn.request])
            ids = output.outputs[0].token_ids
            assert llm._loaded.tokenizer.decode(ids[21:]).lstrip().startswith("</think>")
            return ids

    assert tokens(num_scheduler_steps=1) == tokens(
        num_scheduler_steps=8, speculative_config={"method": "ngram"}
    )


@pytest.mark.parametrize(
    ("prefill", "rest", "parts"),
    [
        ("<think>First,", " this</think>Yes", [("reasoning", " this"), ("text", "Yes")]),
        ("<think>Hm</think>I say", " this", [("text", " this")]),
    ],
)
def test_a_prefill_may_end_in_the_thought_or_after_it(thinker, prefill, rest, parts):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": prefill}]
    turn = Turn(thinker._loaded, Chat(messages=messages, continue_final_message=True), CAPPED)
    with saying(thinker, rest):
        (output,) = thinker._loaded.run([turn.request])
    turn.read(output.outputs[0])
    assert [(part.kind, part.text) for part in turn.replies[0].parts] == parts


def test_enable_thinking_reaches_a_template_that_has_another_name_for_it():
    chat = Chat(messages=[{"role": "user", "content": "Hi"}], variables={"enable_thinking": True})
    assert rendered("{{ messages[0].content }} {{ thinking }}", chat) == "Hi True"
