"""Any history that the APIs allow is shown whole, whatever its template insists on."""

import random

import pytest

from histories import left_out, random_chat, rendered
from warmline import InputError
from warmline.chat.conversation import Chat

PLAIN = (
    "{{ tools | tojson }}{% for m in messages %}[{{ m.role }}]{{ m.content }}"
    "{% for c in m.tool_calls %}<{{ c.function.name }}{{ c.function.arguments | tojson }}>"
    "{% endfor %}{% endfor %}"
)


def refusing(condition, messages="messages"):
    return f"{{% for m in {messages} %}}{{% if {condition} %}}{{{{ raise_exception('no') }}}}" + (
        "{% endif %}{% endfor %}"
    )


SPOKEN = "messages if m.role in ('user', 'assistant') and not m.tool_calls"
# Each is a rule of some family's public template.
RULES = {
    "roles alternate": refusing("(m.role == 'user') != (loop.index0 % 2 == 0)", SPOKEN),
    "no system role": refusing("m.role == 'system'"),
    "system first": refusing("m.role == 'system' and not loop.first"),
    "no tool role": refusing("m.role == 'tool'"),
    "one call": refusing("m.tool_calls | length > 1"),
    "short ids": refusing("m.role == 'tool' and m.tool_call_id | length != 9"),
    "named results": refusing("m.role == 'tool' and not m.name"),
    "no empty message": refusing("not m.content and not m.tool_calls"),
    "a question": refusing("'user' not in messages | map(attribute='role')"),
    "known efforts": refusing("reasoning_effort == 'low'"),
    "mapped arguments": refusing(
        "m.tool_calls and m.tool_calls[0].function.arguments is not mapping"
    ),
    "described tools": "{% for t in tools %}{{ t.function.description + '' }}"
    "{% for p in t.function.parameters.properties.values() %}{{ p.type + '' }}{% endfor %}"
    "{% endfor %}",
    "skips roles": "{% set messages = messages | rejectattr('role', 'in', 'system tool') %}",
}
RULES["all at once"] = "".join(RULES.values())


@pytest.mark.parametrize("rule", RULES)
def test_every_message_is_shown(rule):
    for seed in range(25):
        assert not left_out(RULES[rule] + PLAIN, random_chat(random.Random(seed))), seed


def said(*pairs):
    return [{"role": role, "content": content} for role, content in pairs]


def called(*ids, arguments="{}"):
    calls = [{"id": id, "function": {"name": "f", "arguments": arguments}} for id in ids]
    results = [{"role": "tool", "tool_call_id": id, "content": id} for id in reversed(ids)]
    return [{"role": "assistant", "tool_calls": calls}, *results]


HISTORY = [*said(("user", "A"), ("user", "B")), *called("x", "y"), *said(("user", "C"))]


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("system first", "[user]A[user]B[assistant]<f{}><f{}>[tool]y[tool]x[user]C"),
        ("one call", "[user]A[user]B[assistant]<f{}>[tool]x[assistant]<f{}>[tool]y[user]C"),
        (
            "roles alternate",
            "[user]A\n\nB[assistant]<f{}><f{}>[tool]y[tool]x[assistant]...[user]C",
        ),
    ],
)
def test_only_what_the_template_needs_is_changed(rule, expected):
    assert rendered(RULES[rule] + PLAIN, Chat(messages=HISTORY)) == "null" + expected


@pytest.mark.parametrize("rule", RULES)
def test_a_repaired_prompt_still_starts_the_next(rule):
    later = [*HISTORY, *called("z"), *said(("assistant", "D"), ("system", "E"), ("user", "F"))]
    first, second = (rendered(RULES[rule] + PLAIN, Chat(messages=m)) for m in (HISTORY, later))
    assert second.startswith(first)


CALLS = (
    "{% for m in messages %}{% for c in (m.tool_calls or [])BODY{% endfor %}"
    "{{ m.content or '' }}{% endfor %}"
)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("[:1] %}<{{ c.function.arguments }}>", "<{}>x<{}>y"),
        ("%}<{{ '' + c.function.arguments }}>", "<{}><{}>yx"),
        ("if m.content is none %}<{{ c.function.arguments }}>", "<{}><{}>yx"),
    ],
)
def test_calls_are_shown_by_a_template_that_is_particular_about_them(body, expected):
    chat = Chat(messages=[*said(("user", "A")), *called("x", "y")])
    assert rendered(CALLS.replace("BODY", body) + "{# tools #}", chat) == f"A{expected}"


def test_text_beside_calls_never_follows_their_results():
    source = (
        "{% for m in messages %}{{ m.reasoning_content }}{{ m.tool_calls[0].function.arguments "
        "if m.tool_calls }}{% endfor %}"
        "{{ messages | reverse | join(attribute='content') }}{# tools #}"
    )
    call, result = called("x")
    assert rendered(source, Chat(messages=[call | {"content": "So."}, result])) == "So.{}x"


def test_an_effort_becomes_the_nearest_that_the_template_knows():
    chat = Chat(messages=HISTORY[:1], variables={"reasoning_effort": "xhigh"})
    source = "{{ messages[0].content }} {{ reasoning_effort }}"
    assert [rendered(source + more, chat) for more in ("", "{# 'xhigh' #}")] == [
        "A high",
        "A xhigh",
    ]


def test_a_refusal_that_nothing_mends_is_reported():
    with pytest.raises(InputError, match="refused these messages: no"):
        rendered(refusing("'C' in m.content") + PLAIN, Chat(messages=HISTORY))


def test_arguments_are_shown_the_same_however_a_client_wrote_them():
    schema = {"type": "object", "properties": {"path": {}, "content": {}}}
    tools = [{"name": "f", "parameters": schema}]
    forms = (
        '{"path": "é", "content": 1}',
        '{\n  "path":"\\u00e9","content":1}',
        '{"content": 1, "path": "é"}',
        '"{\\"path\\": \\"é\\", \\"content\\": 1}"',
    )
    for form in forms:
        chat = Chat(messages=called("x", arguments=form), tools=tools)
        assert f"<f{forms[0]}>" in rendered(PLAIN, chat)


def test_reasoning_reaches_a_template_under_its_own_name_for_it():
    chat = Chat(messages=[{"role": "assistant", "content": "A", "reasoning_content": "Hm."}])
    source = "{% for message in messages %}{{ message.thinking }}{% endfor %}"
    assert rendered(source, chat) == "Hm."
