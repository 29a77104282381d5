"""Shortens a conversation to its instructions, its latest requests, and the model's summary."""

import time
from dataclasses import replace

from warmline.chat.turn import Turn
from warmline.errors import EngineError
from warmline.inputs.chat_template import content_summary
from warmline.sampling_params import SamplingParams
from warmline.server.openai.response_events import usage_body
from warmline.server.openai.response_items import compaction_item
from warmline.server.openai.responses_input import Context, ContextBody
from warmline.server.served import Served, Usage
from warmline.server.wire import Json

SUMMARY_SHARE = 0.1  # of the context; clients compact at about nine tenths, which leaves this
MIN_SUMMARY_TOKENS = 4  # or a model could take the heading for its whole reply
REQUEST = (
    "This conversation is about to be replaced by a summary. Write it, for someone who must carry "
    "on from here: the goal, what has been done and found out, with exact names and values, and "
    "what is left to do."
)
HEADING = "Summary of the conversation so far:"


class Compaction:
    def __init__(self, served: Served, body: ContextBody) -> None:
        self._served, self._context = served, Context(served, body)
        self._length = served.loaded.model_config.context_length
        # The tools and settings stay, so that the cached conversation is reused. Beginning the
        # reply skips reasoning, which could use up the summary's tokens.
        asking = [{"role": "user", "content": REQUEST}, {"role": "assistant", "content": HEADING}]
        chat = replace(
            self._context.chat,
            messages=[*self._context.chat.messages, *asking],
            tool_choice="none",
            continue_final_message=True,
            truncate=True,
        )
        most = int(self._length * SUMMARY_SHARE)
        self._turn = Turn(
            served.loaded,
            chat,
            SamplingParams(max_tokens=most, min_tokens=min(most, MIN_SUMMARY_TOKENS)),
            transcript=self._context.transcript,
            preface=self._context.instructions,
            will_save=False,
        )

    async def whole(self) -> Json:
        turn, usage = self._turn, Usage()
        ((output, _),) = [piece async for piece in self._served.converse(turn, usage, saves=False)]
        if not (summary := turn.replies[0].message()["content"].strip()):
            raise EngineError("the model wrote no summary, so nothing was compacted")
        # At about four characters per token, the requests get an eighth of the context.
        kept = _kept_messages(self._context.messages, characters=self._length // 2)
        kept.append({"role": "user", "content": f"{HEADING}\n{summary}"})
        return {
            "id": self._context.transcript.id,
            "object": "response.compaction",
            "created_at": int(time.time()),
            "output": [compaction_item(f"cmp_{turn.request.id}", kept)],
            "usage": usage_body(usage, reasoning_tokens=0),
            "status": "incomplete" if output.finish_reason == "length" else "completed",
            "dropped_messages": turn.request.options.dropped_messages,
        }


def _kept_messages(messages: list[Json], characters: int) -> list[Json]:
    """System messages, and as many of the user's latest as fit, but no earlier summary."""
    kept = []
    for message in reversed(messages):
        message = message | {"content": content_summary(message.get("content"))}
        if message["role"] == "user" and not message["content"].startswith(HEADING):
            characters -= len(message["content"])
            kept += [message] if characters >= 0 else []
        elif message["role"] in ("system", "developer"):
            kept.append(message)
    return kept[::-1]
