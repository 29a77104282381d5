"""llama.cpp's /infill, which editors call for the code at the cursor."""

import re
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from functools import partial, reduce
from operator import getitem
from typing import ClassVar

from fastapi import APIRouter, Request, Response
from pydantic import Field

from warmline.engine.request import RequestOptions
from warmline.inputs.fim import FimFormat, SourceFile
from warmline.outputs import RequestOutput
from warmline.server.openai.fields import Sampled
from warmline.server.served import Served, TextServer, Usage, prepare
from warmline.server.wire import Body, EventStream, Json, json_response

router = APIRouter()


class ExtraFile(Body):
    filename: str = "file"
    text: str


class InfillBody(Sampled):
    unsupported: ClassVar = Sampled.unsupported | {"n": (1,), "n_cmpl": (1,), "n_probs": (0,)}

    input_prefix: str = ""
    input_suffix: str = ""
    input_extra: list[ExtraFile] = Field(default_factory=list)
    prompt: str = ""  # continues the prefix
    n_indent: int = Field(0, ge=0, le=2**16)  # a later line that is indented less ends the reply
    t_max_predict_ms: int = 0  # after its first token; then it ends with its line
    response_fields: list[str] = Field(default_factory=list)  # paths such as timings/prompt_n


@router.post("/infill")
async def infill(body: InfillBody, served: TextServer, request: Request) -> Response:
    run = await prepare(request, partial(_Infill, served, body))
    if body.stream:
        return EventStream(run.chunks())
    *pieces, last = [chunk async for chunk in run.chunks()]
    whole = last | {"content": "".join(piece["content"] for piece in pieces)}
    return json_response(_picked(whole, body.response_fields) if body.response_fields else whole)


class _Infill:
    def __init__(self, served: Served, body: InfillBody) -> None:
        self._served, self._body, self._model = served, body, served.model
        loaded = served.loaded
        fim = FimFormat(loaded.tokenizer, loaded.check_length)
        files = [SourceFile(file.filename, file.text) for file in body.input_extra]
        prompt = fim.prompt(body.input_prefix + body.prompt, body.input_suffix, files)
        stop_tokens = [*(body.stop_token_ids or ()), *fim.stop_tokens]
        params = body.sampling_params(body.max_tokens, stop_token_ids=stop_tokens)
        # Always streamed from the engine, since the limits on lines are checked here.
        options = RequestOptions(is_streamed=True, cache_salt=body.cache_salt)
        self._requests = loaded.requests([prompt], params, self._model.adapter, options)

    async def chunks(self) -> AsyncGenerator[Json, None]:
        usage, text, end = Usage(), "", None
        async with aclosing(self._served.run(self._requests, usage)) as outputs:
            async for output in outputs:
                sent, text = len(text), text + output.outputs[0].text
                end = self._early_end(text, sent, output)
                yield {"content": text[sent:end], "stop": False}
                if end is not None:
                    break
        yield self._last_chunk(output, usage, is_cut=end is not None)

    def _early_end(self, text: str, sent: int, output: RequestOutput) -> int | None:
        body, ends = self._body, []
        if body.n_indent:
            dedent = re.compile(rf"\n[ \t]{{0,{body.n_indent - 1}}}(?=\S)")
            if found := dedent.search(text, max(0, text.rfind("\n", 0, sent))):
                ends.append(found.end())
        if 0 < body.t_max_predict_ms < _milliseconds(output)[1] and "\n" in text[sent:]:
            ends.append(text.index("\n", sent) + 1)
        return min(ends, default=None)

    def _last_chunk(self, output: RequestOutput, usage: Usage, is_cut: bool) -> Json:
        reply = output.outputs[0]
        word = reply.stop_reason if isinstance(reply.stop_reason, str) and not is_cut else ""
        is_limited = is_cut or reply.finish_reason == "length"
        counts = (usage.prompt_tokens - usage.cached_tokens, usage.completion_tokens)
        timings: Json = {"cache_n": usage.cached_tokens}
        for phase, count, ms in zip(
            ("prompt", "predicted"), counts, _milliseconds(output), strict=True
        ):
            timings[f"{phase}_n"], timings[f"{phase}_ms"] = count, ms
            timings[f"{phase}_per_token_ms"] = ms / count if count else 0
            timings[f"{phase}_per_second"] = 1000 * count / ms if ms else 0
        return {
            "content": "",
            "stop": True,
            "model": self._model.name,
            "stop_type": "limit" if is_limited else "word" if word else "eos",
            "stopping_word": word,
            "truncated": False,
            "tokens_evaluated": usage.prompt_tokens,
            "tokens_predicted": usage.completion_tokens,
            "tokens_cached": usage.cached_tokens,
            "timings": timings,
        }


def _milliseconds(output: RequestOutput) -> tuple[float, float]:
    """Up to the first token, and since."""
    now, times = time.monotonic(), output.metrics
    first = times.first_token_time or now
    return 1000 * (first - times.arrival_time), 1000 * (now - first)


def _picked(whole: Json, paths: list[str]) -> Json:
    picked = {}
    for path in paths:
        with suppress(KeyError, TypeError):  # as in llama.cpp, a path to nothing is left out
            picked[path] = reduce(getitem, path.split("/"), whole)
    return picked
