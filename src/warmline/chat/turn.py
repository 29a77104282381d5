"""One exchange: a conversation becomes a request, and its outputs become replies."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from warmline.chat.calls.scanner import Offer
from warmline.chat.calls.tool import Tool
from warmline.chat.conversation import Chat, Messages
from warmline.chat.formats import ModelFormats
from warmline.chat.grammar.reply import reply_grammar
from warmline.chat.images import inlined
from warmline.chat.prompt import PromptBuilder
from warmline.chat.reply import Delta, Reply
from warmline.engine.request import RequestOptions
from warmline.errors import InputError
from warmline.inputs.chat_template import content_text
from warmline.inputs.grammar import Grammar
from warmline.inputs.schema import Schema
from warmline.inputs.tokenizer import Tokenizer
from warmline.outputs import CompletionOutput
from warmline.runtime.loaded_model import LoadedModel
from warmline.sampling_params import SamplingParams
from warmline.storage.sessions import storable
from warmline.storage.transcripts import Mark, TokenHistory, Transcript


class Turn:
    """With a transcript, the chat's messages follow its own, and its token ids are kept.

    `preface` goes before them all, and is not stored.
    """

    def __init__(
        self,
        loaded: LoadedModel,
        chat: Chat,
        params: SamplingParams | None,
        *,
        is_streamed: bool = False,
        transcript: Transcript | None = None,
        preface: Messages | None = None,
        will_save: bool = True,
    ) -> None:
        params = loaded.checked(params)
        if transcript and params.n != 1:
            raise InputError("a stored conversation takes one reply a turn, so n must be 1")
        self._loaded = loaded
        self._transcript = replace(transcript, adapter=chat.adapter) if transcript else None
        builder = PromptBuilder(loaded, chat, transcript)
        formats = builder.renderer.formats

        self._messages = storable(chat.messages)
        if transcript:
            self._messages = [*transcript.messages, *inlined(self._messages, loaded.plan)]
        self._is_continued = chat.continue_final_message
        prompt = builder.build([*(preface or ()), *self._messages], params.max_tokens)
        text, tokens, self._marks = prompt.text, prompt.token_ids, prompt.marks

        prefill = content_text(self._messages[-1]["content"]) if self._is_continued else ""
        self._thinking = thinking = formats.thinking.after(text, prefill)
        answer = Grammar.of(params.structured_outputs)
        offer = _offer(chat, formats, has_other_grammar=answer is not None)
        markups = thinking.markups + (offer.format.markups if offer else ())
        special = _special_tokens(loaded.tokenizer, markups)
        readable = offer if offer and offer.tools else None
        self.may_block = bool(readable and readable.needs_schemas)  # `read` may wait for a check
        if self.may_block:
            Schema.prepare_checks()
        self.request = loaded.request(
            {"prompt": text, "prompt_token_ids": tokens},
            params,
            RequestOptions(
                is_streamed=is_streamed,
                adapter=loaded.adapters.get(chat.adapter),
                cache_salt=chat.cache_salt,
                owner=transcript.owner if transcript and will_save else None,
                markers=tuple(special),
                thinking=thinking,
                thinking_budget=chat.thinking_budget,
                dropped_messages=prompt.dropped_messages,
                snapshot_positions=prompt.snapshot_positions,
                images=prompt.images,
            ),
            reply_grammar(thinking, offer, answer, special),
        )
        self.replies = [Reply(thinking, readable, self._is_continued) for _ in range(params.n)]
        self._texts: list[str] = []
        self._tokens: list[int] = []
        self._last: CompletionOutput | None = None

    def read(self, output: CompletionOutput) -> list[Delta]:
        """Give this each piece of each reply, in order."""
        if self._transcript:
            self._texts.append(output.text)
            self._tokens += output.token_ids
            self._last = output
        return self.replies[output.index].feed(output.text, output.finish_reason)

    def reasoning_tokens(self, index: int = 0) -> int:
        """Of a reply that has been read, with the thought's markup."""
        has_thought = any(part.kind == "reasoning" for part in self.replies[index].parts)
        return self.request.choices[index].thinking_tokens if has_thought else 0

    def save(self, response: dict[str, object] | None = None) -> None:
        """Once the reply has been read. Nothing is stored without a transcript."""
        if not (self._transcript and self._last):
            return
        messages, message = list(self._messages), self.replies[0].message()
        if self._is_continued:
            message = self._joined(content_text(messages.pop()["content"]), message)
        messages.append(message)

        text = f"{self.request.prompt}{''.join(self._texts)}"
        tokens = self.request.prompt_tokens + self._tokens
        # The template writes the end of the turn again. A stop string's tokens have no text.
        spoken = len(tokens) - (tokens[-1] in self.request.choices[0].sequence.stop_tokens)
        mark = Mark(len(messages), len(text), spoken, len(tokens))
        if isinstance(self._last.stop_reason, str):
            mark = Mark(len(messages), 0, 0, len(tokens))
        history = TokenHistory(self._loaded.tokenizer.digest, text, tokens, [*self._marks, mark])
        self._loaded.sessions.save_turn(
            replace(self._transcript, messages=messages, history=history, response=response)
        )

    def _joined(self, prefill: str, message: dict[str, Any]) -> dict[str, Any]:
        """A continued message, whose prefill may have ended inside the thought."""
        if not self._thinking.is_begun:
            return message | {"content": prefill + message["content"]}
        begun = prefill.rpartition(self._thinking.opener.strip())[2].lstrip()
        return message | {"reasoning_content": begun + message.get("reasoning_content", "")}


def _offer(chat: Chat, formats: ModelFormats, has_other_grammar: bool) -> Offer | None:
    """With no tools in it, where the model is shown some and must be kept from calling them."""
    functions = {} if chat.max_tool_calls == 0 else chat.functions
    if not functions:
        if chat.tool_choice == "required":
            raise InputError("tool_choice requires a call, but max_tool_calls is 0")
        is_tempted = chat.tools and (chat.tool_choice == "none" or chat.functions)
        return Offer(formats.calls, {}) if is_tempted and not has_other_grammar else None
    tools = {name: Tool(function) for name, function in functions.items()}
    is_forced = chat.tool_choice == "required"
    is_single = not chat.parallel_tool_calls or (is_forced and len(chat.allowed_tools or ()) == 1)
    return Offer(formats.calls, tools, is_forced, 1 if is_single else chat.max_tool_calls)


def _special_tokens(tokenizer: Tokenizer, markups: tuple[str, ...]) -> Mapping[str, int]:
    """The ids of those in the markups, by their text."""
    ids = tokenizer.encode(" ".join(markups), add_special_tokens=False)
    return {tokenizer.token_text(id): id for id in ids if id in tokenizer.special_ids}
