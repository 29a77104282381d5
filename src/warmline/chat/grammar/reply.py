"""The grammar that holds a reply to `tool_choice`, to its tools' schemas and to its format."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from warmline.chat.calls.scanner import BARE_STARTS, Offer
from warmline.chat.grammar.arguments import ArgumentsGrammar
from warmline.chat.grammar.rules import ANY, Rules, either, without
from warmline.chat.reply import Reply
from warmline.errors import InputError
from warmline.inputs.call_format import CallFormat, JsonEnvelope, trigger_of
from warmline.inputs.grammar import AnswerCheck, Grammar
from warmline.inputs.markers import ID, NAME
from warmline.inputs.schema import for_grammars
from warmline.inputs.thinking import ThinkingFormat


def reply_grammar(
    thinking: ThinkingFormat,
    offer: Offer | None,
    answer: Grammar | None,
    special: Mapping[str, int],
) -> Grammar | None:
    """None if the reply is free. `answer` is what a reply that makes no call must be.

    An offer of no tools forbids calls. `special` has the ids of the formats' special tokens.
    """
    if not (answer or (offer and (offer.has_strict_tool or offer.is_forced or not offer.tools))):
        return None
    if answer and not (offer or any(thinking.markups)):
        return answer
    builder = _Builder(Rules(special), thinking)
    try:
        if offer and offer.is_forced:
            return Grammar(builder.lark(builder.calls(offer)))
        if not answer:
            assert offer
            triggers = filter(None, map(trigger_of, offer.format.openings))
            if any(trigger in "".join(thinking.markups) for trigger in triggers):
                return None  # any text would set it off, so calls are only checked afterwards
            return Grammar(builder.lark(builder.text_then_calls(offer), may_end_in_thought=True))
        framed = either(['""', *map(builder.rules.spell, thinking.text_openers)]) + " @answer"
        parts = (("answer", answer.lark),)
        if not (offer and offer.tools):
            return replace(answer, lark=builder.lark(framed), parts=parts)
        check = answer.check and partial(_check_unless_calls, answer.check, offer)
        return Grammar(builder.lark(either([framed, builder.calls(offer)])), parts, check)
    except RecursionError:
        raise InputError("a tool's schema is nested too deep for a grammar") from None


def _check_unless_calls(check: AnswerCheck, offer: Offer, text: str) -> str:
    reply = Reply(ThinkingFormat(), offer)
    reply.feed(text, "stop")
    return "" if reply.calls else check(text)


class _Builder:
    def __init__(self, rules: Rules, thinking: ThinkingFormat) -> None:
        self.rules, self._thinking = rules, thinking

    def lark(self, answer: str, may_end_in_thought: bool = False) -> str:
        """The thought before the answer is free, and may mention any markup."""
        rules, thinking = self.rules, self._thinking
        if not (closer := thinking.closer.strip()):
            return rules.lark(answer)
        end = rules.parts(closer)[0]
        text = rules.terminal(without(ANY, [end]))
        mentions = [rules.spell(token) for token in rules.special if token != end]
        begun = f"({text} {either(mentions)})*" if mentions else ""
        if not thinking.is_begun:
            begun = (
                f"{either(map(rules.spell, (thinking.opener, thinking.opener.lstrip())))} {begun}"
            )
        thought = f"({begun} {rules.until(text, closer)} /\\n{{1,2}}/?)"
        whole = f"{thought}{'' if thinking.is_begun else '?'} {answer}"
        return rules.lark(whole + f" | {begun} {text}" * may_end_in_thought)

    def calls(self, offer: Offer) -> str:
        format, arguments = offer.format, self._arguments(offer, binds_loose=True)
        leads = dict.fromkeys(lead.lstrip() for lead in format.leads) | dict.fromkeys(format.leads)
        openings = [lead + opening for lead in leads for opening in format.openings]
        return f"{self._call(format, openings, arguments)} {self._more_calls(offer, arguments)}"

    def text_then_calls(self, offer: Offer) -> str:
        """The model is free until it writes a call's trigger, and bound from there on."""
        rules, format, thinking = self.rules, offer.format, self._thinking
        triggers = {opening: trigger_of(opening) for opening in format.openings}
        unmarked = [opening for opening, trigger in triggers.items() if not trigger]
        # The lexer is greedy, so text must exclude whatever else a reply may start with.
        named = [o.replace(NAME, name) for o in unmarked if NAME in o for name in offer.tools]
        starts = [start for o in named if (start := rules.parts(o)[0]) not in offer.tools]
        starts += BARE_STARTS if unmarked and isinstance(format.arguments, JsonEnvelope) else ()
        starts += [thinking.opener] if thinking.opener else []
        text = rules.terminal(without(ANY, {*filter(None, triggers.values())}, starts))

        before = self._framing(text, format.leads)
        if not offer.tools:
            return f"{before} {text}"
        arguments = self._arguments(offer, binds_loose=False)
        options = [
            f"{before} {rules.until(text, trigger)} "
            + self._call(format, [opening.removeprefix(trigger)], arguments)
            for opening, trigger in triggers.items()
            if trigger
        ]
        if unmarked:
            led = [lead + opening for lead in ("", *format.leads) for opening in unmarked]
            options.append(self._call(format, led, arguments))
        return f"({before} {text} | {either(options)} {self._more_calls(offer, arguments)})"

    def _framing(self, text: str, leads: tuple[str, ...]) -> str:
        """The markup around earlier texts, and before the last. `text` can't match its tokens."""
        rules = self.rules

        def with_tokens(markups: tuple[str, ...]) -> list[str]:
            return [markup for markup in markups if rules.special.keys() & rules.parts(markup)]

        openers = with_tokens((*self._thinking.text_openers, *leads))
        opener = either(['""', *map(rules.spell, openers)])
        closed = [rules.until(text, closer) for closer in with_tokens(self._thinking.text_closers)]
        return f"({opener} {either(closed)})* {opener}" if closed else opener

    def _arguments(self, offer: Offer, binds_loose: bool) -> dict[str, str]:
        """The rule for each tool's, by name."""
        bound = {n: tool for n, tool in offer.tools.items() if binds_loose or tool.is_strict}
        relaxed = for_grammars([tool.schema for tool in bound.values()])
        schemas = {name: each.schema for name, each in zip(bound, relaxed, strict=True)}
        anything: dict[str, object] = {}
        return {
            name: ArgumentsGrammar(self.rules, offer.format, schemas.get(name, anything)).rule()
            for name in offer.tools
        }

    def _call(self, format: CallFormat, heads: list[str], arguments: Mapping[str, str]) -> str:
        opening, closings = "", [""]
        if isinstance(envelope := format.arguments, JsonEnvelope):
            opening = envelope.opening
            closings = [envelope.closing, "}"] if ID in envelope.closing else [envelope.closing]
        spell = self.rules.spell
        calls = (
            f"{either(spell(head + opening, name) for head in heads)} {rule}"
            for name, rule in arguments.items()
        )
        return self.rules.rule(
            f"{either(calls)} {either(spell(c + format.tail) for c in closings)}"
        )

    def _more_calls(self, offer: Offer, arguments: Mapping[str, str]) -> str:
        format = offer.format
        closer = f"({self.rules.spell(format.closer)})?"  # a stop token ends the calls too
        if format.separator is None or offer.max_calls == 1:
            return closer
        call = self._call(format, [format.separator + head for head in format.heads], arguments)
        repeats = "*" if offer.max_calls is None else f"{{0,{offer.max_calls - 1}}}"
        return f"{call}{repeats} {closer}"
