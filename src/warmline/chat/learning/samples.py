"""Renders sample replies, and compares renderings."""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

from warmline.errors import InputError
from warmline.inputs.chat_template import ChatTemplate
from warmline.inputs.markers import atoms

# Words that no template holds, and so can be found in what it writes.
QUESTION, THOUGHT, ANSWER = "zqquestion", "zqthought", "zqanswer"


def render_reply(
    template: ChatTemplate,
    reply: Mapping[str, Any] | None,
    tools: Sequence[Mapping[str, Any]] | None = None,
    reasoning: str = "",
) -> str:
    """What follows a question: this reply, or else the generation prompt. Empty if refused."""
    messages: list[Mapping[str, Any]] = [{"role": "user", "content": QUESTION}]
    if reply is not None:
        thought = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), reasoning)
        messages.append({"role": "assistant", **thought, **reply})
    try:
        text = template.render(messages, tools=tools, add_generation_prompt=reply is None)
    except InputError:
        return ""
    return text.rpartition(QUESTION)[2]


def common_prefix(*texts: str) -> str:
    """In whole atoms, so that tags which begin alike stay whole."""
    return "".join(_common(*map(atoms, texts)))


def common_suffix(*texts: str) -> str:
    return "".join(reversed(_common(*(atoms(text)[::-1] for text in texts))))


def split_after(text: str, count: int) -> tuple[str, str]:
    """After so many atoms, not counting whitespace."""
    length = 0
    for atom in atoms(text):
        if not count:
            break
        length, count = length + len(atom), count - (not atom.isspace())
    return text[:length], text[length:]


def _common(*lists: list[str]) -> list[str]:
    columns = zip(*lists, strict=False)
    return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]
