"""What a GGUF says of text: its tokenizer, templates, end tokens and sampling defaults."""

import io
import json
import random

import pytest
import sentencepiece
import tokenizers
import transformers
from huggingface_hub import hf_hub_download

from checks import SMOLLM
from gguf_files import Contents
from warmline.inputs.calibration_text import DOCUMENT
from warmline.runtime.loader import ModelPlan
from warmline.runtime.options import Options
from warmline.weights.sources.gguf.vocabulary import CONTROL, NORMAL, USER_DEFINED, Vocabulary

SCRAPS = [*" \n\t.,'/é中🦀½", "  ", "\r\n", "'LL", "e\u0301", "1234567", "HTTPServer", "<|im_end|>"]


def noisy_texts(count=200):
    rng, words = random.Random(0), DOCUMENT.split()
    return [
        "".join(rng.choice(rng.choice([SCRAPS, words])) for _ in range(rng.randrange(12)))
        for _ in range(count)
    ]


def vocabulary(architecture=None, **keys):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return Vocabulary(metadata | {"general.architecture": architecture})


@pytest.fixture(scope="module")
def smollm_definition():
    return json.loads(
        tokenizers.Tokenizer.from_file(hf_hub_download(SMOLLM, "tokenizer.json")).to_str()
    )


@pytest.mark.parametrize(
    ("rule", "made_by"),
    [
        ("smollm", None),
        ("gpt-2", "GPT2Tokenizer"),
        ("qwen2", "Qwen2Tokenizer"),
        ("qwen35", "Qwen3_5Tokenizer"),
    ],
)
def test_byte_level_ids_are_the_original_tokenizers(rule, made_by, smollm_definition):
    """A real vocabulary, under the rule as transformers defines it."""
    model, added = smollm_definition["model"], smollm_definition["added_tokens"]
    original = tokenizers.Tokenizer.from_str(json.dumps(smollm_definition))
    if made_by:
        defined = getattr(transformers, made_by)().backend_tokenizer
        original.normalizer, original.pre_tokenizer = defined.normalizer, defined.pre_tokenizer
    rebuilt = vocabulary(
        model="gpt2",
        pre=rule,
        tokens=sorted(model["vocab"], key=model["vocab"].get),
        token_type=[CONTROL] * len(added) + [NORMAL] * (len(model["vocab"]) - len(added)),
        merges=[" ".join(pair) for pair in model["merges"]],
        **{"normalizer.nfc": True} if rule == "qwen35" else {},
    ).tokenizer()
    for text in noisy_texts():
        assert rebuilt.encode(text) == original.encode(text).ids, text


@pytest.mark.parametrize(
    ("has_prefix", "keys"),
    [(True, {}), (False, {"add_space_prefix": False}), (False, {"architecture": "gemma3"})],
    ids=["llama", "as the file says", "Ollama's Gemma 3"],
)
def test_sentencepiece_ids_are_the_original_tokenizers(has_prefix, keys):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(DOCUMENT.splitlines()),
        model_writer=(saved := io.BytesIO()),
        model_type="bpe",
        vocab_size=900,
        byte_fallback=True,
        add_dummy_prefix=has_prefix,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        num_threads=1,
        minloglevel=2,
    )
    original = sentencepiece.SentencePieceProcessor(model_proto=saved.getvalue())
    rebuilt = vocabulary(
        model="llama",
        tokens=original.id_to_piece([*range(900)]),
        scores=original.get_score([*range(900)]),
        token_type=[2, 3, 3] + [6] * 256 + [1] * 641,
        bos_token_id=1,
        **keys,
    ).tokenizer()
    for text in noisy_texts():
        text = text.replace("<|im_end|>", "")
        assert rebuilt.encode(text) == original.encode(text, add_bos=True), text
        assert rebuilt.decode(original.encode(text)) == text


def test_gemma_4s_merges_span_words_and_its_markers_stay_whole():
    tokens = ["<bos>", "<turn|>", "<|channel>", "a", "\u2581", "\n", "a\u2581", "\n\n", "<0x62>"]
    types, merges = [CONTROL, CONTROL, USER_DEFINED, *[NORMAL] * 5, 6], ["a \u2581", "\n \n"]
    first = {"model": "gemma4", "architecture": "gemma4", "add_bos_token": False}
    for keys in ({"model": "gemma4"}, first, {"model": "llama", "pre": "gemma4"}):  # and Ollama's
        listed = vocabulary(tokens=tokens, token_type=types, merges=merges, bos_token_id=0, **keys)
        tokenizer = listed.tokenizer()
        assert tokenizer.encode("a a\n\nb<|channel><turn|>") == [0, 6, 3, 7, 8, 2, 1]
        assert tokenizer.special_ids == {0, 1}
        assert listed.end_tokens() == [1]


@pytest.mark.parametrize(
    ("tokens", "keys", "ends"),
    [
        (["<|end_of_text|>", "<|start_header_id|>", "<|eom_id|>", "<|eot_id|>"], {}, [0, 2, 3]),
        (["<eos>", "</s>", "<end_of_turn>"], {}, [0, 2]),
        (["<|return|>", "<|end|>", "<|call|>"], {}, [0, 2]),
        (
            ["a", "<|user|>", "<|observation|>", "b"],
            {"eot_token_id": 1, "eom_token_id": 2},
            [0, 1, 2],
        ),
        (["a", "[gMASK]", "<|user|>", "<|observation|>", "<|assistant|>"], {}, [0, 2, 3]),
        (["a", "<|user|>", "<|end|>"], {}, [0, 2]),
        (["a", "b", "c"], {"eos_token_ids": [0, 2]}, [0, 2]),
    ],
)
def test_a_turn_ends_at_more_than_the_eos_token(tokens, keys, ends):
    assert vocabulary(tokens=tokens, eos_token_id=0, **keys).end_tokens() == ends


def test_templates_special_tokens_and_sampling_defaults_come_from_the_file(llama, tmp_path):
    contents = Contents(llama)
    contents.keys |= {
        "tokenizer.chat_template.tool_use": "tools {{ eos_token }}",
        "tokenizer.chat_templates": ["tool_use"],
        "tokenizer.ggml.eot_token_id": 9,
        "tokenizer.ggml.fim_pre_token_id": 0,
        "general.sampling.temp": 0.6,
        "general.sampling.top_k": 20,
    }
    plan, original = (ModelPlan(m, Options()) for m in (contents.write(tmp_path / "m"), llama))
    asked = [{"role": "user", "content": DOCUMENT[:500]}]
    assert plan.tokenizer.agrees_with(original.tokenizer)
    assert plan.template.render(asked) == original.template.render(asked)
    assert plan.template.render(asked, tools=[{}]) == "tools <|end|>"
    assert plan.tokenizer.special["fim_prefix_token"] == "<|start|>"
    assert plan.tokenizer.token_bytes(402) == b""  # which only pads the vocabulary
    assert plan.model_config.eos_tokens == {1, 9}
    assert (plan.model_config.defaults.temperature, plan.model_config.defaults.top_k) == (0.6, 20)
