"""Which messages to leave out, once a conversation has outgrown the context."""

from bisect import bisect_left
from collections.abc import Callable, Iterator

from warmline.chat.conversation import Messages

TEMPLATE_CHARACTERS = 16  # about what a template adds to a message


def drop_oldest(messages: Messages, stride: int, fits: Callable[[Messages], bool]) -> Messages:
    """Drops the oldest turns; and within a turn, the oldest tool results with their calls.

    The system message, the last question and its last result stay, even if they don't fit.
    Cuts are tried about `stride` characters apart, counted from the start. So a cut stays where it
    is for several turns, and the prefix cache stays valid for as long.
    """
    roles = [message["role"] for message in messages]
    first = next((i for i, role in enumerate(roles) if role not in ("system", "developer")), 0)
    questions = [index for index, role in enumerate(roles) if role == "user"]

    def shown(cut: int) -> Messages:
        if cut == first or roles[cut] == "user":
            return messages[:first] + messages[cut:]
        question = [messages[index] for index in questions if index < cut][-1:]
        return messages[:first] + question + _from_result(messages, cut)

    places = list(_cut_places(messages, first))
    coarse = {characters // stride: index for index, characters in reversed(places)}
    cuts = sorted({first, *questions[-1:], *coarse.values()})
    cuts += [index for index, _ in places if index > cuts[-1]]
    return shown(cuts[bisect_left(cuts[:-1], True, key=lambda cut: fits(shown(cut)))])


def _cut_places(messages: Messages, first: int) -> Iterator[tuple[int, int]]:
    """The index of each message that may be the oldest one shown, and the characters before it."""
    characters = 0
    for index in range(first, len(messages)):
        message = messages[index]
        if message["role"] in ("user", "tool"):
            yield index, characters
        calls = str(message.get("tool_calls", ""))
        characters += len(message["content"]) + len(calls) + TEMPLATE_CHARACTERS


def _from_result(messages: Messages, result: int) -> Messages:
    """The messages from a tool result on, after what is left of the message that asked for it."""
    start = result
    while start and messages[start - 1]["role"] == "tool":
        start -= 1
    if not (start and messages[start - 1].get("tool_calls")):
        return messages[result:]
    caller = messages[start - 1]
    dropped = [message.get("tool_call_id") for message in messages[start:result]]
    calls = [call for call in caller["tool_calls"] if call.get("id") not in dropped]
    if len(calls) + len(dropped) != len(caller["tool_calls"]):  # without ids, order pairs them
        calls = caller["tool_calls"][len(dropped) :]
    return [caller | {"tool_calls": calls}, *messages[result:]] if calls else messages[result:]
