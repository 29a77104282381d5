"""Conversations of every shape that the APIs allow, and what a template must show of them."""

from itertools import count

from warmline.chat.conversation import Chat
from warmline.chat.renderer import Renderer
from warmline.inputs.chat_template import ChatTemplate, normalize_messages

SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
ARGUMENTS = ('{"a": 1}', {"a": [1]}, "null", "", "[1]", '"text"', '"{\\"a\\": 1}"', '{"a": ', None)
AWKWARD_SCHEMA = {
    "type": "object",
    "properties": {
        "a": {"type": ["integer", "null"]},
        "b": {"anyOf": [{"$ref": "#/$defs/B"}, {"type": "null"}], "default": None},
        "c": {"type": "array"},
        "d": True,
    },
    "$defs": {"B": {"enum": [1, "x"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "f", "parameters": AWKWARD_SCHEMA}},
    {"type": "function", "function": {"name": "g"}},
]


def random_chat(rng):
    numbers, messages = count(), []

    def text(role):
        return rng.choice([f"{role}{next(numbers)}said"] * 7 + [""])

    for _ in range(rng.randint(1, 6)):
        role = rng.choice(["system", "developer", "tool", *["user", "assistant", "calls"] * 3])
        if role != "calls":
            messages.append({"role": role, "content": text(role)})
            continue
        calls = [
            {
                "id": rng.choice(["call_", "toolu_0123456789"]) + str(next(numbers)),
                "type": "function",
                "function": {"name": rng.choice("fgh"), "arguments": rng.choice(ARGUMENTS)},
            }
            for _ in range(rng.randint(1, 3))
        ]
        thought = rng.choice([{}, {"reasoning_content": "Hm."}])
        content = rng.choice([None, text("assistant")])
        messages.append({"role": "assistant", "content": content, "tool_calls": calls, **thought})
        for call in rng.sample(calls, rng.choice([len(calls)] * 4 + [0, 1])):
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": text("tool")})
    effort = rng.choice([{}, {"reasoning_effort": "minimal"}])
    return Chat(messages=messages, tools=rng.choice([[], TOOLS[1:], TOOLS]), variables=effort)


def rendered(source, chat):
    template = ChatTemplate({"default": source}, SPECIAL_TOKENS)
    return Renderer(template, chat, None).render(normalize_messages(chat.messages))


def left_out(source, chat):
    """Which of its own earlier words the model sees is the template's choice."""
    text = rendered(source, chat)
    return [m for m in chat.messages if m["role"] != "assistant" and m["content"] not in text]
