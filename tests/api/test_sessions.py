import asyncio
import json
import random
import resource
import signal
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import tiny
from checks import RELEASED, bits, greedy, record_steps, rows_in
from serving import saying
from warmline import (
    LLM,
    AsyncLLM,
    ConflictError,
    ContextLengthError,
    InputError,
    NotFoundError,
    SamplingParams,
    StorageError,
)

REPLY = greedy(20, logprobs=1)


def blocks_in(state):
    return set(state.rglob("*.block"))


def test_a_session_keeps_its_ids_and_computes_only_the_new_turn(llm):
    chat = llm.session("a", system="Be brief.")
    first = chat.send("Hello", greedy(40))
    before = chat.token_ids
    assert before == first.prompt_token_ids + first.outputs[0].token_ids
    steps = record_steps(llm)
    second = chat.send("More", greedy(1))
    assert second.prompt_token_ids[: len(before)] == before
    assert second.prompt_token_ids != llm._loaded.encode(second.prompt)
    assert rows_in(steps) <= len(second.prompt_token_ids) - len(before) + 16
    assert [m["role"] for m in chat.messages] == [
        "system",
        "user",
        "assistant",
        "user",
        "assistant",
    ]
    assert chat.messages[2]["content"] == first.outputs[0].text


def test_a_restart_gives_the_same_bits_from_disk(llama, state, tmp_path):
    with LLM(llama, state_dir=tmp_path / "other", enable_prefix_caching=False) as llm:
        chat = llm.session()
        chat.send("Hello " * 40, REPLY)
        cold = chat.send("And?", REPLY)
    with LLM(llama, state_dir=state) as llm:
        llm.session("a").send("Hello " * 40, REPLY)
    with LLM(llama, state_dir=state) as llm:
        length = len(llm.session("a").token_ids)
        warm = llm.session("a").send("And?", REPLY)
    assert warm.num_cached_tokens >= length - 16
    assert bits(warm) == bits(cold)


def test_the_disk_serves_stateless_requests_up_to_the_first_difference(llama, state):
    prompt = tiny.random_tokens(random.Random(0), 100)
    with LLM(llama, state_dir=state) as llm:
        llm.generate(prompt, REPLY)
    for options, cached in (({}, 64), ({"dtype": "float16"}, 0), ({"disk_cache_bytes": 0}, 0)):
        with LLM(llama, state_dir=state, **options) as llm:
            assert llm.generate([*prompt[:70], 5, 5], REPLY)[0].num_cached_tokens == cached
    assert {file.stat().st_mode & 0o077 for file in (state / "blocks", *blocks_in(state))} == {0}


@pytest.mark.parametrize("damage", ["flip", "truncate", "swap", "empty"])
def test_a_damaged_block_is_a_miss_and_is_replaced(llama, state, damage):
    prompt = tiny.random_tokens(random.Random(0), 100)

    def run():
        with LLM(llama, state_dir=state) as llm:
            return llm.generate(prompt, REPLY)[0]

    cold = run()
    files = sorted(blocks_in(state))
    contents = [file.read_bytes() for file in files]
    for index, (file, whole) in enumerate(zip(files, contents, strict=True)):
        flipped = bytes([whole[0] ^ 1]) + whole[1:]
        forms = {"flip": flipped, "truncate": whole[:-9], "swap": contents[index - 1], "empty": b""}
        file.write_bytes(forms[damage])
    missed, healed = run(), run()
    assert (missed.num_cached_tokens, healed.num_cached_tokens) == (0, 96)
    assert bits(missed) == bits(healed) == bits(cold)


def test_the_disk_cache_is_bounded_and_keeps_the_latest(llama, state):
    prompts = [tiny.random_tokens(random.Random(seed), 100) for seed in range(12)]
    with LLM(llama, state_dir=state, disk_cache_bytes=200_000) as llm:
        for prompt in prompts:
            llm.generate(prompt, greedy(1))
    assert sum(file.stat().st_size for file in blocks_in(state)) <= 200_000
    with LLM(llama, state_dir=state) as llm:
        results = llm.generate([prompts[0], prompts[-1]], greedy(1))
    assert [result.num_cached_tokens for result in results] == [0, 96]


