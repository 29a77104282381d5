"""Fields that every API reads here, because clients of llama.cpp, vLLM and Ollama send them."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from warmline.errors import InputError
from warmline.inputs.grammar import SchemaHint
from warmline.sampling_params import SamplingParams, StructuredOutputsParams
from warmline.server.wire import Body, Json

UNCAPPED = (-1, -2)  # as token caps: until the model stops, and until the context is full
RANDOM_SEED = -1

# Claude Code puts this in the system prompt. It changes each time, and would defeat the cache.
_BILLING_HEADER = re.compile(r"^x-anthropic-billing-header.*\n?", re.MULTILINE)

# The APIs allow 0, which leaves only the likeliest token.
TopP = Annotated[float, AfterValidator(lambda share: share or 1e-12)]


class OutputFormat(Body):
    """`response_format`, or its like in the other APIs, which put `schema` at the top."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: Json = Field(default_factory=dict)
    top_schema: Json | None = Field(None, alias="schema")
    strict: bool | None = None

    def structured_outputs(self) -> StructuredOutputsParams | None:
        schema = self.json_schema.get("schema", self.top_schema)
        if self.type == "text":
            return None
        if self.type == "json_object" and not schema:
            return StructuredOutputsParams(json_object=True)
        if schema is None:
            raise InputError("a json_schema format needs a schema")
        is_hint = self.json_schema.get("strict", self.strict) is False
        return SchemaHint(json=schema) if is_hint else StructuredOutputsParams(json=schema)


class SamplingFields(Body):
    temperature: float | None = None
    top_p: TopP | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    structured_outputs: Json | None = None
    # llama.cpp's.
    n_predict: int | None = None
    repeat_penalty: float | None = None
    grammar: str = ""
    json_schema: Json | None = None

    def settings(self, cap: int | None, format: OutputFormat | None, **more: Any) -> SamplingParams:
        """`cap` and `format` come from the API's own fields, and `more` are further settings."""
        constraints = {
            "a response format": format and format.structured_outputs(),
            "structured_outputs": self.structured_outputs,
            "grammar": self.grammar and {"grammar": self.grammar},
            "json_schema": self.json_schema is not None and {"json": self.json_schema},
        }
        given: Json = {name: constraint for name, constraint in constraints.items() if constraint}
        if len(given) > 1:
            raise InputError("give {} or {}, not both".format(*given))
        cap = cap if self.n_predict is None else self.n_predict
        penalties = (self.repetition_penalty, self.repeat_penalty)
        return SamplingParams(
            **self.model_dump(include={"temperature", "top_p", "top_k", "min_p"}),
            max_tokens=2**31 if cap in UNCAPPED else cap,  # None would take the model's own cap
            seed=None if self.seed == RANDOM_SEED else self.seed,
            repetition_penalty=next((each for each in penalties if each is not None), None),
            structured_outputs=next(iter(given.values()), None),
            **more,
        )


class ChatOptions(Body):
    chat_template_kwargs: Json = Field(default_factory=dict)
    enable_thinking: bool | None = None
    cache_salt: str | None = None
    max_tool_calls: int | None = None
    truncation: Literal["auto", "disabled"] = "disabled"
    thinking_token_budget: int | None = None  # vLLM's

    def chat_options(
        self, effort: str | None, thinks: bool | None = None, budget: int | None = None
    ) -> Json:
        """As keywords of `Chat`. The arguments come from the API's own fields on reasoning."""
        variables: Json = {"reasoning_effort": effort} if effort else {}
        for choice in (effort != "none" if effort else None, thinks, self.enable_thinking):
            if choice is not None:
                variables["enable_thinking"] = choice
        return {
            "variables": variables | self.chat_template_kwargs,
            "cache_salt": self.cache_salt,
            "truncate": self.truncation == "auto",
            "max_tool_calls": self.max_tool_calls,
            "thinking_budget": self.thinking_token_budget if budget is None else budget,
        }


def without_billing_header(messages: list[Json]) -> list[Json]:
    """On every API, since proxies pass it on in translation."""
    kept = []
    for message in messages:
        if message["role"] in ("system", "developer") and message["content"]:
            message = message | {"content": _BILLING_HEADER.sub("", message["content"])}
            if not message["content"]:
                continue
        kept.append(message)
    return kept
