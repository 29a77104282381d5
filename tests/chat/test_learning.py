"""Formats that no model has are learned from their templates."""

import pytest

from checks import greedy
from replies import Walker, decoded, offer_of, parsed
from warmline import LLM, InputError
from warmline.chat.calls.writer import write_calls
from warmline.chat.formats import formats_of
from warmline.chat.grammar.reply import reply_grammar
from warmline.inputs.chat_template import ChatTemplate
from warmline.inputs.named_formats import HERMES, ParserConfig

FRAME = (
    "{{ tools | tojson }}{% for m in messages %}<{{ m.role }}>"
    "{% if m.reasoning_content %}<muse>{{ m.reasoning_content }}</muse>{% endif %}{{ m.content }}"
    "{% if m.tool_calls %}<acts>{% for f in m.tool_calls | map(attribute='function') %}CALL"
    "{% endfor %}</acts>{% endif %}<over>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
EACH = "{% for k, v in f.arguments.items() %}"
CALL_TEMPLATES = {
    "envelope": "<act>{{ {'name': f.name, 'args': f.arguments} | tojson }}</act>",
    "json": "<act>{{ f.name }}<with>{{ f.arguments | tojson }}</act>",
    "tagged": "<act to='{{ f.name }}'>"
    + EACH
    + "<k>{{ k }}</k><v>{{ v if v is string else v | tojson }}</v>{% endfor %}</act>",
    "literals": "<act>{{ f.name }}("
    + EACH
    + "{{ k }}={{ v | tojson }}{{ ', ' if not loop.last }}{% endfor %})</act>",
}
PROPERTIES = {"zip": {"type": "string"}, "rows": {"type": "array"}, "note": {"type": "string"}}
FUNCTIONS = [{"name": "book", "parameters": {"properties": PROPERTIES}, "strict": True}]
CALLS = [("book", {"zip": "10", "rows": [1, "é"], "note": '</act> "a"\n'}), ("book", {})]


def template_of(call):
    return ChatTemplate({"default": FRAME.replace("CALL", call)}, {})


@pytest.mark.parametrize("call", CALL_TEMPLATES.values(), ids=CALL_TEMPLATES)
def test_a_template_gives_the_parser_the_grammar_and_the_writer(call):
    template = template_of(call)
    calls = [{"function": {"name": name, "arguments": arguments}} for name, arguments in CALLS]
    message = {"role": "assistant", "reasoning_content": "Hm", "content": "So", "tool_calls": calls}
    text = template.render([message], add_generation_prompt=False)
    text = text.partition("<assistant>")[2].removesuffix("<over>")

    formats = formats_of(template, ParserConfig())
    offer = offer_of(formats.calls, FUNCTIONS)
    parts = decoded(parsed(text, offer, formats.thinking))
    assert parts == [("reasoning", "Hm"), ("text", "So"), *CALLS]
    assert text.endswith(write_calls(formats.calls, CALLS))
    walker = Walker(reply_grammar(formats.thinking, offer, None, {}))
    assert (walker.allows(text), walker.allows(text.replace("zip", "zap"))) == (True, False)


def test_a_named_parser_overrides_the_template(llama):
    formats = formats_of(template_of(CALL_TEMPLATES["json"]), ParserConfig("hermes", "mistral"))
    assert (formats.calls, formats.thinking.opener) == (HERMES, "[THINK]")
    with pytest.raises(InputError, match="hermes"):
        LLM(llama, tool_call_parser="hermess")


def test_a_start_learns_nothing_and_a_plain_chat_no_calls(folder, monkeypatch):
    (folder / "chat_template.jinja").write_text(FRAME.replace("CALL", CALL_TEMPLATES["json"]))
    render, samples = ChatTemplate.render, []

    def spy(self, messages, **fields):
        samples.extend([str(messages)] * ("zqquestion" in str(messages)))
        return render(self, messages, **fields)

    monkeypatch.setattr(ChatTemplate, "render", spy)
    with LLM(folder, threads=1) as llm:
        assert not samples
        for _ in range(2):
            llm.chat([{"role": "user", "content": "Hi"}], greedy(1))
    assert len(samples) == 3
    assert not any("tool_calls" in sample for sample in samples)
