"""What is left out of a conversation that has outgrown the context."""

import random

import pytest

from checks import greedy
from warmline import ContextLengthError
from warmline.chat.truncation import drop_oldest

SYSTEM, QUESTION = {"role": "system", "content": "Rules"}, {"role": "user", "content": "Why?"}


def tool_loop(calls_per_message, text="x" * 40):
    messages, ids = [], iter(range(1000))
    for count in calls_per_message:
        calls = [{"id": str(next(ids)), "function": {"name": "f"}} for _ in range(count)]
        messages.append({"role": "assistant", "content": "", "tool_calls": calls})
        for call in calls:
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": text})
    return messages


@pytest.mark.parametrize("seed", range(20))
def test_the_oldest_results_go_with_their_calls(seed):
    rng = random.Random(seed)
    earlier = [{"role": "user", "content": "Old"}, *tool_loop([2])] * rng.randrange(3)
    loop = tool_loop([rng.randint(1, 4) for _ in range(rng.randint(1, 8))])
    results = [message for message in loop if message["role"] == "tool"]
    room = rng.randrange(len(results) + 1)

    def fits(shown):
        return sum(message["role"] == "tool" for message in shown) <= room

    shown = drop_oldest([SYSTEM, *earlier, QUESTION, *loop], 1, fits)
    kept = results[-max(room, 1) :]
    assert shown[:2] == [SYSTEM, QUESTION]
    assert [message for message in shown if message["role"] == "tool"] == kept
    called = [call["id"] for message in shown for call in message.get("tool_calls", ())]
    assert called == [result["tool_call_id"] for result in kept]


def test_a_cut_in_a_tool_loop_stays_for_several_steps():
    def oldest(steps):
        shown = drop_oldest([QUESTION, *tool_loop([1] * steps)], 600, lambda m: len(m) < 40)
        return shown[2]["tool_call_id"]

    assert 1 < len({oldest(steps) for steps in range(20, 40)}) <= 6


@pytest.mark.parametrize("calls_per_message", [[12], [1] * 12])
def test_one_question_and_twelve_results(llm, calls_per_message):
    messages = [QUESTION, *tool_loop(calls_per_message, "Many words. " * 8)]
    messages[-1]["content"] = "The last."
    with pytest.raises(ContextLengthError, match=r"^prompt is too long: \d+ tokens > 511 maximum"):
        llm.chat(messages, greedy(4))
    (result,) = llm.chat(messages, greedy(4), truncate=True)
    assert result.num_dropped_messages > 0
    assert "Why?" in result.prompt
    assert "The last." in result.prompt
