"""gpt-oss's harmony format: its channels, as the parser reads them and as grammars allow them."""

import pytest

from replies import FORMATS, Walker, offer_of, parsed_at_every_split, special_ids
from warmline import StructuredOutputsParams
from warmline.chat.grammar.reply import reply_grammar
from warmline.inputs.grammar import Grammar
from warmline.inputs.markers import TAG
from warmline.inputs.named_formats import THINKING_FORMATS

THINKING = next(named.format for named in THINKING_FORMATS if "harmony" in named.names)
SPECIAL = sorted({*TAG.findall("".join(THINKING.markups + FORMATS["openai"].markups))})
UNIT = {"type": "object", "properties": {"unit": {"const": "m"}}, "required": ["unit"]}
FUNCTIONS = [{"name": "size", "parameters": UNIT, "strict": True}]
ARGUMENTS = '{"unit": "m"}'
NEXT = "<|end|><|start|>assistant"
THOUGHT = f"<|channel|>analysis<|message|>Use to=functions.size?{NEXT}"
FINAL = "<|channel|>final<|message|>"
CALL = f"<|channel|>commentary to=functions.size <|constrain|>json<|message|>{ARGUMENTS}"
CALLED = ("size", ARGUMENTS)
REPLIES = {
    f"{FINAL}Yes": [("text", "Yes")],
    CALL: [CALLED],
    f" to=functions.size<|channel|>commentary json<|message|>{ARGUMENTS}<|call|>": [CALLED],
    f"<|channel|>analysis to=functions.size<|message|>{ARGUMENTS}": [CALLED],
    f"<|channel|>commentary<|message|>Looking.{NEXT}{CALL}": [("text", "Looking."), CALLED],
}


def walker_of(offer, answer=None):
    return Walker(reply_grammar(THINKING, offer, answer, special_ids(SPECIAL)), SPECIAL)


@pytest.mark.parametrize("thought", ["", THOUGHT])
@pytest.mark.parametrize("text", REPLIES)
def test_channels_are_parted_and_a_strict_call_is_bound(thought, text):
    offer = offer_of(FORMATS["openai"], FUNCTIONS)
    reasoning = [("reasoning", "Use to=functions.size?")] * bool(thought)
    assert parsed_at_every_split(thought + text, offer, THINKING) == reasoning + REPLIES[text]
    walker = walker_of(offer)
    assert walker.allows(thought + text)
    assert walker.allows(thought + text.replace('"m"', '"yd"')) == text.startswith(FINAL)


def test_a_content_type_is_no_part_of_the_name():
    text = f"<|channel|>commentary to=functions.size code<|message|>{ARGUMENTS}"
    assert parsed_at_every_split(text, offer_of(FORMATS["openai"], FUNCTIONS), THINKING) == [CALLED]


def test_a_required_call_and_a_schema_come_after_the_analysis():
    forced = walker_of(offer_of(FORMATS["openai"], FUNCTIONS, is_forced=True))
    assert (forced.allows(THOUGHT + CALL), forced.allows(f"{THOUGHT}{FINAL}No")) == (True, False)
    shaped = walker_of(None, Grammar.of(StructuredOutputsParams(json=UNIT)))
    assert shaped.allows(THOUGHT + FINAL + ARGUMENTS)
    assert not shaped.allows(f"{THOUGHT}{FINAL}No")
