"""What was written for an earlier release, or by one, still works. Its files here never change."""

import ast
import asyncio
import json
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import warmline
from checks import RELEASED, greedy
from tuning import save_adapter
from warmline import LLM, AsyncLLM, LoRARequest

TODAY = Path(__file__).parents[2] / "docs" / "interface.txt"
MESSAGES = [{"role": "user", "content": "Hi"}]


def entries(listing):
    """From each entry's name to its parameters, fields or flags, with their defaults."""
    found = {}
    for line in listing.read_text().replace("\n    ", " ").splitlines()[1:]:
        name = re.match(r"(async )?[\w.]+\(|\w+:|warmline( [a-z][a-z-]*)*|[A-Z]+ /\S+|[^,]*", line)
        if line and not line.startswith("#"):
            found[name[0]] = re.findall(r"[^\s,()|]+", line[name.end() :])
    return found


def positional(name, items):
    """Those that a caller may give by place."""
    if name.startswith("warmline"):
        return [item.strip("[]") for item in items if item.isupper() and item != "OPTIONS"]
    if name.endswith("("):
        return items[: items.index("*")] if "*" in items else items
    is_keyword_only = name in ("SamplingParams:", "StructuredOutputsParams:")
    return items if name.endswith(":") and not is_keyword_only else []


@pytest.mark.parametrize("listing", sorted(RELEASED.glob("interface_*.txt")), ids=lambda f: f.stem)
def test_nothing_has_left_the_interface(listing):
    today = entries(TODAY)  # which test_public_surface.py holds to the code
    for name, items in entries(listing).items():
        # An argument may have become optional.
        assert set(items) <= {*today[name], *(item.strip("[]") for item in today[name])}, name
        assert positional(name, today[name])[: len(positional(name, items))] == positional(
            name, items
        ), name


def test_vllms_import_paths_stay():
    from warmline.lora.request import LoRARequest
    from warmline.outputs import RequestOutput
    from warmline.sampling_params import SamplingParams

    assert (LoRARequest, RequestOutput, SamplingParams) == (
        warmline.LoRARequest,
        warmline.RequestOutput,
        warmline.SamplingParams,
    )


def released_options():
    listing = (RELEASED / "interface_1ea83e8.txt").read_text()
    defaults = re.findall(r"^([a-z_0-9]+)=(.*)", listing, re.MULTILINE)
    return {name: ast.literal_eval(default) for name, default in defaults}


def use_stored_sessions(llm, adapter):
    llm.load_adapter(name="tuned", path=adapter)
    assert llm.adapters == ["tuned"]
    assert llm.precision_plan["lm_head"] == "int8"
    session = llm.session(id="a", system="Be brief.", adapter="tuned")
    session.adapter = None
    llm.import_session(exported=session.export(), id="b").fork(id="c").delete()
    assert {each.id for each in llm.sessions()} == {"a", "b"}
    llm.unload_adapter(name="tuned")
    return session


def test_a_program_for_the_first_release_runs(llama, state, tmp_path):
    """It names every option and argument that the release had."""
    options, adapter = (
        released_options() | {"state_dir": state},
        save_adapter(llama, tmp_path / "a"),
    )
    common = {"sampling_params": greedy(3), "adapter": None}
    chat = {"tools": None, "add_generation_prompt": True, "chat_template_kwargs": None}
    turn = {"text": "Hi", "sampling_params": greedy(3), "truncate": False}

    with LLM(model=llama, **options) as llm:
        session = use_stored_sessions(llm, adapter)
        (plain,) = llm.generate(prompts="Hi", use_tqdm=False, lora_request=None, **common)
        streamed = [*llm.stream(prompt="Hi", **common)]
        assert [t for o in streamed for t in o.outputs[0].token_ids] == plain.outputs[0].token_ids
        (answer,) = llm.chat(messages=MESSAGES, truncate=False, use_tqdm=False, **common, **chat)
        (tuned,) = llm.chat(MESSAGES, greedy(3), lora_request=LoRARequest("x", 1, str(adapter)))
        assert tuned.adapter == "x"
        sent = session.send(**turn)
        assert [*session.stream(**turn)][-1].finished
        session.rewind(turns=1)
        assert len(session.messages) == 3
        assert session.token_ids[: len(sent.prompt_token_ids)] == sent.prompt_token_ids
        for each in llm.sessions():
            each.delete()

    async def again():
        async with AsyncLLM(model=llama, **options) as llm:
            session = use_stored_sessions(llm, adapter)
            assert (await llm.generate(prompts="Hi", **common))[0].outputs == plain.outputs
            assert [o async for o in llm.stream(prompt="Hi", **common)][-1].finished
            (same,) = await llm.chat(messages=MESSAGES, truncate=False, **common, **chat)
            assert same.outputs == answer.outputs
            assert (await session.send(**turn)).outputs == sent.outputs
            assert [o async for o in session.stream(**turn)][-1].finished

    asyncio.run(again())


@pytest.mark.parametrize("exports", sorted(RELEASED.glob("sessions_*.jsonl")), ids=lambda f: f.stem)
def test_a_releases_sessions_open_whole_and_go_on(exports, llama, state):
    """Beside each dump is what that release exported from it."""
    with closing(sqlite3.connect(state / "sessions.sqlite")) as database:
        database.executescript(exports.with_suffix(".sql").read_text("utf-8"))
    expected = [*map(json.loads, exports.read_text().splitlines())]
    with LLM(llama, state_dir=state) as llm:
        assert [session.export() for session in llm.sessions()] == expected
        before = llm.session("support").messages
        llm.session("support").send("And now?", greedy(2))
        assert llm.session("support").messages[:-2] == before
