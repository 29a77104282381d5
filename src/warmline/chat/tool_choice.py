"""The grammar that holds a reply to `tool_choice`, and calls to their tools' schemas."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from warmline.chat.conversation import Chat
from warmline.chat.formats.format import ToolFormat
from warmline.errors import InputError
from warmline.inputs.grammar import Grammar, Spell, quote

_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
# Python, which reads the reply, takes four more characters for space than Lark does.
_BARE_CALL = r'/[\s\x1c-\x1f]*\{\s*"(name|type|parameters|arguments)"/'


def reply_grammar(
    chat: Chat, format: ToolFormat, answer: Grammar | None, spell: Spell
) -> Grammar | None:
    """`answer` is what a reply that makes no call must be."""
    if chat.tool_choice == "none" and chat.tools:
        return answer or _no_call(format)
    functions, is_free = chat.functions, chat.tool_choice == "auto" and not answer
    is_strict = any(function.get("strict") for function in functions.values())
    if not functions or (is_free and not is_strict):
        return answer
    is_named = chat.tool_choice == "required" and len(chat.allowed_tools or ()) == 1
    schemas = {name: _arguments_schema(function) for name, function in functions.items()}
    calls_in = partial(format.grammar, schemas, chat.parallel_tool_calls and not is_named)
    if is_free:
        return _text_then_calls(format, calls_in, spell)
    calls = Grammar(calls_in(spell))
    return calls.either(answer) if answer and chat.tool_choice == "auto" else calls


def _arguments_schema(function: Mapping[str, Any]) -> dict[str, Any]:
    schema = function.get("parameters") or _NO_PARAMETERS
    if not isinstance(schema, dict):
        raise InputError(f"a JSON schema must be an object, not {schema!r:.80}")
    # No made-up arguments.
    return (
        {"type": "object", "additionalProperties": False} | schema
        if "properties" in schema
        else schema
    )


def _no_call(format: ToolFormat) -> Grammar:
    """Any text without its opener. Special tokens never match text."""
    call = f"ANY {quote(format.opener)} ANY"
    call += f" | {_BARE_CALL} ANY" if format.opener_is_optional else ""
    return Grammar(f"start: TEXT\nTEXT: ANY & ~({call})\nANY: /(.|\\n)*/")


def _text_then_calls(format: ToolFormat, calls_in: Callable[[Spell], str], spell: Spell) -> Grammar:
    """The model is free until it writes the opener, and bound from there on."""
    opener = spell(format.opener)
    calls = calls_in(lambda marker: "opened" if marker == format.opener else spell(marker))
    # Text is matched lazily up to the opener. A special token ends it anyway.
    opened = f"opened[lazy]: TEXT {opener}" if opener[0] == '"' else f"opened: TEXT? {opener}"
    text = _no_call(format).lark.replace("start: TEXT", "start: TEXT | calls")
    return Grammar("\n".join([text, calls.replace("start:", "calls:", 1), opened]))
