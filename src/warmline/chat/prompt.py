"""Turns a conversation into a prompt: its text, and its token ids."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

from warmline.chat.conversation import Chat, Messages
from warmline.chat.images import ChatImages
from warmline.chat.renderer import Renderer
from warmline.chat.repair_search import is_required
from warmline.chat.truncation import drop_oldest
from warmline.errors import ContextLengthError, InputError
from warmline.inputs.chat_template import MANY_MESSAGES, normalize_messages
from warmline.inputs.prompt_image import PromptImage
from warmline.program.ops import CacheGroup
from warmline.runtime.loaded_model import LoadedModel
from warmline.storage.transcripts import Mark, TokenHistory, Transcript


@dataclass(frozen=True)
class ChatPrompt:
    text: str
    token_ids: list[int]
    marks: list[Mark]  # the ends of stored turns whose token ids were kept
    dropped_messages: int
    snapshot_positions: tuple[int, ...]  # as in `RequestOptions`
    images: tuple[PromptImage, ...]


class PromptBuilder:
    """A transcript gives the date that templates print, and the token ids of its turns."""

    def __init__(self, loaded: LoadedModel, chat: Chat, transcript: Transcript | None) -> None:
        self._loaded, self._chat = loaded, chat
        now = datetime.fromtimestamp(transcript.created) if transcript else None
        self._images = ChatImages(loaded.plan)
        self.renderer = Renderer(
            loaded.template_for(chat.adapter), chat, now, loaded.plan.config.parsers, self._images
        )
        self._history = TokenHistory()
        if transcript and transcript.history.tokenizer == loaded.tokenizer.digest:
            fits = max(transcript.history.token_ids, default=0) < loaded.model_config.vocabulary
            self._history = transcript.history if fits else self._history

    def build(self, messages: Messages, max_tokens: int | None) -> ChatPrompt:
        """`messages` are all of them, stored ones too. The prompt may not fit in the context."""
        marked = self._images.marked(normalize_messages(messages))
        everything = self._loaded.with_default_messages(marked)
        shown = self._fit(everything, max_tokens) if self._chat.truncate else everything
        text = self._render(shown)
        tokens, marks = self._encode(text)
        files = self._images.shown_in(shown)
        if files and marks and not self._loaded.plan.vision.has_places(tokens, files):
            self._history = TokenHistory()  # an earlier reply's ids have a stray image token
            tokens, marks = self._encode(text)
        positions = self._snapshot_positions(shown, tokens)
        images = self._loaded.plan.vision.locate(tokens, files) if files else ()
        return ChatPrompt(text, tokens, marks, len(everything) - len(shown), positions, images)

    def _render(self, messages: Messages) -> str:
        """First refuses what is sure not to fit, since many messages are slow to render."""
        texts = [message["content"] for message in messages if is_required(message)]
        context = self._loaded.model_config.context_length
        if len(texts) > context:
            raise ContextLengthError(
                f"prompt is too long: it has {len(texts):,} messages, more than fit in the "
                f"context of {context:,} tokens"
            )
        if len(texts) > MANY_MESSAGES:
            self._loaded.check_length("\n".join(text.strip() for text in texts))
        return self.renderer.render(messages)

    def _snapshot_positions(self, messages: Messages, tokens: list[int]) -> tuple[int, ...]:
        """Where the next turn's prompt will part from this one, found by rendering it.

        Templates rewrite earlier turns, most often to drop their reasoning. Attention can resume
        at any block, but a recurrent layer only where its state was kept.
        """
        if all(spec.group is not CacheGroup.RECURRENT for spec in self._loaded.plan.window_specs):
            return ()
        positions = set()
        for continuation in _continuations(self._chat):
            with suppress(InputError):  # a turn that can't be taken needs no snapshot
                text = self.renderer.render_whole(messages + continuation)
                positions.add(common_length(tokens, self._encode(text)[0]))
        return tuple(sorted(positions))

    def _encode(self, text: str) -> tuple[list[int], list[Mark]]:
        """Keeps the ids of each earlier turn that the template still writes as it was."""
        history = self._history
        marks = [m for m in history.marks if text.startswith(history.text[: m.characters])]
        last = max(marks, key=lambda mark: mark.tokens, default=Mark(0, 0, 0, 0))
        # The template writes any special tokens itself.
        new, tokenizer = text[last.characters :], self._loaded.tokenizer
        rest = self._loaded.encode(new, add_special_tokens=False)
        has_gained_space = rest and tokenizer.token_bytes(rest[0])[:1] == b" " and new[0] != " "
        if last.characters and has_gained_space:  # which SentencePiece puts before a text
            rest = tokenizer.encode_fragment(new)
        return history.token_ids[: last.tokens] + rest, marks

    def _fit(self, messages: Messages, max_tokens: int | None) -> Messages:
        context = self._loaded.model_config.context_length
        context = min(context, self._chat.context_length or context)
        room = context // 4 if max_tokens is None else min(max_tokens, context // 2)

        def fits(shown: Messages) -> bool:
            try:
                return len(self._encode(self._render(shown))[0]) + room <= context
            except ContextLengthError:
                return False

        # At about four characters a token, a cut frees a quarter of the context.
        return messages if fits(messages) else drop_oldest(messages, context, fits)


def prompt_tokens(loaded: LoadedModel, chat: Chat) -> list[int]:
    """Of a stateless chat, whether or not they fit."""
    return PromptBuilder(loaded, chat, None).build([*map(dict, chat.messages)], None).token_ids


def common_length(first: list[int], second: list[int]) -> int:
    """Of their longest common prefix."""
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def _continuations(chat: Chat) -> list[Messages]:
    """An answer and another question; and with tools, a call and its result.

    Neither has reasoning, since many clients don't send it back.
    """
    answer: Messages = [{"role": "assistant", "content": "Yes."}]
    question: Messages = [{"role": "user", "content": "Go on."}]
    if chat.continue_final_message:
        return [question]
    if not chat.functions:
        return [answer + question]
    id, function = "a" * 9, {"name": next(iter(chat.functions)), "arguments": {}}
    calls = [{"id": id, "type": "function", "function": function}]
    call: Messages = [
        {"role": "assistant", "content": "", "tool_calls": calls},
        {"role": "tool", "content": "Done.", "tool_call_id": id},
    ]
    return [answer + question, call]
