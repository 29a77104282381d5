"""One exchange: a conversation becomes a request, and its outputs become replies."""

from bisect import bisect_left
from dataclasses import replace
from itertools import accumulate

from warmline.chat.conversation import Chat
from warmline.chat.formats.format import Messages
from warmline.chat.prompt import PromptBuilder
from warmline.chat.reasoning import Reasoning
from warmline.chat.reply import Delta, Reply
from warmline.chat.tool_choice import reply_grammar
from warmline.engine.request import RequestOptions
from warmline.errors import InputError
from warmline.inputs.grammar import Grammar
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
        plan = loaded.plan
        builder = PromptBuilder(loaded, chat, transcript)
        renderer = builder.renderer

        self._messages = [*(transcript.messages if transcript else ()), *storable(chat.messages)]
        self._is_continued = chat.continue_final_message
        prompt = builder.build([*(preface or ()), *self._messages], params.max_tokens)
        text, tokens, self._marks = prompt.text, prompt.token_ids, prompt.marks

        reasoning = Reasoning.of(text, plan.template.source, self._is_continued)
        self._reasoning = reasoning
        spell, answer = plan.model_config.grammars.spell, Grammar.of(params.structured_outputs)
        grammar = reply_grammar(chat, renderer.tool_format, answer, spell)
        tools = renderer.tool_format if chat.functions else None
        markers = reasoning.markers
        markers += [tools.opener, tools.closer, *tools.other_markers] if tools else []
        self.request = loaded.request(
            {"prompt": text, "prompt_token_ids": tokens},
            params,
            RequestOptions(
                is_streamed=is_streamed,
                adapter=loaded.adapters.get(chat.adapter),
                cache_salt=chat.cache_salt,
                owner=transcript.owner if transcript and will_save else None,
                markers=tuple(markers),
                dropped_messages=prompt.dropped_messages,
                snapshot_positions=prompt.snapshot_positions,
            ),
            grammar and reasoning.before(grammar, spell),
        )
        names, is_parallel = chat.functions, chat.parallel_tool_calls
        self.replies = [Reply(reasoning, tools, names, is_parallel) for _ in range(params.n)]
        self._texts: list[str] = []
        self._tokens: list[int] = []
        self._last: CompletionOutput | None = None

    def read(self, output: CompletionOutput) -> list[Delta]:
        """Give this each piece of each reply, in order."""
        if self._transcript:
            self._texts.append(output.text)
            self._tokens += output.token_ids
            self._last = output
        return self.replies[output.index].feed(output.text, final=output.finish_reason is not None)

    def reasoning_tokens(self) -> int:
        """Of a stored turn's reply, counted by their bytes."""
        if not self.replies[0].joined("reasoning"):
            return 0
        thought = "".join(self._texts).partition(self._reasoning.closer)[:2]
        token_bytes = self._loaded.tokenizer.token_bytes
        ends = list(accumulate(len(token_bytes(token)) for token in self._tokens))
        return min(len(ends), 1 + bisect_left(ends, len("".join(thought).encode())))

    def save(self, response: dict[str, object] | None = None) -> None:
        """Once the reply has been read. Nothing is stored without a transcript."""
        if not (self._transcript and self._last):
            return
        messages, message = list(self._messages), self.replies[0].message()
        if self._is_continued:
            message["content"] = messages.pop()["content"] + message["content"]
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
