"""`serve`'s flags, its config file and its log; and `list`, `rm`, `prune` and `ps`."""

import json
import re
import signal
import tomllib
from dataclasses import replace
from pathlib import Path
from unittest import mock

import httpx
import pytest

from commands import warmline
from serving import serving_config, serving_process
from warmline.cli.serve_config import ConfigFile, served_models
from warmline.runtime.options import Options
from warmline.server.service import Service, ServiceConfig
from warmline.weights.sources.locate import locate

ROOT = Path(__file__).parents[2]


def test_version():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert warmline("--version") == f"warmline {project['version']}\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("port: 0\nmax-modle-len: 9", "line 2: .* the nearest is max-model-len"),
        ("models:\n  - model: a\n    dtyp: int8", "line 3: .* the nearest is dtype"),
        ("models:\n  a:\n    dtype: int9", "line 3: dtype must be one of"),
        ("models:\n  a:\n    port: 1", "line 3: port is for the whole server"),
        ("host: a\nport: many", "line 2: port: .*integer"),
        ("port: 0\nport: 0", "line 2: port is given twice"),
        ("keep_alive: soon", "line 1: keep_alive must be"),
        ("users:\n  ada: {key: k, admn: true}", "line 2: .* the nearest is admin"),
        ("users:\n  ada: k\n  bob: k", "the same key"),
        ("users:", "line 1: users has no value"),
        ("api_key: []", "line 1"),
        ("a: [", "is not YAML"),
        ("users:\n  ada: secret: x", r"(?s)^(?!.*secret: x).*line 2, is not YAML"),
        ("response-ttl: 0", "must be above 0"),
        ("models: [a, a]", "the name of two"),
    ],
)
def test_a_mistake_in_the_config_is_named(text, message, tmp_path):
    (tmp_path / "serve.yaml").write_text(text)
    flags = ("--config", tmp_path / "serve.yaml", "--port", "0")
    assert re.search(message, warmline("serve", *flags, code=2))


def test_a_config_with_flags_keys_and_a_log(llama, state, tmp_path):
    config = tmp_path / "serve.yaml"
    config.write_text(
        f"\ufeffstate-dir: {state}\nthreads: 1\nlog_format: json\nmax_model_len: 64\n"
        f"models:\n  small:\n    model: {llama}\n    max_model_len: 32\nusers:\n  no: 0123\n"
    )
    flags = ("--config", config, "--api-key", "alice", "--api-key", "bob", "--max-model-len", "48")
    with serving_process(llama, *flags) as (process, url):
        for key, model in (("alice", str(llama)), ("bob", "small"), ("0123", "small"), ("x", "")):
            body, headers = (
                {"model": model, "prompt": "Hi"},
                {"x-api-key": key, "x-request-id": key},
            )
            httpx.post(f"{url}/v1/completions", json=body, headers=headers, timeout=60)
        shown = warmline("ps", "--url", url, "--api-key", "0123")
        process.send_signal(signal.SIGTERM)
        lines = [line for line in map(json.loads, process.stderr) if line["message"] == "request"]
    assert [(line["id"], line["status"]) for line in lines[:4]] == [
        *[(key, 200) for key in ("alice", "bob", "0123")],
        ("x", 401),
    ]
    assert [lines[0]["user"], lines[1]["user"][:4], lines[2]["user"]] == ["default", "key-", "no"]
    assert re.findall(r"[MG]B +(\d+)", shown) == ["48", "32"]


def test_a_vision_file_goes_to_the_first_model_only():
    (first, second), _ = served_models(["a", "b"], [], ConfigFile(), Options(mmproj="/a.gguf"))
    assert (str(first.options.mmproj), second.options.mmproj) == ("/a.gguf", None)


