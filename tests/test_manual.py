"""Runs the manual's examples, follows its links, and checks its limits against the code."""

import json
import re
import shlex
import shutil
import subprocess
import textwrap
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import fields
from pathlib import Path
from unittest.mock import patch

import pytest
import typer
from huggingface_hub import constants

import tiny
import vision
from checks import wait_until
from commands import warmline
from encoders import save_model
from tuning import save_adapter
from warmline import InputError, SamplingParams, sampling_params
from warmline.backends.distributed import backend as group
from warmline.backends.distributed import ray_executor
from warmline.chat.conversation import MAX_TOOLS
from warmline.cli.flags import repeat_map_flags
from warmline.cli.main import make_app
from warmline.inputs import chat_template, grammar, images, media, model_json, schema
from warmline.inputs.calibration_text import DOCUMENT
from warmline.lora.peft_config import MAX_RANK
from warmline.models import FAMILIES
from warmline.models.family import MAX_LAYERS
from warmline.runtime import loaded_model
from warmline.runtime.loader import ModelPlan
from warmline.runtime.options import Options
from warmline.server import background, body_limits, guard, pooling, served
from warmline.spec_decode.draft_state import DRAFT_STATE_BUFFERS
from warmline.spec_decode.speculator import MAX_DRAFT_TOKENS
from warmline.storage import block_files, database, transcripts
from warmline.system import sandbox
from warmline.weights.sources import hub, tekken
from warmline.weights.sources.gguf import header
from warmline.weights.sources.ollama import go_template, store

ROOT = Path(__file__).parent.parent
PAGES = {file.name: file for file in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
BLOCK = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
app = make_app()
COMMANDS = typer.main.get_command(app)

ADDRESS = "127.0.0.1:8000"
MODELS = [
    "MODEL",
    "model.gguf",
    *(f"HuggingFaceTB/SmolLM2-{n}-Instruct" for n in ("135M", "360M", "1.7B")),
]
ENCODERS = {  # and their labels
    "sentence-transformers/all-MiniLM-L6-v2": 0,
    "cross-encoder/ms-marco-MiniLM-L6-v2": 1,
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": 2,
}
ADAPTERS = ["sql-adapter", "pirate-adapter", "someone/hub-adapter", "adapters/sql-v2"]
# Commands with these words need a cluster, a GPU or minutes, so they are only parsed.
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
TOO_LARGE = {"ray", "--replicas", "cuda", "fit-drafter", "bench"}


def blocks(page):
    return [(kind, textwrap.dedent(code)) for _, kind, code in BLOCK.findall(page.read_text())]


def prose(page):
    return BLOCK.sub("", page.read_text())


@pytest.fixture(scope="module")
def adapter(llama, tmp_path_factory):
    return save_adapter(llama, tmp_path_factory.mktemp("adapter"))


@pytest.fixture
def workplace(folder, adapter, tmp_path, monkeypatch):
    """A folder wins over a hub id of the same name, so the examples run as they are written."""
    (folder / "generation_config.json").write_text('{"max_new_tokens": 8}')
    for names, source in ((MODELS, folder), (ADAPTERS, adapter)):
        for name in names:
            shutil.copytree(source, tmp_path / name)
    (tmp_path / "sample.txt").write_text(DOCUMENT[:500])
    (prompts,) = (code for kind, code in blocks(PAGES["batch.md"]) if kind == "json")
    (tmp_path / "prompts.jsonl").write_text(prompts)
    (tmp_path / "tickets.csv").write_text("Ticket,Body\n1,It broke\n")
    (tmp_path / "label.json").write_text('{"enum": [1, 2]}')
    request = {"custom_id": "1", "url": "/v1/completions", "body": {"prompt": "Hi"}}
    (tmp_path / "requests.jsonl").write_text(json.dumps(request))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


@contextmanager
def serving_on_a_thread(arguments):
    """Runs `warmline serve` on a free port, seconds sooner than a process would."""
    started = []

    def without_signals(server, listener):
        started.append((server, "{}:{}".format(*listener.getsockname())))
        server.run([listener])

    with (
        patch("warmline.server.app.serve_until_signal", without_signals),
        ThreadPoolExecutor(1) as thread,
    ):
        command = thread.submit(app, [*arguments, "--port", "0"], standalone_mode=False)
        wait_until(lambda: started or command.done())
        assert started, command.exception()
        ((server, address),) = started
        try:
            yield address
        finally:
            server.should_exit = True


class Reader:
    """Follows one page from its top. A server stays up for the examples after it."""

    def __init__(self, stack):
        self._stack, self._address, self._names = stack, None, {}

    def python(self, code):
        exec(self._redirected(code), self._names)

    def json(self, code):
        assert all(json.loads(line) for line in code.splitlines())

    def yaml(self, code):
        Path("team.yaml").write_text(code)
        assert COMMANDS.commands["serve"].make_context("serve", ["--config", "team.yaml"]).obj.users

    def sh(self, code):
        for line in self._redirected(code).replace("\\\n", " ").splitlines():
            match shlex.split(line, comments=True):
                case ["warmline", *arguments]:
                    self._warmline(repeat_map_flags(arguments))
                case ["curl", url, *arguments]:
                    assert url.startswith(f"{self._address}/")
                    command = ("curl", "--silent", "--fail", "--noproxy", "*", url, *arguments)
                    assert json.loads(subprocess.check_output(command))
                case ["make", target, *_]:
                    assert f"\n{target}:" in (ROOT / "Makefile").read_text()
                case ["pip", "install", wanted] if wanted.startswith(".["):
                    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
                    assert wanted[2:-1] in project["optional-dependencies"]

    def _warmline(self, arguments):
        name, *rest = arguments
        if TOO_LARGE.intersection(arguments):
            COMMANDS.commands[name].make_context(name, rest)
        elif name == "serve":
            self._address = self._stack.enter_context(serving_on_a_thread(arguments))
        else:
            warmline(*arguments, stdin="Hello\n")

    def _redirected(self, code):
        """To this test's own server, whatever else listens on the usual port."""
        assert self._address or ADDRESS not in code
        return code.replace(ADDRESS, str(self._address))


@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if blocks(page)])
def test_examples_run(name, workplace):
    for model, labels in ENCODERS.items():
        if model in PAGES[name].read_text():
            save_model("bert", Path(model), labels)
    if SMOLVLM in PAGES[name].read_text():
        vision.save("idefics3", Path(SMOLVLM))
    with ExitStack() as stack:
        reader = Reader(stack)
        for kind, code in blocks(PAGES[name]):
            assert kind in ("python", "sh", "json", "yaml", ""), "a diagram has no language"
            if kind:
                getattr(reader, kind)(code)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("name", PAGES)
