"""Seeded noise for the parsers of replies and of cached files. `--seeds 0:100` runs more."""

import json
import random
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest

from checks import bits, greedy
from replies import FORMATS, offer_of, parsed
from warmline import LLM
from warmline.backends.packed_file import Store
from warmline.chat.calls.writer import write_calls
from warmline.inputs.chat_template import normalize_messages
from warmline.inputs.detokenizer import Detokenizer
from warmline.inputs.named_formats import THINKING_FORMATS
from warmline.storage.block_files import KEY_BYTES, BlockFiles

SCHEMA = {"properties": {"a": {"type": "string"}, "b": {"$ref": "#/x/y"}, "c": {"anyOf": 1}}}
FUNCTIONS = {"f": {"name": "f", "parameters": SCHEMA}, "g": {"name": "g"}}
JSON_CALLS = [
    '{"name": "f", "arguments": {"a": "VALUE", "b": VALUE}}',
    '{"type": "function", "name": "g", "parameters": {"b": [VALUE]}, "id": "}"}',
    '{"arguments": {"b": VALUE}, "name": "f"}',
    '{"arguments": VALUE, "name": "g"}',
    '{"name": "g"}',
    '[{"name": "f", "arguments": {}}, {"name": "g", "arguments": {"b": VALUE}}]',
]
VALUES = [
    *("1", "-0.5", "true", "None", "null", "NaN", "-Infinity", "1e999", '"é"', "{}", "[[]]"),
    *('"\\ud800"', '"\\""', '"\\\\"', '"}"', '"<"'),
]
HUGE = ["9" * 5000, "[" * 400 + "]" * 400, "[" * 3000 + "]" * 3000, '{"a":' * 3000]
SCRAPS = [*'{}[]",:;\\<>| \n\t\u2003aé🦀', " " * 300, "x" * 300, "thought"]


def cut(rng, whole):
    """Into pieces, of which some are empty."""
    count = min(len(whole), rng.choice([1, 5, 200]))
    cuts = sorted(rng.choices(range(len(whole) + 1), k=count))
    return [whole[start:end] for start, end in pairwise([0, *cuts, len(whole)])]


def random_reply(rng, format, thinking):
    markers = [*format.markups, *thinking.markups]
    pieces = rng.choice([[], [thinking.opener, " Hm ", thinking.closer], ["So"]])
    pieces += thinking.text_openers[: rng.randrange(2)]
    for _ in range(rng.randint(1, 3)):
        calls = rng.choices([("f", {"a": "VALUE", "b": 777}), ("g", {})], k=rng.randint(1, 2))
        written = write_calls(format, calls).replace("777", "VALUE")
        bare = rng.choice(["", format.openings[0]]) + rng.choice(JSON_CALLS)
        first, *rest = (written if rng.random() < 0.7 else bare).split("VALUE")
        pieces.append(first)
        for text in rest:
            pieces += [rng.choice(HUGE if rng.random() < 0.02 else VALUES), text]
        pieces.append(rng.choice(["", "\n", ";", ", ", " and "]))
    for _ in range(rng.choice([0, 1, 2, 8])):
        index = rng.randrange(len(pieces))
        piece, scrap = pieces[index], rng.choice([*SCRAPS, *markers, ""])
        at = rng.choice([0, rng.randint(0, len(piece))])
        pieces[index] = piece[:at] + scrap + piece[at + rng.choice([0, 0, 1, 9]) :]
    text = "".join(pieces)
    return text[: rng.choice([None, None, rng.randint(0, len(text))])]


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_any_reply_parses_the_same_however_it_is_cut(any_seed, format, counts):
    rng = random.Random(any_seed)
    for _ in range(20):
        thinking = rng.choice(THINKING_FORMATS).format
        thinking = replace(thinking, is_begun=bool(thinking.closer) and rng.random() < 0.2)
        text, reason = random_reply(rng, format, thinking), rng.choice(["stop", "stop", "length"])
        offer = offer_of(format, FUNCTIONS.values(), max_calls=rng.choice([None, None, 1]))
        whole = parsed([text], offer, thinking, reason)
        assert parsed(cut(rng, text), offer, thinking, reason) == whole, text
        for name, arguments in (part for part in whole if part[0] not in ("text", "reasoning")):
            assert name in FUNCTIONS
            called = {"function": {"name": name, "arguments": arguments}}
            history = normalize_messages([{"role": "assistant", "tool_calls": [called]}])
            assert json.dumps(history, allow_nan=False, ensure_ascii=False).encode()  # can be shown
            if reason == "stop":
                assert isinstance(json.loads(arguments, parse_constant=pytest.fail), dict)
            counts["calls found"] += 1
        counts["replies"] += 1