def test_an_interrupted_pull_resumes(hub):
    weights = bytes(range(256)) * 2**13
    hub.publish("org/big", files={"big-Q8_0.gguf": weights})

    def interrupt(name, completed, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        locate("org/big").download.run(interrupt)
    assert "partial" in warmline("list")
    hub.sent.clear()
    warmline("pull", "org/big")
    assert 0 < hub.sent["big-Q8_0.gguf"] < len(weights)
    assert locate("org/big").path.read_bytes() == weights


def test_list_rm_and_prune(hub, ollama, llama, folder, tmp_path):
    state = tmp_path / "unshared"

    def names():
        listed = json.loads(warmline("list", "--json", "--state-dir", state))["models"]
        return {model["name"]: model["packed"] for model in listed}

    hub.publish("org/tiny", llama)
    hub.publish("org/two", files={"m-Q8_0.gguf": b"GGUF8", "m-Q4_0.gguf": b"GGUF4"})
    ollama.add("theirs:1b", model="GGUF")
    for name in ("org/two:Q8_0", "org/two:Q4_0"):
        warmline("pull", name)
    for model in ("org/tiny", folder):
        warmline("generate", model, "Hi", "--max-tokens", "20", "--state-dir", state)
    assert list(names()) == ["org/tiny", "org/two:Q4_0", "org/two:Q8_0", "theirs:1b"]
    assert names()["org/tiny"] > 0
    assert f"packed weights of {folder}" in warmline("list", "--state-dir", state)

    for name, cause in {"theirs:1b": "ollama rm", folder: "never", "org/two": "one of"}.items():
        assert cause in warmline("rm", "org/tiny", name, code=2)
    warmline("rm", "org/two:q8_0", "--state-dir", state)
    assert len([*hub.cache.glob("models--org--two/blobs/*")]) == 1
    packed = len([*state.glob("weights/*.packed")])
    warmline("prune", "--all", "--dry-run", "--state-dir", state)
    warmline("prune", folder, "--state-dir", state)
    assert len([*state.glob("weights/*.packed")]) == packed / 2
    warmline("rm", "org/tiny", "org/two", "--state-dir", state)
    warmline("prune", "--all", "--state-dir", state)
    assert list(names()) == ["theirs:1b"]
    assert not [*state.glob("weights/*.packed"), *state.glob("blocks/*")]
    assert (folder / "model.safetensors").exists()


QUANTIZED = {f"m-{tag}.gguf": f"GGUF {tag}".encode() for tag in ("Q2_K", "Q4_K_M", "Q8_0")}


def listed():
    return [model["name"] for model in json.loads(warmline("list", "--json"))["models"]]


def test_deleting_a_served_model_removes_the_files_that_it_loads(
    hub, ollama, state, tmp_path, monkeypatch
):
    hub.publish("org/m", files=QUANTIZED)
    for tag in ("Q2_K", "Q4_K_M"):
        warmline("pull", f"org/m:{tag}")

    def delete():
        config = ServiceConfig.of("org/m", Options(state_dir=state))
        with (
            mock.patch.object(Service, "start"),
            serving_config(replace(config, enable_model_admin=True)) as server,
        ):
            return server.http.request("DELETE", "/api/delete", json={"model": "org/m"})

    assert delete().is_success
    assert listed() == ["org/m:Q2_K"]
    monkeypatch.chdir(tmp_path)
    (tmp_path / "org/m").mkdir(parents=True)
    (tmp_path / "org/m/own.gguf").write_bytes(b"GGUF")
    assert "of your own" in delete().text
    assert listed() == ["org/m:Q2_K"]


def test_rm_and_prune_spare_what_was_not_named(hub, ollama, tmp_path):
    hub.publish("org/m", files=QUANTIZED)
    for tag in ("Q2_K", "Q8_0"):
        warmline("pull", f"org/m:{tag}")
    assert "no model" in warmline("rm", "ollama://org/m:Q8_0", code=2)
    ollama.add("hf.co/org/m:Q8_0", model="GGUF")
    assert "ollama rm" in warmline("rm", "hf.co/org/m:Q8_0", code=2)

    repository, state = hub.cache / "models--org--m", tmp_path / "own"
    spared = [repository / "blobs/a.incomplete", state / "m-Q8_0.gguf", state / "blocks/notes.txt"]
    for file in spared:
        file.parent.mkdir(exist_ok=True)
        file.write_bytes(b"GGUF")
    (repository / "snapshots" / ("f" * 40)).symlink_to(state)
    warmline("rm", "org/m:Q8_0", "--state-dir", state)
    (repository / "snapshots" / ("f" * 40)).unlink()
    warmline("rm", "org/m:Q2_K", "--state-dir", state)
    warmline("prune", "--all", "--state-dir", state)
    assert all(file.exists() for file in spared)
    assert [*repository.glob("blobs/*")] == spared[:1]
    warmline("rm", "org/m", "--state-dir", state)
    assert listed() == ["hf.co/org/m:Q8_0"]