def test_links_and_paths_lead_somewhere(name):
    page = PAGES[name]
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / (path or name)
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
    folders = r"tests|benchmarks|examples|src|csrc|\.ci|\.github"
    for path in re.findall(rf"(?<![\w/])(?:{folders})/[\w/.]*\w", page.read_text()):
        assert (ROOT / path).exists(), path
    for path in re.findall(r"`(\w+/[\w/]*(?:\.py|/))`", prose(page)):
        is_state = name == "sessions.md"
        assert is_state or (ROOT / path).exists() or (ROOT / "src/warmline" / path).exists(), path


def test_the_readme_lists_every_page():
    assert {*re.findall(r"\(docs/([\w-]+\.md)\)", prose(PAGES["README.md"])), "README.md"} == {
        *PAGES
    }


def test_flags_in_the_text_exist():
    options = [option for command in COMMANDS.commands.values() for option in command.params]
    real = {flag for option in options for flag in (*option.opts, *option.secondary_opts)}
    for name in PAGES.keys() - {"contributing.md", "performance.md"}:  # which run other programs
        text = prose(PAGES[name])
        if name == "moving.md":  # whose first column is other engines'
            text = re.sub(r"^\|[^|]*", "", text, flags=re.MULTILINE)
        assert {*re.findall(r"--[a-z][a-z-]*", text)} - {"--help"} <= real, name


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("python.md", [field.name for kind in (Options, SamplingParams) for field in fields(kind)]),
        ("commands.md", [f"warmline {name}" for name in COMMANDS.commands]),
        ("models.md", FAMILIES),
    ],
)
def test_tables_are_complete(name, expected):
    cells = r"^\|[^|]*\|[^|]*" if name == "models.md" else r"^\|[^|]*"
    first_cells = " ".join(re.findall(cells, prose(PAGES[name]), re.MULTILINE))
    assert [each for each in expected if not re.search(f"`{each}[` ]", first_cells)] == []


def stated_limits():
    """The numbers in each row's second cell, in bytes and seconds."""
    units = {"MiB": 2**20, "MB": 10**6, "ms": 0.001, "": 1}
    rows = re.findall(r"^\| (?!What)(.+?) \| (.+?) \|", prose(PAGES["limits.md"]), re.MULTILINE)
    return {
        what: [
            float(number.replace(",", "")) * units[unit]
            for number, unit in re.findall(r"(-?\d[\d,.]*) ?(MiB|MB|ms)?", limit)
        ]
        for what, limit in rows
    }


