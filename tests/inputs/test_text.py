import json
import random

import pytest
import tokenizers
import transformers
from tokenizers import decoders, normalizers, processors

import tiny
from checks import SMOLLM, greedy
from warmline import LLM, InputError, SamplingParams
from warmline.inputs.chat_template import ChatTemplate
from warmline.inputs.detokenizer import Detokenizer
from warmline.inputs.tokenizer import read_tokenizer

HELLO = [{"role": "user", "content": "Héllo <b>"}]


@pytest.fixture(scope="module")
def tokenizer(llama):
    return read_tokenizer(llama / "tokenizer.json", {})


def stream(tokenizer, tokens, stops=()):
    """The pieces that would be sent, and the stop string that ended them."""
    text, pieces, stop = Detokenizer(tokenizer, stops, tokenizer.special_ids), [], None
    for token in tokens:
        if stop := text.push(token):
            break
        pieces.append(text.take(final=False))
    return [*pieces, text.take(final=True)], stop


@pytest.mark.parametrize("seed", range(20))
def test_any_tokens_stream_to_the_librarys_text(seed, tokenizer, llama):
    tokens = tiny.random_tokens(random.Random(seed), 200)
    library = tokenizers.Tokenizer.from_file(str(llama / "tokenizer.json"))
    assert "".join(stream(tokenizer, tokens)[0]) == library.decode(tokens)


def test_a_character_split_over_tokens_arrives_whole(tokenizer):
    tokens = tokenizer.encode("🦀")
    assert len(tokens) > 1
    assert [piece for piece in stream(tokenizer, tokens)[0] if piece] == ["🦀"]
    assert b"".join(map(tokenizer.token_bytes, tokens)) == "🦀".encode()


@pytest.mark.parametrize("seed", range(50))
def test_no_part_of_a_stop_string_is_sent(seed, tokenizer):
    rng = random.Random(seed)
    text = "".join(rng.choices(["the", " the", "er", "é", " "], k=30))
    stops = ["".join(rng.choices("ther é", k=rng.randint(2, 4))) for _ in range(3)]
    pieces, stop = stream(tokenizer, tokenizer.encode(text), stops)
    ends = sorted((text.index(s) + len(s), text.index(s), s) for s in stops if s in text)
    assert ("".join(pieces), stop) == ((text[: ends[0][1]], ends[0][2]) if ends else (text, None))


def test_half_a_stop_string_is_held_then_released(tokenizer):
    pieces, _ = stream(tokenizer, tokenizer.encode("a <"), ["<x>"])
    assert ("".join(pieces[:-1]), pieces[-1]) == ("a ", "<")


def test_sentencepiece_spaces_and_bytes(tmp_path):
    vocabulary = ["▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    ids = {token: id for id, token in enumerate(vocabulary)}
    library = tokenizers.Tokenizer(tokenizers.models.BPE(ids, [("▁", "a")], byte_fallback=True))
    library.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    library.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    library.enable_truncation(2)
    library.save(str(tmp_path / "tokenizer.json"))
    tokenizer = read_tokenizer(tmp_path / "tokenizer.json", {})
    assert "".join(stream(tokenizer, tokenizer.encode(" a é  aa"))[0]) == " a é  aa"


def test_one_bos_by_every_route(folder):
    library = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    library.post_processor = processors.TemplateProcessing(
        single="<|start|> $A", special_tokens=[("<|start|>", 0)]
    )
    library.save(str(folder / "tokenizer.json"))
    with LLM(folder) as llm:
        results = llm.generate(["Hi", "<|start|>Hi"], greedy(1)) + llm.chat(HELLO, greedy(1))
        assert llm.generate([5, 6], greedy(1))[0].prompt_token_ids == [5, 6]
    for result in results:
        assert result.prompt_token_ids[0] == 0 != result.prompt_token_ids[1]


def test_end_ids_from_every_file_stop(folder):
    tiny.edit_json(folder / "config.json", eos_token_id=20)
    tiny.edit_json(folder / "generation_config.json", eos_token_id=[21, 22])
    with LLM(folder) as llm:
        for token in (20, 21, 22, tiny.EOS):
            (reply,) = llm.generate("a", SamplingParams(logit_bias={token: 100}))[0].outputs
            assert (reply.token_ids, reply.text, reply.finish_reason) == ([token], "", "stop")


def test_a_real_chat_has_transformers_ids_and_a_sensible_answer(smollm):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    (result,) = smollm.chat(messages, SamplingParams(temperature=0, max_tokens=60))
    reference = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    expected = reference.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert result.prompt_token_ids == expected
    assert "Paris" in result.outputs[0].text


def test_a_template_file_renders_as_in_transformers(folder):
    (folder / "chat_template.jinja").write_text(
        "{{ bos_token }}{{ strftime_now('%Y') }}{{ mood }}\n{{ tools | tojson(indent=1) }}\n"
        "{% for m in messages %}\n"
        "  {% if m.role == 'robot' %}{{ raise_exception('no robots') }}{% endif %}\n"
        "  {% if m.role == 'skip' %}{% continue %}{% endif %}\n"
        "  {% generation %}{{ m.content | tojson }}{% endgeneration %}\n"
        "  {% for c in m.tool_calls %}{{ c.function.arguments | tojson }}{% endfor %}\n"
        "{% endfor %}\n"
    )
    tools = [{"type": "function", "function": {"name": "z", "description": "<é>"}}]

    def messages(arguments):
        call = {"type": "function", "function": {"name": "z", "arguments": arguments}}
        calling = {"role": "assistant", "content": "", "tool_calls": [call]}
        return [*HELLO, {"role": "skip", "content": "x"}, calling]

    arguments = {"b": '{"still": "text"}', "a": 1}
    expected = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        messages(arguments), tools=tools, tokenize=False, mood="calm"
    )
    with LLM(folder) as llm:
        options = {"tools": tools, "chat_template_kwargs": {"mood": "calm"}}
        assert llm.chat(messages(json.dumps(arguments)), greedy(1), **options)[0].prompt == expected
        with pytest.raises(InputError, match="no robots"):
            llm.chat([{"role": "robot", "content": ""}])


def test_a_template_cannot_run_code(folder):
    (folder / "chat_template.jinja").write_text(
        "{{ messages.__class__.__base__.__subclasses__() }}"
    )
    with LLM(folder) as llm, pytest.raises(InputError, match="unsafe"):
        llm.chat(HELLO)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "runs"),
        ("{{ 9 ** (9 ** 9) }}", "runs"),  # in one operation
        ("{{ 'a'.ljust(10 ** 10) }}", "memory"),
    ],
)
def test_a_template_that_would_never_end_is_stopped(template, cause):
    with pytest.raises(InputError, match=cause):
        ChatTemplate({"default": template}, {}).render(HELLO)
    assert ChatTemplate({"default": "{{ messages[0].role }}"}, {}).render(HELLO) == "user"
