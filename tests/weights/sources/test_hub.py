"""Models, drafters and adapters named by their hub ids, against a hub on loopback."""

import json
import logging
import random
import shutil

import pytest
from huggingface_hub import constants, hf_hub_download
from safetensors import safe_open

import tiny
from checks import bits, greedy
from commands import warmline
from gguf_files import Contents
from tuning import save_adapter
from warmline import LLM, LoadError
from warmline.runtime.loader import ModelPlan
from warmline.runtime.options import Options
from warmline.weights.sources import hub as hub_lookup
from warmline.weights.sources import hub_client
from warmline.weights.sources.gguf_names import choose_mmproj, choose_model, list_models

MODEL, WEIGHTS = "org/model", "model.safetensors"
PROMPT = tiny.random_tokens(random.Random(0), 20)


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(hub_client, "RETRY_SECONDS", (0, 0))
    monkeypatch.setattr(hub_lookup, "PATIENCE_SECONDS", 0.2)


@pytest.fixture(scope="module")
def ggufs(llama, tmp_path_factory):
    """A repository as quantisers publish them. Each file's context length tells it apart."""
    folder, contents = tmp_path_factory.mktemp("ggufs"), Contents(llama)
    for length, name in enumerate(("m-Q4_K_M", "m-Q4_K_S", "m-UD-Q4_K_XL", "mmproj-Q4_K_M"), 101):
        contents.keys["llama.context_length"] = length
        contents.write(folder / f"{name}.gguf")
    contents.keys["llama.context_length"] = 108
    (folder / "Q8_0").mkdir()
    contents.write(folder / "Q8_0/m.gguf", split_max_tensors=12)
    return {str(file.relative_to(folder)): file for file in folder.rglob("*.gguf")}


def plan(model=MODEL, **options):
    return ModelPlan(model, Options(**options))


def commit_of(plan):
    return plan.files.model.pinned.rpartition("@")[2]


def reply(model, adapter=None, **options):
    with LLM(model, dtype="float32", threads=1, **options) as llm:
        return bits(llm.generate(PROMPT, greedy(4, logprobs=1), adapter)[0])


def with_index(folder, shard):
    names = safe_open(folder / WEIGHTS, "numpy").keys()
    index = json.dumps({"weight_map": dict.fromkeys(names, shard)}).encode()
    return {WEIGHTS: None, shard: folder / WEIGHTS, f"{WEIGHTS}.index.json": index}


@pytest.mark.parametrize("failing_listings", [0, 2, 100])
def test_the_index_says_what_to_fetch_even_if_a_mirror_lists_nothing(failing_listings, hub, llama):
    spare = dict.fromkeys(("consolidated.safetensors", "onnx/model.onnx", "modeling.py"), b"x")
    shard = "model.safetensors-00001-of-00001.safetensors"  # as Qwen3.5's are named
    hub.publish(MODEL, llama, with_index(llama, shard) | spare)
    hub.failing_listings = failing_listings
    assert reply(MODEL) == reply(llama)
    assert hub.sent.keys().isdisjoint(spare)
    hub.requests.clear()
    assert plan().template.sources
    assert not hub.requests


def test_a_cached_model_starts_without_a_word_or_a_request(hub, llama, capfd):
    hub.publish(MODEL, llama)
    plan()
    capfd.readouterr()
    hub.requests.clear()
    plan(), plan("https://huggingface.co/org/model"), plan("hf.co/org/model")
    assert (hub.requests, *capfd.readouterr()) == ([], "", "")


def test_the_last_whole_snapshot_outlives_a_partial_newer_one(hub, llama, monkeypatch):
    old = hub.publish(MODEL, llama)
    plan()
    new = hub.publish(MODEL, llama, {WEIGHTS: (llama / WEIGHTS).read_bytes()[:-4] + bytes(4)})
    hub.refused[WEIGHTS] = (403, "")
    assert WEIGHTS in warmline("pull", MODEL, code=2)
    assert commit_of(plan()) == old
    hf_hub_download(MODEL, "config.json")  # as another tool might, which moves refs/main
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        assert commit_of(plan()) == old
    hub.refused.clear()
    assert new in warmline("pull", MODEL)
    assert commit_of(plan()) == new
    assert commit_of(plan(revision=old)) == commit_of(plan(f"{MODEL}@{old}")) == old


def download_as_another_tool(folder, *left_out):
    for file in folder.iterdir():
        if file.name not in left_out:
            hf_hub_download(MODEL, file.name)


