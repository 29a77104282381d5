"""Fields that OpenAI's routes have in common, with vLLM's additions."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, Field

from warmline.errors import InputError
from warmline.inputs.chat_template import content_text
from warmline.sampling_params import SamplingParams, StructuredOutputsParams
from warmline.server.served import MAX_SEQUENCES, Usage
from warmline.server.wire import Body, Json

DONE = "data: [DONE]\n\n"

# Both APIs allow 0, which leaves only the likeliest token.
TopP = Annotated[float, AfterValidator(lambda share: share or 1e-12)]


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class OutputFormat(Body):
    """`response_format`, or its like in the other APIs, which put `schema` at the top."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: Json = Field(default_factory=dict)
    top_schema: Json | None = Field(None, alias="schema")

    def structured_outputs(self) -> StructuredOutputsParams | None:
        if self.type != "json_schema":
            return StructuredOutputsParams(json_object=True) if self.type == "json_object" else None
        schema = self.json_schema.get("schema", self.top_schema)
        if schema is None:
            raise InputError("a json_schema format needs a schema")
        return StructuredOutputsParams(json=schema)


class Sampled(Body):
    unsupported: ClassVar = {
        "best_of": (1,),
        "use_beam_search": (False,),
        "include_stop_str_in_output": (False,),
        "bad_words": ([],),
        **dict.fromkeys(("allowed_token_ids", "truncate_prompt_tokens", "prompt_logprobs"), ()),
        **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
    }

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    cache_salt: str | None = None
    response_format: OutputFormat | None = None
    structured_outputs: Json | None = None
    n: int = Field(1, ge=1, le=MAX_SEQUENCES)
    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_p: TopP | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    repetition_penalty: float | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: dict[int, float] | None = None
    skip_special_tokens: bool = True

    def sampling_params(self, **overrides: Any) -> SamplingParams:
        shared = Sampled.model_fields.keys() & SamplingParams.__dataclass_fields__.keys()
        settings: Json = {name: getattr(self, name) for name in shared}
        settings["stop"] = self.stop or None
        if self.response_format and (formatted := self.response_format.structured_outputs()):
            if self.structured_outputs:
                raise InputError("give response_format or structured_outputs, not both")
            settings["structured_outputs"] = formatted
        return SamplingParams(**settings | overrides)

    def usage_in_chunk(self, usage: Usage) -> Json:
        if self.stream_options.continuous_usage_stats:
            return {"usage": usage_body(usage)}
        return {"usage": None} if self.stream_options.include_usage else {}


def usage_body(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }


def read_tool_choice(choice: str | Json) -> Json:
    """As keywords of `Chat`. Names are nested in chat completions, and flat in responses."""

    def name_of(tool: Any) -> str:
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise InputError("tool_choice must name a function")
        return qualified(function.get("namespace"), function["name"])

    if isinstance(choice, str):
        mode, names = choice, None
    elif choice.get("type") != "allowed_tools":
        mode, names = "required", [name_of(choice)]
    else:
        allowed = choice.get("allowed_tools", choice)
        if not isinstance(allowed, dict) or not isinstance(allowed.get("tools"), list):
            raise InputError("tool_choice must list the allowed tools")
        mode, names = allowed.get("mode", "auto"), [*map(name_of, allowed["tools"])]
    if mode not in ("auto", "none", "required"):
        raise InputError(
            f"tool_choice must be auto, none, required or a function, not {mode!r:.80}"
        )
    return {"tool_choice": mode, "allowed_tools": names}


def spoken_text(content: str | list[Json]) -> str:
    """An earlier refusal is something that the assistant said, like any other text."""
    if isinstance(content, str):
        return content
    return content_text(
        [{"text": p.get("refusal")} if p.get("type") == "refusal" else p for p in content]
    )


def qualified(namespace: object, name: str) -> str:
    """What the model calls a function that is inside a namespace."""
    return f"{namespace}.{name}" if namespace else name


def reasoning_variables(effort: object) -> Json:
    """For the chat template."""
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
