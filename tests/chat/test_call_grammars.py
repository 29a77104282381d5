"""Seeded properties: a format's grammar, parser and writer agree. `--seeds 0:100` runs more."""

import json
import random
import re
from itertools import filterfalse

import jsonschema
import pytest

from replies import FORMATS, NO_THINKING, Walker, decoded, offer_of, parsed, special_ids
from warmline.chat.calls.writer import write_calls
from warmline.chat.grammar.reply import reply_grammar
from warmline.inputs.call_format import TaggedArguments
from warmline.inputs.markers import TAG, marker

SCRAPS = [
    *"\"'\\{}[](),:=<> \n\t",
    *("\\n", "\\u00fc", "é", "語", "🦀", "שלום", "\x01", "1", "3.10", "null", "True", "```", "ab"),
]
OVERFLOW = re.compile(r"\d[eE]\+?\d{3}")  # a number that no float holds makes a call unreadable
KEYS = ["a", "name", "file_path", "Max-Size", "größe", "arguments"]


def random_text(rng, tags):
    return "".join(rng.choices(SCRAPS + tags, k=rng.randrange(5)))


def random_pair(rng, tags, depth=0):
    """A schema, and a value that fits it."""
    text, number = random_text(rng, tags), rng.randint(-5, 99)
    pairs = [
        *[({"type": "string"}, text)] * 4,
        ({"type": "string", "maxLength": len(text)}, text),
        ({"type": "string", "pattern": r"^\d+\.\d0$"}, "3.10"),
        ({"allOf": [{"$ref": "#/$defs/word"}]}, "12"),
        ({"enum": ["1", "true", "a b", " c"]}, rng.choice(["1", "true", "a b", " c"])),
        ({"const": number}, number),
        ({"type": "integer", "minimum": -5, "maximum": 99}, number),
        ({"type": "number"}, number / 4),
        ({"type": "boolean"}, number > 40),
        ({"anyOf": [{"type": "integer"}, {"const": "auto"}]}, rng.choice([number, "auto"])),
        ({"type": ["string", "null"]}, rng.choice([None, f"x{text}"])),
    ]
    if depth == 2 or rng.random() < 0.7:
        return rng.choice(pairs)
    if rng.random() < 0.5:
        return random_object(rng, tags, depth + 1)
    schema, item = random_pair(rng, tags, depth + 1)
    return {"type": "array", "items": schema, "maxItems": 3}, [item] * rng.randrange(3)


def random_object(rng, tags, depth=0):
    pairs = {key: random_pair(rng, tags, depth) for key in rng.sample(KEYS, rng.randint(1, 4))}
    given = [key for key in pairs if rng.random() < 0.8]
    schema = {
        "type": "object",
        "properties": {key: schema for key, (schema, _) in pairs.items()},
        "required": [key for key in given if rng.random() < 0.7],
        "additionalProperties": False,
    }
    return schema, {key: pairs[key][1] for key in given}


def random_case(rng, format):
    """With the format's tags as plain text in values, or else as special tokens."""
    tags = sorted({*TAG.findall(" ".join(format.markups))})
    special = tags if rng.random() < 0.3 else []
    # Gemma's strings have no escapes, so none can hold its quote.
    inside = [] if special else [tag for tag in tags if tag != '<|"|>']
    schema, value = random_object(rng, inside)
    schema["$defs"] = {"word": {"type": "string", "minLength": 1}}
    function = {"name": "do_it", "parameters": schema, "strict": True}
    offer = offer_of(format, [function], is_forced=True, max_calls=2)
    walker = Walker(reply_grammar(NO_THINKING, offer, None, special_ids(special)), special)
    return schema, value, offer, walker, inside


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_a_valid_call_is_allowed_and_read_back(any_seed, format, counts):
    rng = random.Random(f"{any_seed} {format}")
    for _ in range(3):
        schema, value, offer, walker, _ = random_case(rng, format)
        text = write_calls(format, [("do_it", value)])
        strings = [member for member in value.values() if isinstance(member, str)]
        is_tagged = isinstance(format.arguments, TaggedArguments)
        if is_tagged and any(map(marker(*format.ends_of_value).whole.search, strings)):
            # No such call can be read for certain, and none may come back cut.
            assert parsed([text], offer._replace(is_forced=False)) == [("text", text)]
            continue
        for pieces in ([text], text):
            ((name, arguments),) = decoded(parsed(pieces, offer))
            assert name == "do_it", text
            assert json.dumps(arguments, sort_keys=True) == json.dumps(value, sort_keys=True), text
        # Under a grammar, a string ends at its closing tag.
        if not (is_tagged and any(format.arguments.closer in string for string in strings)):
            assert walker.allows(text), (text, schema)
        counts["calls written"] += 1


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_whatever_a_grammar_allows_is_read_as_valid_calls(any_seed, format, counts):
    rng = random.Random(f"{format} {any_seed}")
    schema, _, offer, walker, tags = random_case(rng, format)
    markups = [*format.markups, *format.tail.split(), '", "', '"}']
    phrases, closers = [*SCRAPS, *tags, *markups * 2], [*markups, *'"]},']
    texts = [text for _ in range(4) if (text := walker.sample(rng, phrases, closers))]
    for text in filterfalse(OVERFLOW.search, texts):
        for name, arguments in decoded(parsed([text], offer)) or [("no call", None)]:
            assert name == "do_it", (text, schema)
            jsonschema.validate(arguments, schema)
            counts["calls sampled"] += 1
    assert texts