def test_a_snapshot_without_its_end_tokens_is_completed_or_refused(hub, folder, monkeypatch):
    tiny.edit_json(folder / "generation_config.json", eos_token_id=[1, 7])
    hub.publish(MODEL, folder)
    download_as_another_tool(folder, "generation_config.json")
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        with pytest.raises(LoadError, match=r"cached copy lacks generation_config\.json"):
            plan()
    assert plan().model_config.eos_tokens == {1, 7}


def test_a_silent_hub_does_not_hang_a_copy_that_will_do(hub, folder, caplog):
    tiny.edit_json(folder / "tokenizer_config.json", chat_template=None)  # it may be in a file
    commit = hub.publish(MODEL, folder)
    download_as_another_tool(folder)
    hub.awake.clear()
    with caplog.at_level(logging.WARNING):
        assert commit_of(plan()) == commit
    assert "using the cached commit" in caplog.text


def test_an_edit_to_the_readme_packs_nothing_again(hub, llama, tmp_path):
    packed = []
    for text in (b"old", b"new"):
        hub.publish(MODEL, llama, {"README.md": text})
        warmline("pull", MODEL)
        LLM(MODEL, state_dir=tmp_path, threads=1).close()
        packed.append({f: f.stat().st_mtime_ns for f in (tmp_path / "weights").iterdir()})
    assert packed[0] == packed[1] != {}


def test_ranks_load_the_drivers_commits_whatever_the_hub_has_by_then(hub, llama, ggufs, tmp_path):
    adapter = save_adapter(llama, tmp_path / "adapter")

    def publish():
        repositories = {MODEL: (llama, {}), "org/gguf": (None, ggufs), "org/lora": (adapter, {})}
        return [hub.publish(name, *contents) for name, contents in repositories.items()]

    commits = publish()
    driver = plan(speculative_model="org/gguf:q4_k_s", lora_modules={"tuned": "org/lora"})
    publish()
    shutil.rmtree(hub.cache)  # as on another host
    rank = ModelPlan(*driver.portable())
    paths = (rank.files.model.path, rank.files.drafter.path.parent, rank.adapters[0].path)
    assert [path.name for path in paths] == commits
    shutil.rmtree(hub.cache)
    assert rank.adapter_reader.read_again(driver.adapters[0])


@pytest.mark.parametrize(
    ("name", "length"),
    [
        (MODEL, 101),
        ("org/model:latest", 101),
        ("hf.co/org/model:q4_k_s", 102),
        ("org/model:Q4_K_XL", 103),
        ("org/model:m-Q4_K_S.gguf", 102),
        ("org/model:Q8_0", 108),
        ("https://huggingface.co/org/model/tree/main", 101),
        ("https://huggingface.co/org/model/resolve/main/m-Q4_K_S.gguf?download=true", 102),
        ("https://huggingface.co/org/model/blob/main/Q8_0/m-00002-of-00002.gguf", 108),
    ],
)
def test_one_quantisation_is_fetched_and_no_other(name, length, hub, ggufs):
    hub.publish(MODEL, files=ggufs)
    loaded = plan(name)
    assert loaded.program.context_length == length
    assert {file.name for file in loaded.checkpoint.files} == {n.split("/")[-1] for n in hub.sent}
    hub.requests.clear()
    assert plan(name).program.context_length == length
    assert not hub.requests


def test_a_quantisation_that_happens_to_be_cached_is_not_the_default(hub, ggufs):
    hub.publish(MODEL, files=ggufs)
    hf_hub_download(MODEL, "m-Q4_K_S.gguf")
    assert plan().program.context_length == 101
    with pytest.raises(LoadError, match="no GGUF in Q6_K; name one of Q8_0, Q4_K_M, Q4_K_S, UD-"):
        plan("org/model:Q6_K")


@pytest.mark.parametrize(
    ("names", "tag", "chosen"),
    [
        ("Llama-3.2-1B-IQ4_XS.gguf ._Llama-3.2-1B-IQ4_XS.gguf imatrix.gguf", None, 0),
        ("q3.Q4_K_M.gguf q3.Q4_K_L.gguf mtp-q3.Q4_K_M.gguf", None, 0),
        ("qwen-fp16.gguf qwen-q4_k_m-00001-of-00002.gguf qwen-q4_k_m-00002-of-00002.gguf", None, 1),
        ("m-BF16.gguf m-F16.gguf mmproj-F16.gguf", "f16", 1),
        ("m-Q4_0_4_4.gguf m-Q4_0.gguf m-IQ4_NL.gguf", "Q4_0", 1),
        ("m.i1-Q2_K_S.gguf m.i1-Q2_K.gguf", "Q2_K", 1),
    ],
)
def test_publishers_file_names(names, tag, chosen):
    assert choose_model(list_models(names.split()), tag, MODEL) == names.split()[chosen]


