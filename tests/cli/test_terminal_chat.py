"""`warmline chat`: its commands, its input, and what a terminal shows."""

import io
import json
import os
import random
import re
import termios
import threading
from contextlib import suppress

import pexpect
import pytest
from rich.console import Console

from commands import COMMAND, GREEDY, warmline
from vision import picture
from warmline import SamplingParams
from warmline.chat.reply import Delta, Part
from warmline.cli.chat import DEFAULT_MODELS_SYSTEM
from warmline.cli.terminal.echo import without_echo
from warmline.cli.terminal.markdown_view import MarkdownView
from warmline.runtime.generation_defaults import with_chat_defaults

REPLY = """# Title

A *poem*,
in <b>two</b> lines.\x1b]0;owned\x07

1. first

2. second

```python
def f():

    return 1
```

| a | b |
|---|---|
| 1 | 2 |

The [end](https://example.org)."""


def stored(id, state):
    exported = json.loads(warmline("sessions", "export", id, "--state-dir", state))
    return [(m["role"], m["content"]) for m in exported["messages"]]


def asked(id, state):
    return [content for role, content in stored(id, state) if role != "assistant"]


def test_commands_are_not_sent_to_the_model(llama, state):
    script = (
        "/help\n/hlep\n/show\n/set parameter num_predict 3\n/set top_p 7\n/system Be brief.\n"
        'lost\n/clear\n"""\n  def f():\n\n    pass\n"""\n/save kept\n/usr/bin is full\n'
        "/no_think Hi\n//help\nundone\n/undo\n/retry\n/bye\nnever\n"
    )
    warmline("chat", llama, "--state-dir", state, *GREEDY, stdin=script)
    sent = ["  def f():\n\n    pass", "/usr/bin is full", "/no_think Hi", "/help"]
    assert asked("kept", state) == ["Be brief.", *sent]
    assert len(json.loads(warmline("sessions", "list", "--json", "--state-dir", state))) == 1


def test_clear_leaves_a_stored_session_whole(llama, state):
    script = "one\n/clear\ntwo\n/load a\nthree\n"
    warmline("chat", llama, "--session", "a", "--state-dir", state, *GREEDY, stdin=script)
    assert asked("a", state) == ["one", "three"]


def test_only_a_new_chat_with_the_default_model_gets_a_system_message(llama, state, monkeypatch):
    flags = ("--state-dir", state, *GREEDY)
    warmline("chat", llama, "one", "--session", "old", *flags)
    monkeypatch.setattr("warmline.cli.chat.DEFAULT_MODEL", str(llama))
    for id, *system in (["old"], ["new"], ["own", "--system", "Be brief."]):
        warmline("chat", llama, "two", "--session", id, *system, *flags)
    assert asked("old", state) == ["one", "two"]
    assert asked("new", state) == [DEFAULT_MODELS_SYSTEM, "two"]
    assert asked("own", state) == ["Be brief.", "two"]


def test_piped_text_joins_a_single_message(llama, state):
    flags = ("--session", "a", "--state-dir", state, *GREEDY)
    printed = warmline("chat", llama, "Summarise", *flags, stdin="one\ntwo\n")
    assert stored("a", state) == [("user", "one\ntwo\n\nSummarise"), ("assistant", printed[:-1])]


def test_at_a_keyboard(llama, state):
    arguments = [*COMMAND[1:], "chat", llama, "--session", "a", "--state-dir", state, *GREEDY]
    with pexpect.spawn(COMMAND[0], [*map(str, arguments)], timeout=120, encoding="utf-8") as chat:
        pasted = "\x1b[200~  indented\npaste\x1b[201~\r"
        for keys in ("one\x1b\rtwo\r", "\x1b[A again\r", pasted):
            chat.expect_exact("\x1b[?2004h")  # the editor is ready
            chat.send(keys)
            chat.expect("8 tokens")
        chat.expect_exact("\x1b[?2004h")
        chat.sendeof()
        chat.expect(pexpect.EOF)
    assert chat.exitstatus == 0
    assert asked("a", state) == ["one\ntwo", "one\ntwo again", "  indented\npaste"]


