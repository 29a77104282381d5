"""Ollama's Go templates, as Jinja. tests/long/test_ollama_templates.py runs Ollama's own."""

import random

import pytest

from checks import cheaply
from warmline import InputError, LoadError
from warmline.inputs.chat_template import ChatTemplate
from warmline.weights.sources.ollama.go_template import MAX_CHARACTERS, to_jinja

CALL = {"function": {"name": "f", "arguments": {"b": "é", "a": [1]}}}
TOOL = {"type": "function", "function": {"name": "f"}}
MESSAGES = [
    {"role": "system", "content": "S"},
    {"role": "user", "content": "U1"},
    {"role": "user", "content": "{{ 1 + 1 }}"},
    {"role": "assistant", "content": "A", "tool_calls": [CALL]},
    {"role": "tool", "content": "T", "name": "f"},
]
EACH = "{{ range $i, $m := .Messages }}%s{{ end }}"
RENDERED = {
    EACH % "{{ $i }}={{ .Content }};": "0=S;1=U1\n\n{{ 1 + 1 }};2=A;3=T;",
    EACH % "{{ if eq (len (slice $.Messages $i)) 1 }}{{ $m.ToolName }}{{ end }}": "f",
    EACH % '{{ if eq .Role "user" "tool" }}u{{ else if .ToolCalls }}c{{ else }}-{{ end }}': "-ucu",
    EACH % "{{ if lt $i 1 }}{{ continue }}{{ end }}{{ $i }}{{ break }}": "1",
    EACH % "{{ range .ToolCalls }}{{ .Function.Arguments }}{{ end }}": '{"b":"é","a":[1]}',
    EACH % "{{ range .ToolCalls }}{{ range $k, $v := .Function.Arguments }}{{ $k }}{{ $v }}"
    "{{ end }}{{ end }}": "a[1]bé",
    "{{ $last := -1 }}" + EACH % "{{ $last = $i }}" + "{{ $last }}": "3",
    EACH % '{{ printf "%d%%%v;" $i .ToolName }}': "0%;1%;2%;3%f;",
    "{{ $x := 1 }}" + EACH % "{{ $x := 2 }}" + "{{ $x }}": "1",
    "a \n{{- /* .Messages }} */ -}}\n b\n{% c %}\\n{# d #}\n": "ab\n{% c %}\\n{# d #}\n",
    '{{ with index .Messages 0 }}{{ .Content }}{{ end }}{{ "}}\\n" }}{{ `\\n` }}': "S}}\n\\n",
    "{{ if and .Messages (not .Think) }}no{{ else }}{{ .Tools | json }}{{ end }}": (
        '[{"type":"function","function":{"name":"f"}}]'
    ),
}


def render(template, messages=MESSAGES):
    return ChatTemplate({"default": to_jinja(template)}, {}).render(messages, tools=[TOOL])


@pytest.mark.parametrize(("template", "expected"), RENDERED.items(), ids=range(len(RENDERED)))
def test_a_template_writes_what_go_would(template, expected):
    assert render(template) == expected


def test_an_older_template_writes_turn_by_turn_and_stops_at_the_last_response():
    template = "{{ if .System }}[{{ .System }}]{{ end }}Q:{{ .Prompt }} A:{{ .Response }}</s>"
    roles = ("system", "user", "assistant", "user")
    messages = [{"role": role, "content": str(n)} for n, role in enumerate(roles)]
    assert render(template, messages) == "[0]Q:1 A:2</s>Q:3 A:"


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ if .System }}", "no end"),
        ("{{ .Response", "not closed"),
        ("{{ end }}", "outside any block"),
        ("{{ else }}", "outside any block"),
        ("{{ $x }}", r"\$x is not defined"),
        ("{{ (.System }}", "ends too soon"),
        ('{{ template "other" }}', "the function template"),
        ("{{ " + "(" * 10_000 + " }}", "recursion"),
        ("{{/*}}" * (MAX_CHARACTERS // 6), "not closed"),
        ("x" * (MAX_CHARACTERS + 1), "more than 32,768 characters"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_template_is_refused_with_its_cause(template, cause):
    with cheaply(), pytest.raises(LoadError, match=cause):
        to_jinja(template)


def test_noise_gives_text_or_an_input_error(any_seed, counts):
    rng = random.Random(any_seed)
    scraps = [*'()|$.,"`-= ', "{{", "}}", ":=", " end ", " else ", " range ", " eq ", "{{end}}", ""]
    for _ in range(60):
        template = rng.choice([*RENDERED])
        for _ in range(rng.choice([1, 1, 3])):
            at = rng.randrange(len(template))
            template = template[:at] + rng.choice(scraps) + template[at + rng.randrange(3) :]
        try:
            with cheaply():
                render(template)
            counts["Go templates rendered"] += 1
        except InputError:
            counts["Go templates refused"] += 1
    assert min(counts["Go templates rendered"], counts["Go templates refused"]) > 3