@pytest.mark.parametrize("name", [MODEL, "org/gguf:Q8_0"])
def test_inspect_plans_from_headers_alone(name, hub, llama, ggufs):
    hub.publish(MODEL, llama), hub.publish("org/gguf", files=ggufs)
    fixed = ("--json", "--kv-cache-memory-bytes", "1MB")
    before = json.loads(warmline("inspect", name, *fixed))
    weights = [n for n in hub.sent if n.endswith((".gguf", ".safetensors"))]
    assert 0 < sum(hub.sent[n] for n in weights) < before["download_bytes"] / 5
    assert not [*hub.cache.rglob("*.gguf"), *hub.cache.rglob("*.safetensors")]
    hub.honours_ranges = False
    assert json.loads(warmline("inspect", name, *fixed))["precision"] == before["precision"]

    files = plan(name).checkpoint.files
    after = json.loads(warmline("inspect", name, *fixed))
    assert before.pop("download_bytes") == sum(file.stat().st_size for file in files)
    assert after.pop("download_bytes") == 0
    del before["memory"]["free"], after["memory"]["free"]
    assert before == after


@pytest.mark.parametrize(
    ("config", "flags", "cause"),
    [
        ({"model_type": "bloom"}, (), "bloom"),
        ({"quantization_config": {"quant_method": "hqq"}}, (), "hqq"),
        ({"num_hidden_layers": 3}, (), "layers.2"),
        ({}, ("--kv-cache-memory-bytes", "500TB"), "is free"),
    ],
)
def test_what_will_not_run_or_fit_is_refused_before_its_weights(config, flags, cause, hub, folder):
    tiny.edit_json(folder / "config.json", **config)
    hub.publish(MODEL, folder)
    for command in (("inspect", MODEL), ("generate", MODEL, "Hi")):
        assert cause in (said := warmline(*command, *flags, code=2))
        assert "warmline-preview" not in said
    assert hub.sent.get(WEIGHTS, 0) < 10**4


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("org/absent", "the hub has no such model"),
        ("org/gated", "accept its terms"),
        ("org/model@v9", "no such revision"),
        ("org/model@../x", "not the name of a branch"),
        ("org/model:Q4_K_M", "lists no GGUF files"),
        ("org/lora", r"is a LoRA adapter.* org/model --lora-modules NAME=org/lora"),
        ("org/pickled", "Pickled weights"),
        ("org/escaping", "files in its own folder"),
        ("smollm2:135m", "an Ollama model's name.*ollama pull smollm2:135m"),
        ("models/absent.gguf", "there is no file"),
    ],
)
def test_a_wrong_name_is_told_what_it_is(name, cause, hub, llama):
    hub.publish(MODEL, llama)
    base = json.dumps({"base_model_name_or_path": MODEL}).encode()
    hub.publish("org/lora", files={"adapter_config.json": base, "adapter_model.safetensors": b"x"})
    hub.publish("org/pickled", llama, {WEIGHTS: None, "pytorch_model.bin": b"x"})
    hub.publish("org/escaping", llama, with_index(llama, "../outside.safetensors"))
    hub.refused["org/gated"] = (403, "GatedRepo")
    with pytest.raises(LoadError, match=cause):
        plan(name)


@pytest.mark.parametrize(
    ("names", "chosen"),
    [
        ("mmproj-F32.gguf mmproj-F16.gguf ._mmproj-F16.gguf", 1),
        ("mmproj-model-f16.gguf mmproj-gemma-3-4b-it-Q8_0.gguf", 1),
        ("mmproj-gemma-3-12b-it-f16.gguf gemma-3-4b-it.mmproj-f16.gguf", 1),
        ("mmproj-gemma-3-12b-it-f16.gguf", None),
    ],
)
def test_a_models_own_mmproj_is_chosen(names, chosen):
    found = choose_mmproj(names.split(), "gemma-3-4b-it-Q4_K_M.gguf")
    assert found == (chosen and names.split()[chosen])
