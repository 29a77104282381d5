import functools
import gc
import os
import shutil
import sys
from collections import Counter
from pathlib import Path

# Triton reads this when it is first imported, which transformers may do.
os.environ["TRITON_INTERPRET"] = "0" if shutil.which("nvidia-smi") else "1"
# Tests start over a hundred processes, and each would compile all that it imports.
if os.environ.pop("PYTHONDONTWRITEBYTECODE", None):
    sys.dont_write_bytecode = False

import pytest
import torch
from huggingface_hub import constants

import tiny
import vision
from checks import SMOLLM
from families import FAMILIES, save_family
from mock_hub import mock_hub
from ollama_store import OllamaStore
from warmline import LLM
from warmline.runtime.options import Options


@pytest.fixture(scope="session", autouse=True)
def private_user_folders(tmp_path_factory):
    """Keeps what Warmline stores out of the real ones. Downloaded models stay shared."""
    os.environ["HF_HOME"] = constants.HF_HOME
    for name in ("XDG_CACHE_HOME", "XDG_DATA_HOME", "OLLAMA_MODELS"):
        os.environ[name] = str(tmp_path_factory.mktemp("user"))
    # One for all of pytest-xdist's workers, so that a real model is calibrated once.
    own = tmp_path_factory.getbasetemp()
    packed = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "packed"
    packed.mkdir(exist_ok=True)
    Options().cache_dir.mkdir(parents=True)
    (Options().cache_dir / "weights").symlink_to(packed)


@pytest.fixture(autouse=True)
def cold_disk_cache(private_user_folders):
    shutil.rmtree(Options().cache_dir / "blocks", ignore_errors=True)


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny.save_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def gpt2(tmp_path_factory):
    return tiny.save_gpt2(tmp_path_factory.mktemp("gpt2"))


@pytest.fixture(scope="session")
def family_folder(tmp_path_factory):
    return functools.cache(lambda name: save_family(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(params=FAMILIES)
def family(request, family_folder):
    return family_folder(request.param)


@pytest.fixture
def folder(llama, tmp_path):
    """A copy of the tiny Llama, to damage."""
    return Path(shutil.copytree(llama, tmp_path / "model"))


@pytest.fixture
def state(tmp_path):
    """A state_dir with no sessions and no blocks, but with the weights packed so far."""
    (tmp_path / "state").mkdir()
    (tmp_path / "state/weights").symlink_to(Options().cache_dir / "weights")
    return tmp_path / "state"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with mock_hub(tmp_path / "hub-cache", monkeypatch) as hub:
        yield hub


@pytest.fixture
def ollama(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    return OllamaStore(tmp_path / "ollama")


@pytest.fixture
def llm(llama, state):
    with LLM(llama, state_dir=state) as llm:
        yield llm


@pytest.fixture(scope="session")
def smollm():
    with LLM(SMOLLM, disk_cache_bytes=0) as llm:
        yield llm


def pytest_configure():
    """Gives each of pytest-xdist's workers its own processors, since the engine's threads spin."""
    if (worker := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
        usable, count = (
            sorted(os.sched_getaffinity(0)),
            int(os.environ["PYTEST_XDIST_WORKER_COUNT"]),
        )
        own = usable[int(worker.removeprefix("gw")) :: count] or usable
        os.sched_setaffinity(0, own)
        torch.set_num_threads(len(own))


def pytest_collection_finish():
    """Or every full collection would walk the million objects of torch and the SDKs."""
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # or native modules report their objects as leaked


def pytest_addoption(parser):
    parser.addoption("--kills", type=int, default=3, help="for the test of durable turns")
    parser.addoption(
        "--seeds", help="START:STOP, for the stress and fuzz tests; prints their counts"
    )


def pytest_generate_tests(metafunc):
    if "any_seed" in metafunc.fixturenames:
        start, stop = map(int, (metafunc.config.getoption("seeds") or "0:5").split(":"))
        metafunc.parametrize("any_seed", range(start, stop))


@pytest.fixture
def counts(request):
    """Of what a seeded test really did."""
    counted = Counter()
    yield counted
    request.node.user_properties.append(("counts", dict(counted)))


def pytest_terminal_summary(terminalreporter, config):
    if config.getoption("seeds"):
        total = Counter()
        for report in terminalreporter.getreports(""):
            total.update(dict(report.user_properties).get("counts"))
        terminalreporter.write_line(", ".join(f"{n} {name}" for name, n in sorted(total.items())))


@pytest.fixture(scope="session")
def vision_folder(tmp_path_factory):
    return functools.cache(lambda name: vision.save(name, tmp_path_factory.mktemp(name)))
