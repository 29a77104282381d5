"""Formats by vLLM's names for their parsers: as overrides, and where a template can't teach one."""

from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, TypeVar

from warmline.errors import check_choice
from warmline.inputs.call_format import (
    CallFormat,
    JsonArguments,
    JsonEnvelope,
    LiteralArguments,
    TaggedArguments,
)
from warmline.inputs.thinking import ThinkingFormat

Format = TypeVar("Format")


class Named(NamedTuple, Generic[Format]):
    names: tuple[str, ...]
    signs: tuple[str, ...]  # any of them in a template suggests the format
    format: Format
    # Its models also write forms that their templates never do, so it goes before what is learned.
    is_preferred: bool = False


def json_list(opener: str, closer: str = "") -> CallFormat:
    return CallFormat(
        opener=f"{opener}[", arguments=JsonEnvelope(), separator=", ", closer=f"]{closer}"
    )


def _pythonic(opener: str, separator: str, closer: str) -> CallFormat:
    calls = CallFormat(heads=("$NAME(",), arguments=LiteralArguments(), tail=")")
    return replace(calls, opener=opener, separator=separator, closer=closer)


def _tagged(head: str, opener: str, closer: str, tail: str, separator: str) -> CallFormat:
    arguments = TaggedArguments(opener, opener, closer)
    return CallFormat(heads=(head,), arguments=arguments, tail=tail, separator=separator)


def _sections(opener: str, head: str, tail: str, separator: str, closer: str) -> CallFormat:
    calls = CallFormat(heads=(head,), arguments=JsonArguments(), tail=tail, separator=separator)
    return replace(calls, opener=opener, closer=closer)


def _deepseek(head: str, tail: str, separator: str) -> CallFormat:
    def tag(words: str) -> str:
        return f"<\uff5ctool\u2581{words}\uff5c>".replace(" ", "\u2581")

    head = tag("call begin") + head.format(sep=tag("sep"))
    return _sections(tag("calls begin"), head, tail + tag("call end"), separator, tag("calls end"))


HERMES = CallFormat(
    heads=("<tool_call>\n",), arguments=JsonEnvelope(), tail="\n</tool_call>", separator="\n"
)
_QWEN_XML = _tagged(
    "<tool_call>\n<function=$NAME>",
    "\n<parameter=$KEY>\n",
    "\n</parameter>",
    "\n</function>\n</tool_call>",
    "\n",
)
_GLM45, _GLM47 = (
    _tagged(
        "<tool_call>$NAME",
        f"{gap}<arg_key>$KEY</arg_key>{gap}<arg_value>",
        "</arg_value>",
        f"{gap}</tool_call>",
        gap,
    )
    for gap in ("\n", "")
)
_GEMMA4 = CallFormat(
    heads=("<|tool_call>call:$NAME{",),
    arguments=LiteralArguments(":", ",", '<|"|>', is_sorted=True),
    tail="}<tool_call|>",
)
_LLAMA3 = CallFormat(
    heads=("", "<|python_tag|>"),
    arguments=JsonEnvelope('{"name": "$NAME", "parameters": '),
    separator=None,
)
_MISTRAL = CallFormat(
    heads=("[TOOL_CALLS]$NAME[ARGS]", "[TOOL_CALLS]$NAME[CALL_ID]$ID[ARGS]"),
    arguments=JsonArguments(),
)
_GRANITE = replace(json_list("<|tool_call|>"), other_openers=("<tool_call>[",))
_KIMI = _sections(
    "<|tool_calls_section_begin|>",
    "<|tool_call_begin|>functions.$NAME:$ID<|tool_call_argument_begin|>",
    "<|tool_call_end|>",
    "",
    "<|tool_calls_section_end|>",
)
# In harmony, the recipient comes before or after the channel.
_HARMONY_CALLS = CallFormat(
    leads=(" ", "<|channel|>commentary ", "<|channel|>analysis "),
    heads=tuple(
        f"to=functions.$NAME{channel}{content_type}<|message|>"
        for channel, content_type in (
            ("<|channel|>commentary", " json"),
            ("<|channel|>commentary", " <|constrain|>json"),
            ("<|channel|>commentary", ""),
            ("", " <|constrain|>json"),
            ("", "<|constrain|>json"),
            ("", ""),
        )
    ),
    arguments=JsonArguments(),
    separator="<|end|><|start|>assistant ",
    closer="<|call|>",
)