def test_deleting_removes_the_blocks_that_only_it_used(llm, state):
    flush = llm._loaded.sessions._disk_cache.flush
    chat = llm.session("a")
    chat.send("Hello " * 20, REPLY)
    fork = chat.fork("b")
    flush()
    shared = blocks_in(state)
    chat.send("Secret " * 20, REPLY)
    flush()
    assert shared and blocks_in(state) > shared
    chat.delete()
    assert blocks_in(state) == shared
    assert b"Secret" not in (state / "sessions.sqlite").read_bytes()
    fork.delete()
    assert not blocks_in(state)
    with pytest.raises(NotFoundError):
        chat.send("Hello")


def test_fork_rewind_list_export_and_import(llm):
    chat = llm.session("../a b", system="S")
    chat.send("One", REPLY)
    messages, tokens, fork = chat.messages, chat.token_ids, chat.fork()
    second = chat.send("Two", REPLY)
    assert fork.messages == messages
    copy = llm.import_session(json.loads(json.dumps(fork.export())), "copy")
    chat.rewind()
    assert (chat.messages, chat.token_ids) == (messages, tokens)
    assert [bits(each.send("Two", REPLY)) for each in (chat, fork, copy)] == [bits(second)] * 3
    assert [each.id for each in llm.sessions()] == ["copy", fork.id, "../a b"]
    chat.rewind(2)
    assert (chat.messages, chat.token_ids) == ([{"role": "system", "content": "S"}], [])


def test_mistakes(llm):
    chat = llm.session("a", system="S")
    for mistake, cause in (
        (lambda: llm.session("a", system="T"), "another system message"),
        (lambda: llm.session(""), "printable"),
        (lambda: chat.fork("a"), "already exists"),
        (chat.rewind, "0 turns"),
        (lambda: chat.send("x", SamplingParams(n=2)), "n must be 1"),
        (lambda: llm.import_session({"messages": [], "version": 3}), "version"),
        (lambda: llm.import_session({"messages": [5]}), "role"),
        (lambda: llm.import_session({"messages": [{"role": "x", "content": "\ud83d"}]}), "Unicode"),
        (lambda: llm.session("b", system="\ud83d"), "Unicode"),
        (lambda: llm.import_session({"messages": [], "history": {"marks": [[1]]}}), "damaged"),
    ):
        with pytest.raises(InputError, match=cause):
            mistake()
    assert len(chat.messages) == len(llm.sessions()) == 1


def test_a_stream_is_stored_whole_or_not_at_all(smollm):
    chat = smollm.session()
    stream = chat.stream("Count to a thousand.", greedy(5000))
    next(stream)
    stream.close()
    assert chat.messages == []
    text = "".join(output.outputs[0].text for output in chat.stream("Hi", greedy(10)))
    assert chat.messages[-1] == {"role": "assistant", "content": text}


def test_a_session_ends_at_its_stop_string(llm):
    chat = llm.session()
    with saying(llm, "the tide. STOP and more"):
        result = chat.send("Hi", SamplingParams(stop="STOP"))
    assert chat.messages[-1]["content"] == "the tide. "
    assert chat.token_ids == result.prompt_token_ids + result.outputs[0].token_ids
    later = chat.send("Next", greedy(1))
    assert llm._loaded.tokenizer.decode(later.prompt_token_ids) == later.prompt


def test_a_template_that_drops_old_thinking_and_prints_the_date(folder):
    (folder / "chat_template.jinja").write_text(
        "{{ strftime_now('%Y-%m-%d %f') }}"
        + tiny.TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]")
    )
    with LLM(folder) as llm:
        chat = llm.session()
        with saying(llm, "<think>hm</think>the sea"):
            first = chat.send("Hello " * 20)
        second = chat.send("More", greedy(1))
        assert chat.messages[1] == {
            "role": "assistant",
            "content": "the sea",
            "reasoning_content": "hm",
        }
        assert second.prompt.startswith(first.prompt + "the sea")
        assert second.num_cached_tokens >= len(first.prompt_token_ids) - 16


def test_transcripts_outlive_the_model(llm, state):
    llm.session("a").send("Hello", REPLY)
    with LLM("HuggingFaceTB/SmolLM2-135M-Instruct", state_dir=state, dtype="bfloat16") as other:
        messages = other.session("a").messages
        result = other.session("a").send("More", greedy(2))
        assert result.prompt_token_ids == other._loaded.encode(result.prompt)
    assert llm.session("a").messages[:2] == messages


