"""`tokenizer`, `chat_template`, `override_generation_config`, and sizes with units."""

import json

import pytest

import tiny
from checks import greedy
from commands import warmline
from gguf_files import Contents
from warmline import LLM, InputError, LoadError, SamplingParams
from warmline.backends.native.plan import NativePlan
from warmline.runtime.loader import ModelPlan
from warmline.runtime.options import Options

ASKED = [{"role": "user", "content": "Hi"}]
TEMPLATE = "{% for m in messages %}\n{{ m.content }}é{{ eos_token }}\n{% endfor %}"


def plan(model, **options):
    return ModelPlan(model, Options.from_keywords(options))


def test_a_tokenizer_stands_in_for_one_that_cannot_be_rebuilt(llama, folder, hub, tmp_path):
    contents = Contents(llama)
    contents.keys["tokenizer.ggml.pre"] = "klingon"
    model = contents.write(tmp_path / "m.gguf")
    with pytest.raises(LoadError, match="name the original model as `tokenizer`"):
        plan(model)
    tiny.edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE)
    hub.publish("org/original", folder)
    loaded = plan(model, tokenizer="org/original")
    assert loaded.tokenizer.encode("Some text.") == plan(llama).tokenizer.encode("Some text.")
    assert loaded.template.render(ASKED) == "Hié<|end|>\n"
    assert "model.safetensors" not in hub.sent
    tiny.edit_json(folder / "tokenizer_config.json", chat_template=None)
    assert plan(model, tokenizer=folder).template.source == tiny.TEMPLATE


def test_a_tokenizer_that_does_not_fit_is_refused(llama, tmp_path):
    with pytest.raises(LoadError, match=r"has no tokenizer\.json"):
        plan(llama, tokenizer=tmp_path)
    with pytest.raises(LoadError, match="has 400 tokens, but the model has only 300"):
        plan(tiny.save_llama(tmp_path, vocab_size=300), tokenizer=llama)


def test_a_template_as_text_or_as_any_file_that_holds_one(llama, tmp_path):
    (jinja := tmp_path / "t.jinja").write_text(TEMPLATE, "utf-8-sig", newline="\r\n")
    (config := tmp_path / "c.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    for given in (TEMPLATE, jinja, str(jinja), config):
        assert plan(llama, chat_template=given).template.render(ASKED) == "Hié<|end|>\n"
    printed = warmline(
        *("generate", llama, "Hi", "--chat", "--json", "--chat-template", jinja),
        *("--max-tokens", "1", "--threads", "1"),
    )
    assert json.loads(printed)["prompt"] == "Hié<|end|>\n"


def test_overrides_replace_the_models_defaults_but_not_a_requests_settings(folder):
    tiny.edit_json(folder / "generation_config.json", do_sample=False, top_k=7, max_new_tokens=9)
    overrides = '{"temperature": 0.5, "max_tokens": 3}'
    with LLM(folder, override_generation_config=overrides, threads=1) as llm:
        defaults = llm._loaded.model_config.defaults
        results = llm.generate(["Hi"] * 2, [SamplingParams(ignore_eos=True), greedy(5)])
    assert (defaults.temperature, defaults.top_k) == (0.5, 7)
    assert [len(result.outputs[0].token_ids) for result in results] == [3, 5]


@pytest.mark.parametrize(
    ("text", "size"),
    [("2GB", 2 * 10**9), ("512MiB", 2**29), ("1.5 gb", 15 * 10**8), ("2G", 2**31), ("4096", 4096)],
)
def test_sizes_take_units(text, size):
    options = Options.from_keywords({"kv_cache_memory_bytes": text, "disk_cache_bytes": text})
    assert options.kv_cache_memory_bytes == options.disk_cache_bytes == size


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"chat_template": "chatml"}, "neither a Jinja template nor a UTF-8 file"),
        ({"chat_template": 5}, "a template or its file"),
        ({"override_generation_config": {"temprature": 1}}, "not 'temprature'"),
        ({"override_generation_config": {"top_p": 2}}, "in override_generation_config, top_p"),
        ({"override_generation_config": "{top_p: 1}"}, "not JSON"),
        ({"kv_cache_memory_bytes": "2 gigs"}, "such as 2GB or 512MiB"),
        ({"disk_cache_bytes": "-1GB"}, "such as 2GB or 512MiB"),
    ],
)
def test_a_bad_value_is_refused_with_its_cause(options, cause):
    with pytest.raises(InputError, match=cause):
        Options.from_keywords(options)


def test_max_model_len_is_shortened_only_to_a_cache_size_that_was_given(llama, caplog, monkeypatch):
    with LLM(llama, max_model_len=400, kv_cache_memory_bytes="50kB", threads=1) as llm:
        assert llm._loaded.model_config.context_length < 400
    assert "the cache limits a sequence to" in caplog.text
    needed = plan(llama, kv_cache_memory_bytes="50kB").memory.total
    monkeypatch.setattr(NativePlan, "free_memory", lambda _: needed)
    assert plan(llama).model_config.context_length < 400
    with pytest.raises(LoadError, match="is free"):
        LLM(llama, max_model_len=400)
