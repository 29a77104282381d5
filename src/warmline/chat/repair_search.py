"""Finds, by trial, the fewest repairs with which a chat template shows a whole conversation."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from warmline.chat.conversation import Messages
from warmline.chat.repairs import REPAIR_SERIES, Fields, Repair, TemplateInput
from warmline.inputs.chat_template import TemplateRefusal

Fill = Callable[[TemplateInput], str]

_MARK = re.compile(r"WARMLINE_\d+(?:_\d+)?")  # a message's index, and perhaps a call's


class _Attempt(NamedTuple):
    text: str
    faults: float  # messages and calls that the template lost or misplaced; infinite if it refused
    refusal: TemplateRefusal | None = None


def fill_with_repairs(fill: Fill, given: TemplateInput) -> str:
    best = unrepaired = _attempt(fill, given)
    for series in REPAIR_SERIES:
        if best.faults:
            best = _better(best, _search(fill, given, unrepaired, series))
    if best.refusal:
        raise best.refusal
    return best.text


def _better(earlier: _Attempt, later: _Attempt) -> _Attempt:
    """Of two refusals, the later is the one to report: it is about what no repair mends."""
    return later if earlier.refusal or later.faults < earlier.faults else earlier


def _search(fill: Fill, given: TemplateInput, best: _Attempt, series: Sequence[Repair]) -> _Attempt:
    """Adds repairs until there is no fault, and then takes out those that were not needed."""
    repaired, repairs = given, list[Repair]()
    for repair in series:
        if best.faults and (changed := repair(repaired)) != repaired:
            repaired, repairs = changed, [*repairs, repair]
            best = _better(best, _attempt(fill, repaired))
    for index in () if best.faults else reversed(range(len(repairs) - 1)):
        fewer = repairs[:index] + repairs[index + 1 :]
        attempt = _attempt(fill, reduce(lambda so_far, repair: repair(so_far), fewer, given))
        if not attempt.faults:
            repairs, best = fewer, attempt
    return best


def _attempt(fill: Fill, given: TemplateInput) -> _Attempt:
    try:
        text = fill(given)
    except TemplateRefusal as refusal:
        return _Attempt("", math.inf, refusal)
    if not _is_plainly_whole(given.messages, text):
        # Templates may move, escape or edit a text. A mark in its place survives all three.
        marked = [_marked(index, message) for index, message in enumerate(given.messages)]
        with suppress(TemplateRefusal):
            shown = _MARK.finditer(fill(replace(given, messages=marked)))
            positions = {mark[0]: mark.start() for mark in shown}
            return _Attempt(text, sum(_faults(marked, positions)))
    return _Attempt(text, 0)


def _is_plainly_whole(messages: Messages, text: str) -> bool:
    """Spares most chats a second rendering."""
    position = 0
    for message in messages:
        if is_required(message):
            position = text.find(message["content"].strip(), position)
        if position < 0 or "tool_calls" in message:
            return False
    return True


def is_required(message: Fields) -> bool:
    """Which of the model's own earlier words it sees again is the template's choice."""
    return message["role"] in ("system", "user", "tool") and bool(message["content"])


def _marked(index: int, message: Fields) -> Fields:
    def marked_call(number: int, call: Fields) -> Fields:
        function, mark = call.get("function", call), f"WARMLINE_{index}_{number}"
        is_text = isinstance(function["arguments"], str)
        function = function | {"arguments": f'{{"a": "{mark}"}}' if is_text else {"a": mark}}
        return call | {"function": function} if "function" in call else function

    marked = message | {"content": message["content"] and f"WARMLINE_{index}"}
    if "tool_calls" in message:
        marked["tool_calls"] = [marked_call(*each) for each in enumerate(message["tool_calls"])]
    return marked


def _faults(marked: Messages, positions: dict[str, int]) -> Iterator[bool]:
    for index, message in enumerate(marked):
        own, following = f"WARMLINE_{index}", f"WARMLINE_{index + 1}"
        yield is_required(message) and own not in positions
        for number in range(len(message.get("tool_calls", ()))):
            yield f"{own}_{number}" not in positions
        # Gemma 4's template writes the text beside calls after their results, and ends the turn.
        yield "tool_calls" in message and positions.get(own, 0) > positions.get(following, math.inf)
