"""Turns a conversation into a prompt: its text, and its token ids."""

from dataclasses import dataclass

from warmline.chat.conversation import Chat
from warmline.chat.formats.format import Messages
from warmline.chat.renderer import Renderer
from warmline.chat.truncation import drop_oldest_turns
from warmline.errors import ContextLengthError
from warmline.inputs.chat_template import normalize_messages
from warmline.runtime.loaded_model import LoadedModel
from warmline.storage.transcripts import Mark, TokenHistory


@dataclass(frozen=True)
class ChatPrompt:
    text: str
    token_ids: list[int]
    marks: list[Mark]  # the ends of stored turns whose token ids were kept
    dropped_messages: int


class PromptBuilder:
    """`history` has a stored conversation's token ids, which are kept where they still apply."""

    def __init__(self, loaded: LoadedModel, renderer: Renderer, history: TokenHistory) -> None:
        self._loaded, self._renderer, self._history = loaded, renderer, history

    def build(self, messages: Messages, truncate: bool, max_tokens: int | None) -> ChatPrompt:
        everything = normalize_messages(messages)
        shown = self._fit(everything, max_tokens) if truncate else everything
        text = self._renderer.render(shown)
        return ChatPrompt(text, *self._encode(text), len(everything) - len(shown))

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
        room = context // 4 if max_tokens is None else min(max_tokens, context // 2)

        def fits(shown: Messages) -> bool:
            try:
                return len(self._encode(self._renderer.render(shown))[0]) + room <= context
            except ContextLengthError:
                return False

        # At about four characters a token, a cut frees a quarter of the context.
        return messages if fits(messages) else drop_oldest_turns(messages, context, fits)


def prompt_tokens(loaded: LoadedModel, chat: Chat) -> list[int]:
    """Of a stateless chat, whether or not they fit."""
    text = Renderer(loaded.template_for(chat.adapter), chat, None).render(
        normalize_messages(chat.messages)
    )
    return loaded.encode(text, add_special_tokens=False)
