"""`Session`, and its counterpart for asyncio."""

import asyncio
from collections.abc import AsyncGenerator, Generator
from contextlib import aclosing, closing
from dataclasses import replace
from typing import Any, Self

from warmline.chat.conversation import Chat
from warmline.chat.turn import Turn
from warmline.errors import InputError
from warmline.outputs import RequestOutput
from warmline.runtime.loaded_model import LoadedModel
from warmline.sampling_params import SamplingParams

Content = str | list[dict[str, Any]]  # text, or parts as in a chat's messages


class _StoredSession:
    """A handle. The conversation itself is on disk, and is read afresh for each use."""

    def __init__(self, loaded: LoadedModel, id: str) -> None:
        self.id = id
        self._loaded = loaded

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id!r}>"

    @property
    def messages(self) -> list[dict[str, Any]]:
        return self._loaded.sessions.transcripts.get(self.id).messages

    @property
    def token_ids(self) -> list[int]:
        """The last prompt and its reply. Empty until a turn with this model's tokenizer."""
        history = self._loaded.sessions.transcripts.get(self.id).history
        is_ours = history.tokenizer == self._loaded.tokenizer.digest
        return history.token_ids if is_ours else []

    @property
    def adapter(self) -> str | None:
        """That answers the next turn. Setting it keeps the messages."""
        return self._loaded.sessions.transcripts.get(self.id).adapter

    @adapter.setter
    def adapter(self, name: str | None) -> None:
        self._loaded.adapters.get(name)
        transcripts = self._loaded.sessions.transcripts
        transcripts.save(replace(transcripts.get(self.id), adapter=name))

    def fork(self, id: str | None = None) -> Self:
        """An independent copy, which shares what has been computed."""
        return type(self)(self._loaded, self._loaded.sessions.fork(self.id, id).id)

    def rewind(self, turns: int = 1) -> None:
        """Removes the last `turns` of the user's messages, with their replies."""
        self._loaded.sessions.rewind(self.id, turns)

    def delete(self) -> None:
        """Removes the transcript, and the blocks on disk that no other session has used."""
        self._loaded.sessions.delete(self.id)

    def export(self) -> dict[str, Any]:
        """JSON that `import_session` takes."""
        return self._loaded.sessions.export(self.id)

    def _turn(
        self, text: Content, params: SamplingParams | None, truncate: bool, stream: bool
    ) -> Turn:
        if not isinstance(text, str | list):
            raise InputError(f"a message must be text, or a list of parts, not {text!r:.80}")
        transcript = self._loaded.sessions.transcripts.get(self.id)
        message = {"role": "user", "content": text}
        chat = Chat(messages=[message], truncate=truncate, adapter=transcript.adapter)
        return Turn(self._loaded, chat, params, is_streamed=stream, transcript=transcript)


class Session(_StoredSession):
    """A conversation that outlives the process. A turn is stored whole, or not at all.

    With `truncate`, the model is not shown the oldest turns once the context is full, and
    `num_dropped_messages` says how many. The transcript keeps them.
    """

    def send(
        self,
        text: Content,
        sampling_params: SamplingParams | None = None,
        *,
        truncate: bool = False,
    ) -> RequestOutput:
        (output,) = self._run(self._turn(text, sampling_params, truncate, stream=False))
        return output

    def stream(
        self,
        text: Content,
        sampling_params: SamplingParams | None = None,
        *,
        truncate: bool = False,
    ) -> Generator[RequestOutput, None, None]:
        """The turn is on disk before the last output is given."""
        return self._run(self._turn(text, sampling_params, truncate, stream=True))

    def _run(self, turn: Turn) -> Generator[RequestOutput, None, None]:
        with closing(self._loaded.run([turn.request])) as outputs:
            for output in outputs:
                turn.read(output.outputs[0])
                if output.finished:
                    turn.save()
                yield output


class AsyncSession(_StoredSession):
    """As `Session`."""

    async def send(
        self,
        text: Content,
        sampling_params: SamplingParams | None = None,
        *,
        truncate: bool = False,
    ) -> RequestOutput:
        (output,) = [output async for output in self._run(text, sampling_params, truncate, False)]
        return output

    def stream(
        self,
        text: Content,
        sampling_params: SamplingParams | None = None,
        *,
        truncate: bool = False,
    ) -> AsyncGenerator[RequestOutput, None]:
        return self._run(text, sampling_params, truncate, True)

    async def _run(
        self, text: Content, params: SamplingParams | None, truncate: bool, stream: bool
    ) -> AsyncGenerator[RequestOutput, None]:
        turn = await asyncio.to_thread(self._turn, text, params, truncate, stream)
        async with aclosing(self._loaded.run_async([turn.request])) as outputs:
            async for output in outputs:
                turn.read(output.outputs[0])
                if output.finished:
                    await asyncio.to_thread(turn.save)
                yield output
