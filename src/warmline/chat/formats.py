"""Which formats a model's replies have: as overridden, as its template shows, or by its signs."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache

from warmline.chat.learning.calls import CallSampler, learn_calls
from warmline.chat.learning.thinking import learn_thinking
from warmline.inputs.call_format import CallFormat
from warmline.inputs.chat_template import ChatTemplate
from warmline.inputs.named_formats import (
    CALL_FORMATS,
    HERMES,
    THINKING_FORMATS,
    Format,
    Named,
    ParserConfig,
)
from warmline.inputs.thinking import ThinkingFormat


class ModelFormats:
    """Each is learned when first needed, so a chat with no tools renders no sample calls."""

    def __init__(self, template: ChatTemplate, parsers: ParserConfig) -> None:
        self._template, self._parsers = template, parsers
        self.takes_tools = "tools" in template.source  # else they are given as text

    @cached_property
    def thinking(self) -> ThinkingFormat:
        if self._parsers.reasoning_parser:
            return self._by_name(THINKING_FORMATS, self._parsers.reasoning_parser)
        signed = self._by_sign(THINKING_FORMATS)
        if signed and signed.is_preferred:
            return signed.format
        learned = learn_thinking(self._template)
        if learned.closer or not signed:
            return learned
        if learned.text_openers:
            return replace(learned, opener=signed.format.opener, closer=signed.format.closer)
        return signed.format

    @cached_property
    def calls(self) -> CallFormat:
        if self._parsers.tool_call_parser:
            return self._by_name(CALL_FORMATS, self._parsers.tool_call_parser)
        if not (self.takes_tools or "tool_calls" in self._template.source):
            return HERMES
        sampler, signed = CallSampler(self._template, self.thinking), self._by_sign(CALL_FORMATS)
        if signed and signed.is_preferred and sampler.is_read_by(signed.format):
            return signed.format
        return learn_calls(sampler) or (signed.format if signed else HERMES)

    def _by_sign(self, table: Sequence[Named[Format]]) -> Named[Format] | None:
        source = self._template.source
        return next((named for named in table if any(s in source for s in named.signs)), None)

    def _by_name(self, table: Sequence[Named[Format]], name: str) -> Format:
        """A name may cover several versions, which their signs tell apart."""
        versions = [named for named in table if name in named.names]
        return (self._by_sign(versions) or versions[0]).format


@lru_cache(maxsize=256)
def formats_of(template: ChatTemplate, parsers: ParserConfig) -> ModelFormats:
    return ModelFormats(template, parsers)
