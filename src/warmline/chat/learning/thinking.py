"""Learns the markup around a thought and an answer, from a reply with reasoning and one without."""

import re
from dataclasses import replace

from warmline.chat.learning.samples import (
    ANSWER,
    THOUGHT,
    common_prefix,
    common_suffix,
    render_reply,
    split_after,
)
from warmline.inputs.chat_template import ChatTemplate
from warmline.inputs.markers import TAG, visible_atoms
from warmline.inputs.thinking import ThinkingFormat

_LAST_THINK_TAG = re.compile(r"(<[^<>/]*think[^<>]*>|<[^<>]*>think<[^<>]*>)\s*\Z", re.IGNORECASE)


def learn_thinking(template: ChatTemplate) -> ThinkingFormat:
    """It has no closer if the template shows no reasoning."""
    prompt = render_reply(template, None)
    plain = render_reply(template, {"content": ANSWER})
    reasoned = render_reply(template, {"content": ANSWER}, reasoning=THOUGHT)
    if ANSWER not in plain:
        return ThinkingFormat()
    header = common_prefix(prompt, plain, reasoned)
    before_answer, _, ending = plain.removeprefix(header).partition(ANSWER)
    opener, has_thought, rest = reasoned.removeprefix(header).partition(THOUGHT)
    between, has_answer, _ = rest.partition(ANSWER)
    if not opener.strip():  # it is in the prompt alone, or in every reply
        always = _LAST_THINK_TAG.search(header)
        opener = always[0] if always else prompt.removeprefix(header).strip()
    if not (has_thought and has_answer and opener.strip() and between.strip()):
        # An empty thought may be all that comes before the answer.
        return _framed(ThinkingFormat(), re.sub("(?is).*think[^>]*>", "", before_answer), ending)

    text_opener = common_suffix(between, before_answer)
    closer = between.removesuffix(text_opener)
    if not closer.strip():  # a reply with no reasoning has an empty thought
        closer, text_opener = split_after(between, len(visible_atoms(opener)))
    return _framed(ThinkingFormat(opener.rstrip(), closer.rstrip()), text_opener, ending)


def _framed(format: ThinkingFormat, text_opener: str, ending: str) -> ThinkingFormat:
    """A closer is taken to have as many atoms as its opener."""
    if not TAG.search(text_opener):
        return format
    text_closer, end_of_turn = split_after(ending, len(visible_atoms(text_opener)))
    # The last tag of a turn is the stop token, which is never in a reply's text.
    before_stop, _ = split_after(end_of_turn, max(0, len(visible_atoms(end_of_turn)) - 1))
    closers = tuple(filter(str.strip, (text_closer, before_stop)))
    return replace(format, text_openers=(text_opener.rstrip(),), text_closers=closers)