def test_outgrowing_the_context(llm):
    chat = llm.session(system="Rules.")
    with pytest.raises(ContextLengthError):
        while True:
            messages = chat.messages
            chat.send("Hello there, tell me more.", greedy(10))
    assert chat.messages == messages
    results = [chat.send(f"Turn {n}, go on.", greedy(10), truncate=True) for n in range(8)]
    dropped = [result.num_dropped_messages for result in results]
    assert min(dropped) > 0
    assert len(set(dropped)) < len(dropped)  # a cut stays put for a while, and the cache with it
    assert all("Rules." in result.prompt for result in results)
    assert len(chat.messages) == len(messages) + 16


def test_simultaneous_turns_from_two_engines_are_ordered_or_refused(llm, llama, state):
    with LLM(llama, state_dir=state) as other, ThreadPoolExecutor(4) as pool:
        sessions = [llm.session("a"), other.session("a")] * 4
        turns = [pool.submit(s.send, f"t{n}", greedy(5)) for n, s in enumerate(sessions)]
        done = {f"t{n}" for n, turn in enumerate(turns) if not turn.exception()}
        assert all(isinstance(turn.exception(), ConflictError | None) for turn in turns)
    messages = llm.session("a").messages
    assert done and {m["content"] for m in messages[::2]} == done
    assert len(messages) == 2 * len(done)


def test_a_full_disk_gives_a_clear_error_and_damages_nothing(llm, state, caplog):
    chat = llm.session("a")
    chat.send("Hello", REPLY)
    messages = chat.messages
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        with pytest.raises(StorageError, match="nothing was changed"):
            chat.send("More " * 20, REPLY)
        llm._loaded.sessions._disk_cache.flush()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "disk cache can't be written" in caplog.text
    assert not list(state.rglob("*.partial"))
    assert chat.messages == messages
    assert chat.send("More", REPLY).finished


def test_kills_lose_no_acknowledged_turn(llama, state, pytestconfig):
    code = (
        "import sys, warmline\n"
        "llm = warmline.LLM(sys.argv[1], state_dir=sys.argv[2], dtype='int8')\n"
        "chat, params = llm.session(sys.argv[3]), warmline.SamplingParams(max_tokens=8, seed=0)\n"
        "while True:\n"
        "    chat.send('Go on.', params, truncate=True)\n"
        "    print(len(chat.messages), flush=True)\n"
    )
    rng, acknowledged = random.Random(0), {}
    for kill in range(pytestconfig.getoption("kills")):
        id = f"s{kill // 4}"
        with subprocess.Popen(
            [sys.executable, "-c", code, llama, state, id], stdout=subprocess.PIPE
        ) as child:
            first = child.stdout.readline()
            assert int(first) > acknowledged.get(id, 0)
            time.sleep(rng.uniform(0, 0.1))
            child.send_signal(signal.SIGKILL)
            acknowledged[id] = int((first + child.stdout.read()).split()[-1])
    with LLM(llama, state_dir=state) as llm, LLM(llama, enable_prefix_caching=False) as cold:
        for id, count in acknowledged.items():
            assert len(llm.session(id).messages) in (count, count + 2)
            copy = cold.import_session(llm.session(id).export() | {"id": None})
            turns = [chat.send("End.", REPLY, truncate=True) for chat in (llm.session(id), copy)]
            assert bits(turns[0]) == bits(turns[1])


def test_format_version_1_opens_and_a_later_one_is_refused(llama, state):
    with sqlite3.connect(state / "sessions.sqlite") as database:
        database.executescript((RELEASED / "sessions_v1.sql").read_text())
    with LLM(llama, state_dir=state) as llm:
        assert [m["content"] for m in llm.session("kept").messages] == ["Be brief.", "Héllo", "Hi."]
        assert "Hi." in llm.session("kept").send("More", REPLY).prompt
    database.execute("PRAGMA user_version = 3")
    with LLM(llama, state_dir=state) as llm, pytest.raises(StorageError, match="upgrade"):
        llm.sessions()


def test_asyncio(llama, llm):
    expected = llm.session().send("Hi", REPLY).outputs[0].text

    async def main():
        async with AsyncLLM(llama) as model:
            assert (await model.session().send("Hi", REPLY)).outputs[0].text == expected
            chat = model.session()
            assert "".join([o.outputs[0].text async for o in chat.stream("Hi", REPLY)]) == expected
            assert chat.messages[-1]["content"] == expected

    asyncio.run(main())
