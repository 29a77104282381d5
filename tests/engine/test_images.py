"""Images in the loop: what is encoded when, and with the other features."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

import tiny
from checks import bits
from vision import IMAGE_TOKEN, TEXT, asked, picture
from warmline import LLM, InputError, LoadError, SamplingParams
from warmline.chat.conversation import Chat
from warmline.chat.turn import Turn
from warmline.engine import encoder

GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=1)
FIRST, SECOND = picture(1), picture(2)


@pytest.fixture
def model(vision_folder):
    return vision_folder("qwen3_vl")


def encoded(llm):
    return llm._loaded.engine.encoder.images_encoded


def test_an_image_is_encoded_once_even_across_a_restart(model, state):
    question = [asked(FIRST, "What is in this picture, in a word or two?")]
    with LLM(model, threads=1, state_dir=state) as llm:
        llm.generate("Text alone.", GREEDY)
        assert llm._loaded.engine.backend._tower._tower is None
        first, twin = llm.chat([question, question], GREEDY)
        (other,) = llm.chat([asked(SECOND, question[0]["content"][1]["text"])], GREEDY)
        assert other.prompt_token_ids == first.prompt_token_ids
        assert other.num_cached_tokens == 0
        assert bits(first) == bits(twin) != bits(other)
        (moved,) = llm.chat([asked("Look: ", FIRST)], GREEDY)
        assert encoded(llm) == 2
    with LLM(model, threads=1, state_dir=state) as llm:
        (restored,) = llm.chat(question, GREEDY)
        assert len(restored.prompt_token_ids) - restored.num_cached_tokens <= 16
        (elsewhere,) = llm.chat([asked("And now? ", FIRST)], GREEDY)
        assert encoded(llm) == 0
        assert llm._loaded.engine.backend._tower._tower is None
    assert bits(restored) == bits(first)
    with LLM(model, threads=1, enable_prefix_caching=False) as llm:
        fresh = llm.chat([[asked("Look: ", FIRST)], [asked("And now? ", FIRST)]], GREEDY)
    assert [*map(bits, fresh)] == [bits(moved), bits(elsewhere)]


def test_users_and_salts_share_no_embeddings(model):
    with LLM(model, threads=1) as llm:
        for user, salt in [("a", None), ("a", None), ("b", None), ("b", "s")]:
            turn = Turn(llm._loaded, Chat(messages=[asked(FIRST)], cache_salt=salt), GREEDY)
            turn.request.assign_to(user)
            list(llm._loaded.run([turn.request]))
        assert encoded(llm) == 3


def test_other_replies_go_on_while_an_image_is_encoded(model, monkeypatch):
    monkeypatch.setattr(encoder, "SLICE_SECONDS", 0)
    with LLM(model, threads=1, speculative_model="none") as llm:
        backend, calls = llm._loaded.engine.backend, []
        backend.load_tower()
        for name in ("encode", "submit"):
            method = getattr(backend, name)

            def spy(*given, name=name, method=method):
                calls.append(name[0])
                return method(*given)

            monkeypatch.setattr(backend, name, spy)
        long = SamplingParams(max_tokens=900, ignore_eos=True)
        llm.chat([[asked("Go on.")], [asked(FIRST)]], [long, GREEDY])
    assert calls.count("e") > 10
    assert "ee" not in "".join(calls)


def save_adapter(folder):
    folder.mkdir()
    name = "base_model.model.model.language_model.layers.0.self_attn.q_proj.lora_{}.weight"
    torch.manual_seed(0)
    width = TEXT["hidden_size"]
    parts = {name.format("A"): torch.randn(4, width), name.format("B"): torch.randn(width, 4)}
    save_file(parts, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 4, "target_modules": ["q_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def test_adapters_speculation_and_ranks_leave_the_bits_alone(model, tmp_path):
    options = {"threads": 1, "disk_cache_bytes": 0}
    options["lora_modules"] = {"tuned": save_adapter(tmp_path / "tuned")}
    chats, names = [[asked("See ", FIRST, SECOND, "Which?")]] * 2, [None, "tuned"]
    with LLM(model, speculative_model="none", **options) as llm:
        base, tuned = llm.chat(chats, GREEDY, names)
        assert encoded(llm) == 2
    assert bits(base) != bits(tuned)
    drafting = {"speculative_model": model, "num_speculative_tokens": 3}
    with LLM(model, tensor_parallel_size=2, **drafting, **options) as llm:
        results = llm.chat(chats, GREEDY, names)
    assert results[0].metrics.num_draft_tokens
    assert [*map(bits, results)] == [bits(base), bits(tuned)]


def test_a_session_keeps_its_images(model, state, tmp_path):
    FIRST.save(file := tmp_path / "first.png")
    part = {"type": "image_url", "image_url": {"url": file.as_uri()}}
    with LLM(model, threads=1, state_dir=state, allowed_local_media_path=tmp_path) as llm:
        session = llm.session("a")
        session.send([part, {"type": "text", "text": "What is this?"}], GREEDY)
        expected = session.fork().send("And why?", GREEDY)
    file.unlink()
    with LLM(model, threads=1, state_dir=state, disk_cache_bytes=0) as llm:
        copy = llm.import_session(json.loads(json.dumps(llm.session("a").export())), "b")
        assert bits(copy.send("And why?", GREEDY)) == bits(expected)


def test_a_session_goes_on_after_a_reply_with_an_image_token(model, state):
    with LLM(model, threads=1, state_dir=state) as llm:
        session, stray = llm.session(), SamplingParams(max_tokens=1, logit_bias={IMAGE_TOKEN: 100})
        first = session.send(asked(FIRST)["content"], stray)
        assert first.outputs[0].token_ids == [IMAGE_TOKEN]
        places = session.send("Why?", GREEDY).prompt_token_ids.count(IMAGE_TOKEN)
    assert places == first.prompt_token_ids.count(IMAGE_TOKEN)


def test_a_template_that_takes_only_parts_is_given_them(model):
    template = (
        "{% for m in messages %}{% for p in m.content %}{{ p.text }}{% if p.type == 'image' %}"
        "[<|vision_start|><|image_pad|><|vision_end|>]{% endif %}{% endfor %};{% endfor %}"
    )
    with LLM(model, threads=1, chat_template=template) as llm:
        (result,) = llm.chat([{"role": "system", "content": "a"}, asked("b", FIRST, "c")], GREEDY)
    assert result.prompt.replace("<|image_pad|>", "") == "a;b[<|vision_start|><|vision_end|>]c;"


def test_generate_takes_pillow_images_and_the_tower_has_its_own_precision(model):
    place = "<|vision_start|><|image_pad|><|vision_end|>"
    with LLM(model, threads=1, dtype="int4", precision={"visual.merger": "float32"}) as llm:
        (chatted,) = llm.chat([asked(FIRST, "Hi")], GREEDY)
        prompt = f"<|start|>user\n{place}Hi<|end|>\n<|start|>assistant\n"
        (plain,) = llm.generate({"prompt": prompt, "multi_modal_data": {"image": FIRST}}, GREEDY)
        assert bits(plain) == bits(chatted)
        with pytest.raises(InputError, match="2 images, but the prompt has 1 places"):
            llm.generate({"prompt": prompt, "multi_modal_data": {"image": [FIRST, SECOND]}})
        assert llm.precision_plan["visual.merger.linear_fc1"] == "float32"
        assert llm.precision_plan["visual.blocks.0.attn.qkv"] == "int8"


def test_what_keeps_a_model_from_seeing_is_named_and_text_goes_on(vision_folder, tmp_path):
    folder = shutil.copytree(vision_folder("gemma3"), tmp_path / "model")
    with (
        LLM(folder, threads=1, max_num_batched_tokens=8) as llm,
        pytest.raises(InputError, match="raise max_num_batched_tokens"),
    ):
        llm.chat([asked(FIRST)])
    tiny.edit_json(folder / "preprocessor_config.json", do_pan_and_scan=True)
    with LLM(folder, threads=1) as llm:
        with pytest.raises(InputError, match=r"images are not supported.*do_pan_and_scan"):
            llm.chat([asked(FIRST)])
        assert llm.chat([asked("Hi")], GREEDY)[0].outputs[0].token_ids


def test_processor_settings_take_effect_or_are_refused(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    tiny.edit_json(folder / "preprocessor_config.json", min_pixels=1, max_pixels=10**6)
    counts = []
    for settings in ({"max_pixels": 4096}, {"size": {"longest_edge": 4096}}, {}):
        with LLM(folder, threads=1, mm_processor_kwargs=settings) as llm:
            counts.append(llm._loaded.plan.vision.tower.layout(400, 300).tokens)
    assert counts[0] == counts[1] < counts[2]
    with pytest.raises(LoadError, match="do_image_splitting, which means nothing"):
        LLM(folder, mm_processor_kwargs={"do_image_splitting": False})


@pytest.mark.parametrize("name", ["gemma3", "qwen3_vl"])
def test_text_has_the_same_bits_as_with_images_off(vision_folder, name):
    results = []
    for limit in (0, 1):
        options = {"limit_mm_per_prompt": {"image": limit}, "disk_cache_bytes": 0}
        with LLM(vision_folder(name), threads=1, **options) as llm:
            results += llm.chat([asked("Why are there two tides a day?")], GREEDY)
    assert results[0].prompt_token_ids == results[1].prompt_token_ids
    assert bits(results[0]) == bits(results[1])
