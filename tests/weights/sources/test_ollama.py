"""Models in Ollama's store, with what their manifests add."""

import json
import random

import pytest

import tiny
from checks import bits, greedy
from commands import warmline
from gguf_files import Contents, as_gguf_adapter
from tuning import save_adapter
from warmline import LLM, LoadError
from warmline.runtime.loader import ModelPlan
from warmline.runtime.options import Options

PROMPT = tiny.random_tokens(random.Random(0), 20)
ASKED = [{"role": "user", "content": "Hi"}]
GO = "{{ range .Messages }}<|start|>{{ .Role }}: {{ .Content }}<|end|>{{ end }}<|start|>assistant:"


@pytest.fixture(scope="module")
def gguf(llama, tmp_path_factory):
    return Contents(llama).write(tmp_path_factory.mktemp("gguf") / "model")


@pytest.fixture(scope="module")
def untemplated(llama, tmp_path_factory):
    contents = Contents(llama)
    contents.keys["tokenizer.chat_template"] = None
    return contents.write(tmp_path_factory.mktemp("gguf") / "model")


def plan(name, **options):
    return ModelPlan(name, Options(**options))


@pytest.mark.parametrize(
    ("stored", "name"),
    [
        ("tiny:1b", "ollama://tiny:1b"),
        ("tiny:1b-q4_K_M", "Tiny:1B-Q4_K_M"),
        ("tiny:latest", "ollama://tiny"),
        ("someone/tiny:1b", "someone/tiny:1b"),
        ("hf.co/org/tiny-GGUF:Q4_K_M", "hf.co/org/tiny-GGUF:Q4_K_M"),
        ("registry.example:5000/team/tiny:1b", "registry.example:5000/team/tiny:1b"),
    ],
)
def test_a_model_is_read_in_place(stored, name, gguf, ollama, hub):
    ollama.add(stored, model=gguf, license="Some terms.")
    loaded = plan(name)
    assert loaded.checkpoint.files[0].parent == ollama.folder / "blobs"
    assert ModelPlan(*loaded.portable()).checkpoint.files == loaded.checkpoint.files
    assert not hub.requests


def test_the_manifests_template_system_text_and_turns_make_the_prompt(untemplated, ollama):
    turns = [{"role": "user", "content": "A"}, {"role": "assistant", "content": "B"}]
    ollama.add("tiny:1b", model=untemplated, template=GO, system="Be brief.", messages=turns)
    rest = "<|end|><|start|>user: A<|end|><|start|>assistant: B<|end|><|start|>user: Hi<|end|>"
    with LLM("tiny:1b", threads=1) as llm:
        for system, messages in {
            "Be brief.": ASKED,
            "Mine.": [{"role": "system", "content": "Mine."}, *ASKED],
        }.items():
            (result,) = llm.chat(messages, greedy(1))
            assert result.prompt == f"<|start|>system: {system}{rest}<|start|>assistant:"
        in_session = llm.session("ollama").send("Hi", greedy(1))
        assert in_session.prompt_token_ids == llm.chat(ASKED, greedy(1))[0].prompt_token_ids


def test_the_ggufs_own_template_comes_first(gguf, ollama):
    ollama.add("tiny:1b", model=gguf, template=GO)
    assert plan("tiny:1b").template.sources == {"default": tiny.TEMPLATE}


def test_parameters_become_defaults_and_the_rest_are_named(gguf, ollama, caplog):
    given = {"temperature": 0.3, "repeat_penalty": 1.1, "stop": ["<|start|>", "User:"]}
    ollama.add("tiny:1b", model=gguf, params=given | {"num_predict": -1, "mirostat": 2})
    config = plan("tiny:1b").model_config
    assert (config.defaults.temperature, config.defaults.repetition_penalty) == (0.3, 1.1)
    assert (config.defaults.stop_strings, config.eos_tokens) == (["User:"], {0, 1})
    assert "sets mirostat, which" in caplog.text
    overridden = plan("tiny:1b", override_generation_config={"temperature": 0.9})
    assert overridden.model_config.defaults.temperature == 0.9


def test_an_adapter_layer_is_always_on(llama, gguf, ollama, tmp_path):
    peft = save_adapter(llama, tmp_path / "peft")
    ollama.add("tuned:1b", model=gguf, adapter=as_gguf_adapter(llama, peft).write(tmp_path / "a"))
    modules, scored = {"peft": peft, "layer": "ollama://tuned:1b"}, greedy(3, logprobs=1)
    with LLM(gguf, dtype="float32", threads=1, lora_modules=modules) as llm:
        base, *tuned = map(bits, llm.generate([PROMPT] * 3, scored, [None, *modules]))
    with LLM("tuned:1b", dtype="float32", threads=1) as llm:
        assert [bits(llm.generate(PROMPT, scored)[0])] * 2 == tuned != [base] * 2


def edit_layer(**fields):
    def edit(manifest):
        saved = json.loads(manifest.read_text())
        saved["layers"][0] |= fields
        manifest.write_text(json.dumps(saved))

    return edit


@pytest.mark.parametrize(
    ("layers", "damage", "cause"),
    [
        ({}, lambda manifest: manifest.rename(manifest.with_name("3b")), "has only tiny:3b"),
        ({}, lambda manifest: manifest.write_text("{"), "JSON"),
        ({}, edit_layer(digest="sha256:../../secret"), "not a SHA-256 digest"),
        ({}, edit_layer(digest="sha256:" + "0" * 64), "is missing; run `ollama pull tiny:1b`"),
        ({}, edit_layer(mediaType="application/vnd.ollama.image.tensor"), "separate tensors"),
        ({"params": {"top_p": "most"}}, str, "tiny:1b.*top_p"),
        ({"messages": [1]}, str, "the messages in"),
        ({"system": "x" * (2**20 + 1)}, str, "more than 1,048,576 bytes"),
    ],
)
def test_a_damaged_model_is_refused_with_its_cause(layers, damage, cause, gguf, ollama):
    damage(ollama.add("tiny:1b", model=gguf, **layers))
    with pytest.raises(LoadError, match=cause):
        plan("tiny:1b")


def test_a_template_that_cannot_be_translated_costs_only_chat(untemplated, ollama, caplog):
    ollama.add("tiny:1b", model=untemplated, template="{{ .Prompt | shout }}")
    assert not plan("tiny:1b").template.sources
    assert "until chat_template is set" in caplog.text
    assert "shout" in caplog.text


def test_near_misses_say_what_to_type(gguf, ollama, hub):
    ollama.add("someone/tiny:latest", model=gguf)
    assert "name ollama://someone/tiny" in warmline("inspect", "someone/tiny", code=2)
    assert "set OLLAMA_MODELS to it" in warmline("inspect", ollama.folder, code=2)
