"""The session that the terminal is talking in, and the settings for its next turn."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from warmline.chat.conversation import Chat
from warmline.chat.reply import Delta
from warmline.chat.turn import Turn
from warmline.cli.terminal.images import read_image, take_dropped
from warmline.errors import InputError
from warmline.outputs import RequestOutput
from warmline.runtime.generation_defaults import with_chat_defaults
from warmline.runtime.loaded_model import LoadedModel
from warmline.sampling_params import SamplingParams
from warmline.storage.sessions import with_system, without_last_turns
from warmline.storage.transcripts import Transcript, Transcripts


@dataclass
class Conversation:
    loaded: LoadedModel
    id: str
    sampling: SamplingParams
    truncate: bool
    # Where `save` and `load` go, until one is used. None if the session is already on disk.
    unopened_store: Path | None
    variables: dict[str, Any] = field(default_factory=dict)  # for the template
    attached: list[dict[str, Any]] = field(default_factory=list)  # images, for the next message

    @property
    def transcript(self) -> Transcript:
        return self.loaded.sessions.transcripts.get(self.id)

    @property
    def system(self) -> str | None:
        first = self.transcript.messages[:1]
        return next((message["content"] for message in first if message["role"] == "system"), None)

    @property
    def questions(self) -> list[str]:
        """Their text."""
        return [_split(m["content"])[0] for m in self.transcript.messages if m["role"] == "user"]

    @property
    def last_images(self) -> list[dict[str, Any]]:
        """Of the last question."""
        asked = [m["content"] for m in self.transcript.messages if m["role"] == "user"]
        return _split(asked[-1])[1] if asked else []

    def attach(self, name: str) -> None:
        self.loaded.plan.check_images(len(self.attached) + 1)
        self.attached.append(read_image(name))

    @property
    def params(self) -> SamplingParams:
        return with_chat_defaults(self.sampling, self.loaded.model_config.defaults)

    def ask(
        self, text: str, replaces_last: bool = False
    ) -> Generator[tuple[RequestOutput, list[Delta]], None, None]:
        """The turn is stored, or the last one replaced, only once the reply is whole."""
        transcript = without_last_turns(self.transcript, int(replaces_last))
        images = self.last_images if replaces_last else self.attached
        if self.loaded.plan.sees_images and not replaces_last:
            text, dropped = take_dropped(text)
            images = [*images, *dropped]
        chat = Chat(
            messages=[{"role": "user", "content": [*images, {"type": "text", "text": text}]}],
            truncate=self.truncate,
            adapter=transcript.adapter,
            variables=self.variables,
        )
        turn = Turn(self.loaded, chat, self.params, is_streamed=True, transcript=transcript)
        with closing(self.loaded.run([turn.request])) as outputs:
            for output in outputs:
                deltas = turn.read(output.outputs[0])
                if output.finished:
                    turn.save()
                    self.attached = self.attached if replaces_last else []
                yield output, deltas

    def set_adapter(self, name: str | None) -> None:
        self.loaded.adapters.get(name)
        self.loaded.sessions.transcripts.save(replace(self.transcript, adapter=name))

    def set_system(self, text: str) -> None:
        self.loaded.sessions.transcripts.save(with_system(self.transcript, text))

    def clear(self) -> None:
        """In a new session, so that a stored one stays whole."""
        self.attached = []
        self.id = self.loaded.sessions.create(None, self.system, self.transcript.adapter).id

    def save(self, id: str) -> None:
        self._switch_to(id, replace(self.transcript, id=id, revision=None))

    def load(self, id: str) -> None:
        self._switch_to(id, None)

    def _switch_to(self, id: str, new: Transcript | None) -> None:
        if not id:
            raise InputError("give the session's id")
        sessions = self.loaded.sessions
        store = Transcripts(self.unopened_store) if self.unopened_store else sessions.transcripts
        if new:
            store.save(new)
        store.get(id)
        sessions.transcripts, self.id, self.unopened_store = store, id, None


def _split(content: str | list[dict[str, Any]]) -> tuple[str, list[dict[str, Any]]]:
    """Into its text and its images."""
    if isinstance(content, str):
        return content, []
    texts = [part["text"] for part in content if "text" in part]
    return "\n".join(texts), [part for part in content if "text" not in part]
