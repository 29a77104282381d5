"""Reads messages from a keyboard: editing, history, completion and several lines."""

from collections.abc import Iterable

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.filters import is_searching
from prompt_toolkit.history import InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output

from warmline.cli.terminal.commands import COMMANDS
from warmline.cli.terminal.messages import is_open_block


class LineEditor:
    """Its history is the session's own messages, so a chat that is not kept leaves none."""

    def __init__(self, earlier: Iterable[str]) -> None:
        keys = KeyBindings()

        @keys.add("escape", "enter")
        def new_line(event: KeyPressEvent) -> None:
            event.current_buffer.insert_text("\n")

        # Enter that was typed during a reply arrives as a line feed, which is Ctrl-J.
        @keys.add("c-j", filter=~is_searching)
        @keys.add("enter", filter=~is_searching)
        def send(event: KeyPressEvent) -> None:
            if is_open_block(event.current_buffer.text):
                new_line(event)
            else:
                event.current_buffer.validate_and_handle()

        self._session: PromptSession[str] = PromptSession(
            "> ",
            multiline=True,
            prompt_continuation=". ",
            key_bindings=keys,
            history=InMemoryHistory(list(earlier)),
            completer=WordCompleter(list(COMMANDS), sentence=True),
            complete_while_typing=False,
            reserve_space_for_menu=0,
            enable_suspend=True,
            output=create_output(always_prefer_tty=True),
        )

    def read(self, draft: str) -> str | None:
        """None at Ctrl-D. Ctrl-C drops what is on the line."""
        try:
            return self._session.prompt(default=draft)
        except KeyboardInterrupt:
            return ""
        except EOFError:
            return None