def test_a_store_that_fails_does_not_end_a_typed_chat(llama, state):
    (state / "sessions.sqlite").mkdir()
    arguments = [*COMMAND[1:], "chat", llama, "--state-dir", state, *GREEDY]
    with pexpect.spawn(COMMAND[0], [*map(str, arguments)], timeout=120, encoding="utf-8") as chat:
        steps = [("one", "8 tokens"), ("/save a", "sessions.sqlite"), ("/retry", "8 tokens")]
        for keys, answer in [*steps, ("/bye", pexpect.EOF)]:
            chat.expect_exact("\x1b[?2004h")
            chat.send(f"{keys}\r")
            chat.expect(answer)
    assert chat.exitstatus == 0


def shown(pieces, monkeypatch):
    console = Console(file=io.StringIO(), width=60)
    monkeypatch.setattr("warmline.cli.terminal.markdown_view.Console", lambda: console)
    with MarkdownView() as view:
        for kind, text in pieces:
            view.add([Delta(Part(kind), text, False)])
    return [line.rstrip() for line in console.file.getvalue().split("\n") if line.strip()]


def test_markdown_looks_the_same_however_it_arrives(any_seed, monkeypatch):
    cuts = sorted(random.Random(any_seed).sample(range(len(REPLY)), 40))
    pieces = [("content", REPLY[a:b]) for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
    lines = shown([("reasoning", "*Hm*"), *pieces], monkeypatch)
    assert lines == shown([("reasoning", "*Hm*"), ("content", REPLY)], monkeypatch)
    assert lines[0] == "*Hm*"
    assert lines[2:4] == ["A poem,", "in <b>two</b> lines.]0;owned"]
    assert lines[-1] == "The end (https://example.org)."


def test_a_growing_block_is_drawn_by_the_thread_that_prints(monkeypatch):
    console = Console(file=io.StringIO(), force_terminal=True, _environ={})
    monkeypatch.setattr("warmline.cli.terminal.markdown_view.Console", lambda: console)
    threads = set(threading.enumerate())
    with MarkdownView() as view:
        view.add([Delta(Part("content"), "So far", False)])
        assert "So far" in console.file.getvalue()
        assert set(threading.enumerate()) <= threads


def test_keys_are_not_echoed_into_a_reply(monkeypatch):
    def echoes():
        return bool(termios.tcgetattr(terminal)[3] & termios.ECHO)

    keyboard, device = os.openpty()
    with os.fdopen(keyboard), os.fdopen(device) as terminal:
        monkeypatch.setattr("sys.stdin", terminal)
        with suppress(KeyboardInterrupt), without_echo():
            assert not echoes()
            raise KeyboardInterrupt
        assert echoes()


def test_chat_samples_more_carefully_only_where_the_model_names_nothing():
    unset, warm = SamplingParams(), SamplingParams(temperature=1.0)
    assert with_chat_defaults(unset, unset).temperature < 1
    assert with_chat_defaults(unset, SamplingParams(top_p=0.5)).top_p == 0.5
    assert with_chat_defaults(unset, warm) == with_chat_defaults(warm, unset) == warm


@pytest.mark.parametrize("command", ["serve", "generate"])
def test_help_shows_whole_flags_at_80_columns(command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    printed = warmline(command, "--help")
    assert "--max-num-batched-tokens" in printed
    assert not re.search(r"--[\w-]+…", printed)


def test_images_are_attached_by_command_or_by_a_dropped_path(vision_folder, state, tmp_path):
    picture(1).save(file := tmp_path / "a photo.PNG")
    escaped = str(file).replace(" ", "\\ ")
    script = (
        f"/image /nowhere.png\n/image {file}\nOne\n/retry\n{escaped} Two\n"
        f"Three '{file}' {file.as_uri()}\nNo ./such.png\n"
    )
    flags = ("--session", "a", "--state-dir", state, *GREEDY)
    warmline("chat", vision_folder("qwen3_vl"), *flags, stdin=script)
    *with_images, last = asked("a", state)
    shown = [[part.get("text") for part in parts] for parts in with_images]
    assert (shown, last) == ([[None, "One"], [None, "Two"], [None, None, "Three"]], "No ./such.png")