def test_limits_are_the_codes(llama, adapter, family_folder, tmp_path):
    named = {
        "A prompt's text": [loaded_model.MAX_CHARACTERS_PER_TOKEN],
        "`stop`": [sampling_params.MAX_STOP_STRINGS, sampling_params.MAX_STOP_LENGTH],
        "Tokens past the context": [loaded_model.MAX_SURPLUS_TOKENS],
        "`stop_token_ids`": [sampling_params.MAX_STOP_TOKENS],
        "Images in a prompt": [media.MAX_IMAGES],
        "An image's file": [media.MAX_IMAGE_BYTES],
        "An image's pixels": [images.MAX_PIXELS],
        "A prompt's pixels": [images.MAX_PROMPT_PIXELS],
        "An image's sides": [images.MAX_ASPECT_RATIO],
        "Fetching an image": [media.FETCH_SECONDS],
        "Tools": [MAX_TOOLS],
        "A session's id": [transcripts.MAX_ID_LENGTH],
        "A body's size": [body_limits.MAX_BODY_BYTES],
        "A body's size, besides base64": [body_limits.MAX_TEXT_BYTES],
        "A body's nesting": [body_limits.MAX_NESTING],
        "A body's objects and arrays": [body_limits.MAX_CONTAINERS],
        "A body's values": [body_limits.MAX_VALUES],
        "A body's arrival": [body_limits.BODY_SECONDS],
        "Requests, running and waiting": [
            p.default for p in COMMANDS.commands["serve"].params if p.name == "max_requests"
        ],
        "Background responses running": [background.MAX_RUNNING],
        "Prompts times `n`": [served.MAX_SEQUENCES],
        "Texts to embed, score or classify": [pooling.MAX_INPUTS],
        "`top_logprobs`, `logprobs`": [served.MAX_LOGPROBS],
        "A reply left unread, once the buffers are full": [guard.UNREAD_SECONDS],
        "A schema or grammar": [grammar.MAX_GRAMMAR_CHARACTERS],
        "Reading a request's schemas": [schema.READ_SECONDS],
        "Checking a value against its schema": [schema.CHECK_SECONDS],
        "Reading GBNF": [grammar.GBNF_SECONDS],
        "Compiling a grammar": [grammar.COMPILE_SECONDS],
        "A grammar's alternatives at one point": [grammar.LIMITS.max_items_in_row],
        "A grammar's masks": [grammar.MASK_SECONDS_PER_TOKEN, grammar.MASK_SECONDS],
        "A template's time": [
            chat_template.SECONDS,
            chat_template.SECONDS_PER_MESSAGE,
            chat_template.MOST_SECONDS,
        ],
        "A template's output": [chat_template.MAX_CHARACTERS],
        "A child's memory": [sandbox.MAX_MEMORY_BYTES],
        "Layers": [MAX_LAYERS],
        "A GGUF's header": [header.MAX_HEADER_BYTES],
        "A GGUF's keys": [header.MAX_KEYS],
        "A GGUF's tensors": [header.MAX_TENSORS],
        "Items in a GGUF's lists": [header.MAX_ARRAY_ITEMS],
        "An Ollama model's text layer": [store.MAX_TEXT_LAYER_BYTES],
        "An Ollama model's Go template": [go_template.MAX_CHARACTERS],
        "Special tokens in `tekken.json`": [tekken.MAX_SPECIAL_TOKENS],
        "Waiting for the hub, when the cached copy may be whole": [hub.PATIENCE_SECONDS],
        "An adapter's rank": [MAX_RANK],
        "JSON in a model's tool call": [model_json.MAX_DEPTH],
        "Draft tokens in a step, when adaptive": [MAX_DRAFT_TOKENS],
        "Sequences that a recurrent model drafts for": [DRAFT_STATE_BUFFERS],
        "Free disk that the cache leaves": [block_files.LEFT_FREE],
        "Waiting for another process's transcript": [database.BUSY_SECONDS],
        "A rank's silence": [group.SILENT_SECONDS, group.LOADING_SILENT_SECONDS],
        "A rank's step without progress": [group.STALLED_SECONDS],
        "Waiting for Ray to place ranks": [ray_executor.PLACING_SECONDS],
    }
    stated = stated_limits()
    assert {what: stated.pop(what) for what in named} == named

    def mixture_with(**config):
        folder = shutil.copytree(family_folder("mixtral"), tmp_path / str(*config))
        tiny.edit_json(folder / "config.json", **config)
        ModelPlan(folder, Options())

    # The rest have no constant, so each is passed, and its refusal must name the same value.
    attempts = {
        "An adapter's name": lambda n: ModelPlan(llama, Options(lora_modules={"a" * n: adapter})),
        "Experts in a layer": lambda n: mixture_with(num_local_experts=n),
        "A head's size": lambda n: mixture_with(head_dim=n),
    } | {
        f"`{field.name}`": lambda n, kind=kind, name=field.name: kind(**{name: n})
        for kind in (Options, SamplingParams)
        for field in fields(kind)
    }
    for what, numbers in stated.items():
        bounds = " to ".join(f"{int(number):,}" for number in numbers)
        with pytest.raises(InputError, match=rf"(from|to) {bounds}(?!,?\d)"):
            attempts[what](int(numbers[-1]) + 1)
