"""Calls that the public chat templates in llama.cpp's checkout write are read back as they were."""

import json
import os
import re
from dataclasses import replace
from itertools import product, takewhile
from pathlib import Path

import pytest

from histories import SPECIAL_TOKENS, rendered
from replies import Walker, decoded, offer_of, parsed_at_every_split, special_ids
from warmline import InputError
from warmline.chat.conversation import Chat
from warmline.chat.formats import formats_of
from warmline.chat.grammar.reply import reply_grammar
from warmline.inputs.chat_template import ChatTemplate
from warmline.inputs.named_formats import ParserConfig
from warmline.inputs.thinking import ThoughtSplitter

FOLDER = Path(os.environ.get("LLAMA_CPP", "/nonexistent"), "models/templates")
FILES = sorted(FOLDER.glob("*.jinja"))
# As listed in docs/structured-output.md.
UNREAD = {
    "CohereForAI-c4ai-command-r-plus-tool_use": "it shows a past call after another prompt",
    "MiniMax-M3": "its values are nested XML",
}
# Their calls start with tags that text has too, or are spaced otherwise than a grammar's.
UNBOUND = ("Kimi-K3", "Inkling", "llm-jp")
# Stop tokens, where one is not the last tag of an answer's turn.
STOPS = ("[e~[", "<|END_OF_TURN_TOKEN|>", "<|end|>\n</s>")

SEAT = {"type": "object", "properties": {"row": {"type": "integer"}}, "required": ["row"]}
TYPES = {"city": "string", "days": "integer", "note": "string", "paid": "boolean"}
PROPERTIES = {key: {"type": name} for key, name in TYPES.items()}
PROPERTIES |= {"seats": {"type": "array", "items": SEAT}, "zip": {"type": "string"}}
FUNCTIONS = [
    {
        "name": name,
        "description": "Does it.",
        "parameters": {
            "type": "object",
            "properties": {key: schema | {"description": "It."} for key, schema in listed.items()},
            "required": [*listed],
        },
    }
    for name, listed in (("book_trip", PROPERTIES), ("get_time", {"city": {"type": "string"}}))
]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
BOOKED = {
    "city": "São Paulo 東京",
    "days": 3,
    "note": 'a } b, "c"\n  d: <e>',
    "paid": True,
    "seats": [{"row": 1}, {"row": 2}],
    "zip": "10115",
}
CALLS = [("book_trip", BOOKED), ("get_time", {"city": "Oslo"})]
ASKED = [{"role": "user", "content": "Book it."}]
TAG = r"<[^<>\s]+>"


def turn(template, reply):
    """From the question on."""
    messages = ASKED + ([{"role": "assistant", **reply}] if reply else [])
    try:
        text = template.render(messages, tools=TOOLS, add_generation_prompt=not reply)
    except InputError:
        return ""
    return text.rpartition(ASKED[0]["content"])[2]


def written(template, calls):
    """The turn with these calls, or nothing if the template does not write them."""
    for content, encode in (("", dict), ("", json.dumps), (None, dict), (None, json.dumps)):
        listed = [
            {
                "id": f"abcdefgh{i}",
                "type": "function",
                "function": {"name": n, "arguments": encode(a)},
            }
            for i, (n, a) in enumerate(calls)
        ]
        text = turn(template, {"content": content, "reasoning_content": "", "tool_calls": listed})
        if all(name in text for name, _ in calls) and re.search("Paulo|Oslo", text):
            return text
    return ""


def spoken(template, text):
    """What of a turn its model would write: from the end of the prompt up to the stop token."""
    split = re.compile(rf"{TAG}|\w+|.", re.DOTALL).findall
    pairs = zip(split(turn(template, None)), split(text), strict=False)
    shared = "".join(word for word, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
    ending = turn(template, {"content": "Done.", "reasoning_content": ""}).partition("Done.")[2]
    stops = [stop for stop in STOPS if stop in ending] or re.findall(TAG, ending)[-1:]
    begun, name, rest = re.split("(book_trip|get_time)", text.removeprefix(shared), maxsplit=1)
    return shared, begun + name + (rest.partition(stops[0])[0] if stops else rest).rstrip()


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_calls_come_back_as_they_were_written(file, request):
    template = ChatTemplate({"default": file.read_text()}, SPECIAL_TOKENS)
    if not written(template, CALLS[:1]):
        pytest.skip("it writes no calls")
    if file.stem in UNREAD:
        request.applymarker(pytest.mark.xfail(reason=UNREAD[file.stem], strict=True))
    formats = formats_of(template, ParserConfig())
    offer = offer_of(formats.calls, FUNCTIONS)
    for calls in (CALLS[:1], CALLS):
        if text := written(template, calls):
            prompt, reply = spoken(template, text)
            read = parsed_at_every_split(reply, offer, formats.thinking.after(prompt))
            assert decoded(read) == calls, reply


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_a_strict_tool_may_be_called_as_the_template_writes_it(file):
    template = ChatTemplate({"default": file.read_text()}, SPECIAL_TOKENS)
    is_left_out = any(name in file.stem for name in (*UNREAD, *UNBOUND))
    if is_left_out or not (text := written(template, CALLS[1:])):
        pytest.skip("it writes no calls that a grammar holds")
    formats = formats_of(template, ParserConfig())
    prompt, reply = spoken(template, text)
    thinking = formats.thinking.after(prompt)
    _, reply = ThoughtSplitter(thinking).feed(reply, final=True)[-1]  # without an empty thought
    thinking = replace(thinking, is_begun=False)
    reply = reply.replace("'", '"')  # the grammar has only JSON's quotes
    tags = sorted({*re.findall(TAG, " ".join(thinking.markups + formats.calls.markups))})
    for special, is_forced in product(([], [tag for tag in tags if "|" in tag]), (False, True)):
        offer = offer_of(
            formats.calls, [f | {"strict": True} for f in FUNCTIONS], is_forced=is_forced
        )
        walker = Walker(reply_grammar(thinking, offer, None, special_ids(special)), special)
        assert walker.allows(reply), (reply, special, is_forced)
        assert not walker.allows(reply.replace("city", "town")), (reply, special, is_forced)


@pytest.mark.parametrize(("asked", "shown"), [("high", "high"), ("minimal", "low")])
def test_gpt_oss_is_shown_the_effort_and_the_reasoning_of_a_tool_loop(asked, shown):
    call = {"id": "a", "function": {"name": "get_time", "arguments": '{"city": "Oslo"}'}}
    called = {"role": "assistant", "reasoning_content": "Hm.", "tool_calls": [call]}
    messages = [*ASKED, called, {"role": "tool", "tool_call_id": "a", "content": "Noon"}]
    chat = Chat(messages=messages, tools=TOOLS, variables={"reasoning_effort": asked})
    text = rendered((FOLDER / "openai-gpt-oss-120b.jinja").read_text(), chat)
    assert f"Reasoning: {shown}" in text
    assert "analysis<|message|>Hm.<|end|><|start|>assistant to=functions.get_time" in text
