"""The chat's slash commands. Ollama's spellings work too."""

import difflib
import json
import re
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from warmline.cli.flags import SAMPLING_FLAGS
from warmline.cli.terminal.conversation import Conversation
from warmline.errors import InputError
from warmline.inputs.chat_template import content_summary


class Outcome(NamedTuple):
    note: str = ""
    draft: str = ""  # put back on the input line
    asks_again: bool = False
    leaves: bool = False


class Command(NamedTuple):
    run: Callable[[Conversation, str], Outcome]
    argument: str
    help: str


def parse(line: str, is_typed: bool) -> tuple[Command, str] | None:
    """None for a message. A script's `/no_think` is one, and so is a path."""
    found = re.fullmatch(r"(/[\w?]+)(?:\s+(.*))?", line, re.DOTALL)
    if not found:
        return None
    name, argument = _ALIASES.get(found[1].lower(), found[1].lower()), found[2] or ""
    if command := COMMANDS.get(name):
        if argument and not command.argument:
            raise InputError(f"{name} takes nothing after it")
        return command, argument
    close = difflib.get_close_matches(name, [*COMMANDS, *_ALIASES], 1, cutoff=0.75)
    if close or is_typed:
        hint = f"did you mean {close[0]}?" if close else "/help lists them."
        raise InputError(f"{name} is no command; {hint} To send it, start with //")
    return None


def _help(_: Conversation, __: str) -> Outcome:
    lines = [f"{name} {each.argument}".ljust(18) + each.help for name, each in COMMANDS.items()]
    keys = (
        'Alt-Enter starts a new line, and so does Enter between """ and """.\n'
        "Up and Ctrl-R find earlier messages. Ctrl-C stops a reply."
    )
    return Outcome("\n".join([*lines, "", keys]))


def _undo(conversation: Conversation, _: str) -> Outcome:
    questions, images = conversation.questions, conversation.last_images
    conversation.loaded.sessions.rewind(conversation.id, 1)
    conversation.attached = images
    return Outcome(draft=questions[-1])


def _retry(conversation: Conversation, _: str) -> Outcome:
    if not conversation.questions:
        raise InputError("there is no turn to answer again")
    return Outcome(asks_again=True)


def _image(conversation: Conversation, path: str) -> Outcome:
    if not path:
        conversation.attached = []
        return Outcome("The next message has no images.")
    conversation.attach(path)
    return Outcome(f"Image {len(conversation.attached)} goes with the next message.")


def _clear(conversation: Conversation, _: str) -> Outcome:
    earlier = conversation.id
    conversation.clear()
    if conversation.unopened_store:
        return Outcome("Cleared.")
    return Outcome(f"This is the new session {conversation.id}; {earlier} is kept.")


def _system(conversation: Conversation, text: str) -> Outcome:
    conversation.set_system(text.removeprefix('"""').removesuffix('"""').strip())
    return Outcome("The system message is set." if text else "There is now no system message.")


def _set(conversation: Conversation, setting: str) -> Outcome:
    name, _, text = setting.removeprefix("parameter ").strip().partition(" ")
    name, text = _SETTING_ALIASES.get(name, name.replace("-", "_")), text.strip()
    if name == "system":
        return _system(conversation, text)
    if name in ("think", "nothink") and not text:
        conversation.variables["enable_thinking"] = name == "think"
        return Outcome(f"Thinking is {'on' if name == 'think' else 'off'}, if the model has it.")
    if name not in SAMPLING_FLAGS or not text:
        raise InputError(f"/set takes think, nothink, or a value for {', '.join(SAMPLING_FLAGS)}")
    try:
        value = json.loads(text)
    except ValueError:
        value = text
    conversation.sampling = replace(conversation.sampling, **{name: value})
    return Outcome(f"{name} is {value}.")


def _show(conversation: Conversation, _: str) -> Outcome:
    loaded, transcript = conversation.loaded, conversation.transcript
    params = loaded.checked(conversation.params)
    facts = {
        "model": loaded.plan.files.name,
        "adapter": transcript.adapter,
        "session": None if conversation.unopened_store else transcript.id,
        "context": f"{len(transcript.history.token_ids):,} of "
        f"{loaded.model_config.context_length:,} tokens",
        "system": conversation.system,
    } | {name: getattr(params, name) for name in SAMPLING_FLAGS}
    shown = {name: v for name, v in facts.items() if v or (name == "temperature" and v == 0)}
    return Outcome("\n".join(f"{name:20}{value}" for name, value in shown.items()))


def _adapter(conversation: Conversation, name: str) -> Outcome:
    conversation.set_adapter(name or None)
    return Outcome(f"{name or 'The base model'} answers from now on.")


def _save(conversation: Conversation, id: str) -> Outcome:
    conversation.save(id)
    return Outcome(f"Kept from now on as {id}. Resume it with --session, or /load.")


def _load(conversation: Conversation, id: str) -> Outcome:
    conversation.load(id)
    return Outcome(recap(conversation))


def recap(conversation: Conversation) -> str:
    last = conversation.transcript.messages[-4:]
    return "\n".join(f"{m['role']}: {content_summary(m.get('content'))}" for m in last)


COMMANDS = {
    "/undo": Command(_undo, "", "Take the last turn back, to edit it."),
    "/retry": Command(_retry, "", "Answer the last message again."),
    "/image": Command(_image, "[PATH]", "Attach an image to the next message, or remove them."),
    "/clear": Command(_clear, "", "Start again, with the same settings."),
    "/system": Command(_system, "[TEXT]", "Set the system message, or remove it."),
    "/set": Command(_set, "NAME VALUE", "Change a sampling setting; or /set think, /set nothink."),
    "/show": Command(_show, "[info]", "Show the model, the settings and the context used."),
    "/adapter": Command(_adapter, "[NAME]", "Answer with an adapter, or with none."),
    "/save": Command(_save, "ID", "Keep this conversation as a session."),
    "/load": Command(_load, "ID", "Go on with a stored session."),
    "/help": Command(_help, "", "Show this."),
    "/bye": Command(lambda *_: Outcome(leaves=True), "", "Leave, as Ctrl-D does."),
}
_ALIASES = {"/?": "/help", "/exit": "/bye", "/quit": "/bye", "/new": "/clear"}
_SETTING_ALIASES = {"num_predict": "max_tokens", "repeat_penalty": "repetition_penalty"}
