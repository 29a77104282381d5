"""A conversation's images. Until its template is filled, each is a mark in its message's text.

So truncation, repairs and the tool fallback see only strings.
"""

import re
from collections.abc import Iterator
from typing import Any

from warmline.chat.conversation import Messages
from warmline.inputs.chat_template import image_part
from warmline.inputs.images import ImageFile
from warmline.inputs.media import data_url
from warmline.runtime.loader import ModelPlan

_MARK = re.compile("(\ufffc[0-9a-f]{64}\ufffc)")  # a digest, in object replacement characters


class ChatImages:
    def __init__(self, plan: ModelPlan) -> None:
        self._plan = plan
        self._by_mark: dict[str, ImageFile] = {}

    def marked(self, messages: Messages) -> Messages:
        """Reads and checks the images of normalised messages, whose content is then all text."""
        if not (files := _read(messages, self._plan)):
            return messages
        images = self._plan.vision.checker.check(files)
        marks = [f"\ufffc{image.digest.hex()}\ufffc" for image in images]
        self._by_mark |= zip(marks, images, strict=True)
        remaining = iter(marks)

        def text(parts: list[dict[str, Any]]) -> str:
            return "".join(part["text"] if "text" in part else next(remaining) for part in parts)

        return [m | {"content": text(m["content"])} if _has_parts(m) else m for m in messages]

    def shown_in(self, messages: Messages) -> list[ImageFile]:
        marks = (mark for m in messages if self._by_mark for mark in _MARK.findall(m["content"]))
        return [self._by_mark[mark] for mark in marks if mark in self._by_mark]

    def for_template(self, message: dict[str, Any], source: str) -> dict[str, Any]:
        """A template places a user's images itself. Few expect any in a tool's result."""
        if not self._plan.sees_images or not isinstance(content := message["content"], str):
            return message
        pieces = [piece for piece in _MARK.split(content) if piece]
        if self._by_mark:
            pieces = [*map(self._as_plain_text, pieces)]
        has_images = any(piece in self._by_mark for piece in pieces)
        takes_parts = bool(re.search("['\"]image['\"]", source))
        takes_only_parts = takes_parts and not re.search(r"is (not )?string", source)
        if takes_only_parts or (has_images and takes_parts and message["role"] == "user"):
            parts = [
                {"type": "image"} if piece in self._by_mark else {"type": "text", "text": piece}
                for piece in pieces or [""]
            ]
            return message | {"content": parts}
        placeholder = self._plan.vision.tower.placeholder
        texts = (placeholder if piece in self._by_mark else piece for piece in pieces)
        return message | {"content": "".join(texts)}

    def _as_plain_text(self, text: str) -> str:
        """A zero-width space keeps a quoted `<image>` from being taken for an image's place."""
        tower = self._plan.vision.tower
        for markup in (tower.token, tower.placeholder):
            text = text.replace(markup, f"{markup[0]}\u200b{markup[1:]}")
        return text

    def expand(self, text: str, messages: Messages) -> str:
        """Gives the images of the messages that the text shows all their tokens."""
        images = self.shown_in(messages)
        return self._plan.vision.expand(text, images) if images else text


def inlined(messages: Messages, plan: ModelPlan) -> Messages:
    """With a data: URL for each image, so that a stored conversation needs nothing else."""
    urls = map(data_url, _read(messages, plan))

    def inline(parts: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [part if "text" in part else image_part(next(urls)) for part in parts]

    return [m | {"content": inline(m["content"])} if _has_parts(m) else m for m in messages]


def _read(messages: Messages, plan: ModelPlan) -> list[bytes]:
    """Nothing is fetched for a request that is sure to be refused."""
    if not (urls := [*_urls(messages)]):
        return []
    plan.check_images(len(urls))
    return [*map(plan.config.media.read, urls)]


def _urls(messages: Messages) -> Iterator[str]:
    for message in filter(_has_parts, messages):
        yield from (part["image_url"]["url"] for part in message["content"] if "text" not in part)


def _has_parts(message: dict[str, Any]) -> bool:
    return isinstance(message["content"], list)