def test_a_reply_ends_at_its_first_stop_string_however_it_is_cut(any_seed, counts):
    rng = random.Random(any_seed)
    letters = [*"aab\né🦀"]
    spellings = [*(letter.encode() for letter in letters), b"\xf0\x9f", b"\xa9"]
    for _ in range(600):
        spelled = b"".join(rng.choices(spellings, k=rng.randrange(30))) + b"."
        stops = ["".join(rng.choices([*letters, "�"], k=rng.randint(1, 5))) for _ in range(3)]
        text = spelled.decode(errors="replace")
        ends = [(text.index(s) + len(s), text.index(s), s) for s in stops if s in text]
        _, end, first = min(ends, default=(0, len(text), None))

        tokens = cut(rng, spelled)
        reader = Detokenizer(SimpleNamespace(token_bytes=tokens.__getitem__), stops, ())
        sent, stop = "", None
        for token in range(len(tokens)):
            if stop := reader.push(token):
                break
            sent += reader.take(final=False) if rng.random() < 0.5 else ""
        assert (sent + reader.take(final=True), stop) == (text[:end], first), (tokens, stops)
        counts["texts with stop strings"] += 1


def damage(rng, file, others=()):
    """As a crash, a failing disk or a careless copy might."""
    whole = damaged = file.read_bytes()
    while damaged == whole:
        at = rng.choice([0, rng.randrange(len(whole)), max(0, len(whole) - rng.randint(1, 48))])
        before, after, length = whole[:at], whole[at:], rng.choice([1, 16, 4096])
        damaged = rng.choice(
            [
                before,
                after,
                before + bytes([after[0] ^ 1 << rng.randrange(8)]) + after[1:],
                before + bytes(len(after[:length])) + after[length:],
                before + rng.randbytes(length) + after,
                after + before,
                whole + whole[-length:],
                rng.choice([file, *others]).read_bytes(),
            ]
        )
    file.unlink()  # since the old one may still be mapped
    file.write_bytes(damaged)


def test_a_damaged_block_file_is_a_miss(any_seed, tmp_path, counts):
    rng, files = random.Random(any_seed), BlockFiles(tmp_path, 10**9)
    size = rng.choice([64, 5000])
    blocks = {rng.randbytes(KEY_BYTES): rng.randbytes(size) for _ in range(3)}
    for key, block in blocks.items():
        files.write(key, block)
    for key in rng.choices(list(blocks), k=100):
        damage(rng, files._block_file(key), sorted(tmp_path.iterdir()))
        assert (files.read(key, size), files.has(key)) == (None, False)
        files.write(key, blocks[key])
        assert {key: files.read(key, size) for key in blocks} == blocks
        counts["block files"] += 1


def test_a_damaged_list_of_blocks_loses_none_that_are_added_later(any_seed, tmp_path, counts):
    rng, files = random.Random(any_seed), BlockFiles(tmp_path, 10**9)
    files.write(others := rng.randbytes(KEY_BYTES), b"block")
    for _ in range(30):
        files.claim("owner", [rng.randbytes(KEY_BYTES) for _ in range(3)])
        damage(rng, files._owner_file("owner"))
        files.claim("owner", [key := rng.randbytes(KEY_BYTES)])
        files.write(key, b"block")
        files.forget("owner")
        assert list(tmp_path.iterdir()) == [files._block_file(others)]
        counts["lists of blocks"] += 1


def test_a_damaged_packed_file_is_packed_again(any_seed, tmp_path, counts):
    rng, packed = random.Random(any_seed), []
    network = SimpleNamespace(checkpoint=SimpleNamespace(files=[], stamp="[]"))
    size = rng.choice([64, 4096, 10_000])
    contents = [rng.randbytes(size) for _ in range(3)]

    def read(variant):
        def pack():
            packed.append(variant)
            return np.frombuffer(contents[variant], np.uint8)

        return Store(tmp_path).get(network, variant, "recipe", size, pack)[0].tobytes()

    assert [*map(read, range(3))] == contents
    files = sorted(tmp_path.glob("*.packed"))
    for file in rng.choices(files, k=60):
        packed.clear()
        damage(rng, file, files)
        assert ([*map(read, range(3))], len(packed)) == (contents, 1)
        counts["packed files"] += 1


def test_a_model_answers_the_same_from_damaged_files(any_seed, family_folder, tmp_path, counts):
    rng, results = random.Random(any_seed), []
    model = family_folder(["llama", "mistral", "qwen3_5"][any_seed % 3])
    for _ in range(3):
        with LLM(model, state_dir=tmp_path, threads=1) as llm:
            results.append(bits(llm.generate([*range(2, 102)], greedy(20, logprobs=1))[0]))
        files = sorted([*tmp_path.glob("blocks/*.block"), *tmp_path.glob("weights/*.packed")])
        assert {file.suffix for file in files} == {".block", ".packed"}
        for file in rng.sample(files, rng.randint(1, 5)):
            if file.stat().st_size:
                damage(rng, file, files)
    assert results[1:] == results[:1] * 2
    counts["starts on damaged files"] += 2
