"""How models write tool calls, one file a family."""

from warmline.chat.formats import gemma4, hermes, llama3, mistral, phi4, qwen_xml
from warmline.chat.formats.format import ToolFormat

_FORMATS = (
    qwen_xml.FORMAT,
    gemma4.FORMAT,
    phi4.FORMAT,
    hermes.FORMAT,
    mistral.NAMED_FORMAT,
    mistral.LIST_FORMAT,
    llama3.FORMAT,
)


def format_of(template: str) -> ToolFormat | None:
    """None if the template ignores tools. One that is not recognised gets the commonest format."""
    if "tools" not in template:
        return None
    return next((format for format in _FORMATS if format.sign in template), hermes.FORMAT)
