"""How models write tool calls, one file a family."""

from warmline.chat.formats import hermes, llama3, mistral
from warmline.chat.formats.format import ToolFormat

_FORMATS = (hermes.FORMAT, mistral.NAMED_FORMAT, mistral.LIST_FORMAT, llama3.FORMAT)


def format_of(template: str) -> ToolFormat | None:
    """None if the template ignores tools. One that is not recognised gets the commonest format."""
    if "tools" not in template:
        return None
    return next((format for format in _FORMATS if format.sign in template), hermes.FORMAT)
