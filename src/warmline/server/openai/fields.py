"""Fields that OpenAI's routes have in common, with vLLM's additions."""

from typing import Any, ClassVar

from pydantic import Field

from warmline.errors import InputError
from warmline.inputs.chat_template import content_text
from warmline.inputs.tokenizer import Tokenizer
from warmline.outputs import CompletionOutput
from warmline.sampling_params import SamplingParams
from warmline.server.conventions import OutputFormat, SamplingFields
from warmline.server.served import MAX_SEQUENCES, Usage
from warmline.server.wire import Body, Json

DONE = "data: [DONE]\n\n"


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class Sampled(SamplingFields):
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
    n: int = Field(1, ge=1, le=MAX_SEQUENCES)
    max_tokens: int | None = None
    min_tokens: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: dict[int, float] | None = None
    skip_special_tokens: bool = True

    def sampling_params(self, cap: int | None, **overrides: Any) -> SamplingParams:
        own = Sampled.model_fields.keys() - SamplingFields.model_fields.keys() - {"max_tokens"}
        settings = self.model_dump(include=own & SamplingParams.__dataclass_fields__.keys())
        settings["stop"] = self.stop or None
        return self.settings(cap, self.response_format, **settings | overrides)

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


def token_logprobs(output: CompletionOutput, tokenizer: Tokenizer, top: int) -> list[Json]:
    """Each token's, with the `top` likeliest in its place."""
    rows, token_bytes = [], tokenizer.token_bytes
    for token, row in zip(output.token_ids, output.logprobs or (), strict=True):
        entries = {
            id: {"token": e.decoded_token, "logprob": e.logprob, "bytes": list(token_bytes(id))}
            for id, e in row.items()
        }
        likeliest = sorted(row, key=lambda id: row[id].rank)[:top]
        rows.append(entries[token] | {"top_logprobs": [entries[id] for id in likeliest]})
    return rows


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


def function_call(id: str, name: object, arguments: object) -> Json:
    """As messages hold it."""
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