# The first whose sign is in a template wins.
CALL_FORMATS: tuple[Named[CallFormat], ...] = (
    Named(("openai", "harmony"), ("<|channel|>commentary",), _HARMONY_CALLS, is_preferred=True),
    Named(("qwen3_coder", "qwen3_xml"), ("<function=",), _QWEN_XML),
    Named(("gemma4",), ("<|tool_call>",), _GEMMA4),
    Named(("phi4_mini_json",), ("<|/tool|>",), json_list("<|tool_call|>", "<|/tool_call|>")),
    Named(("granite",), ("<|tool_call|>",), _GRANITE),
    Named(("glm45",), ("<arg_key>",), _GLM45),
    Named(("glm47",), (), _GLM47),
    Named(("hermes", "granite4"), ("<tool_call>",), HERMES),
    Named(("mistral",), ("[ARGS]",), _MISTRAL, is_preferred=True),
    Named(("mistral",), ("[TOOL_CALLS]",), json_list("[TOOL_CALLS]")),
    Named(("llama3_json", "llama4_json"), ("ipython",), _LLAMA3, is_preferred=True),
    Named(("nemotron_json",), ("<TOOLCALL>",), json_list("<TOOLCALL>", "</TOOLCALL>")),
    Named(("kimi_k2",), (_KIMI.opener,), _KIMI),
    Named(("deepseek_v3",), (), _deepseek("function{sep}$NAME\n```json\n", "\n```", "\n")),
    Named(("deepseek_v31",), (), _deepseek("$NAME{sep}", "", "")),
    Named(
        ("lfm2",),
        ("<|tool_call_start|>", "List of tools:"),
        _pythonic("<|tool_call_start|>[", ", ", "]<|tool_call_end|>"),
    ),
    Named(
        ("olmo3",), ("<function_calls>",), _pythonic("<function_calls>", "\n", "</function_calls>")
    ),
    Named(("pythonic", "llama4_pythonic"), (), _pythonic("[", ", ", "]")),
)

_THINK = ThinkingFormat("<think>", "\n</think>")
_HARMONY_THINKING = ThinkingFormat(
    "<|channel|>analysis<|message|>",
    "<|end|><|start|>assistant",
    # Commentary with no recipient is a preamble to a call, which the user is meant to see.
    ("<|channel|>final<|message|>", "<|channel|>final <|constrain|>json<|message|>",
     "<|channel|>commentary<|message|>"),
    ("<|end|><|start|>assistant", "<|end|>", "<|return|>"),
)  # fmt: skip
_GRANITE_3_2 = ThinkingFormat("Here is my thought process:", "\nHere is my response:")
_GRANITE_3_3 = replace(_THINK, text_openers=("<response>",), text_closers=("</response>",))

THINKING_FORMATS: tuple[Named[ThinkingFormat], ...] = (
    Named(("openai_gptoss", "harmony"), (_HARMONY_THINKING.opener,), _HARMONY_THINKING, True),
    Named(("gemma4",), ("<channel|>",), ThinkingFormat("<|channel>thought", "\n<channel|>")),
    Named(("mistral",), ("[/THINK]",), ThinkingFormat("[THINK]", "[/THINK]")),
    Named(("seed_oss",), ("</seed:think>",), ThinkingFormat("<seed:think>", "</seed:think>")),
    Named(("granite",), (_GRANITE_3_2.opener,), _GRANITE_3_2),
    Named(("granite",), ("<response></response>",), _GRANITE_3_3),
    Named(
        ("deepseek_r1", "deepseek_v3", "glm45", "kimi_k2", "nemotron_v3", "olmo3", "qwen3"),
        ("<think>", "</think>"),
        _THINK,
    ),
    Named(("none",), (), ThinkingFormat()),
)


@dataclass(frozen=True)
class ParserConfig:
    """Names that override what a template shows."""

    tool_call_parser: str | None = None
    reasoning_parser: str | None = None

    def __post_init__(self) -> None:
        _check_name("tool_call_parser", self.tool_call_parser, CALL_FORMATS)
        _check_name("reasoning_parser", self.reasoning_parser, THINKING_FORMATS)


def _check_name(option: str, name: str | None, table: tuple[Named[Format], ...]) -> None:
    if name is not None:
        check_choice(option, name, sorted({known for named in table for known in named.names}))
