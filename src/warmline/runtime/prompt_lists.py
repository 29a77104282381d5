"""Many prompts in one call: a request for each, and their outputs in order."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from numbers import Integral
from typing import Any

import numpy as np

from warmline.engine.request import Request
from warmline.errors import EngineError, InputError
from warmline.outputs import RequestOutput
from warmline.sampling_params import SamplingParams

Params = SamplingParams | Sequence[SamplingParams | None] | None
Names = str | Sequence[str | None] | None  # of adapters


def for_each(
    batch: Sequence[Any], params: Params, adapter: Names, make: Callable[[Any, Any, Any], Request]
) -> list[Request]:
    """Makes every request first, so that a bad one is refused before any has run."""
    columns = [one_each(params, batch, "sampling_params"), one_each(adapter, batch, "adapters")]
    requests = []
    for index, arguments in enumerate(zip(batch, *columns, strict=True)):
        try:
            requests.append(make(*arguments))
        except InputError as error:
            if len(batch) > 1:
                error.args = (f"prompt {index}: {error}",)
            raise
    return requests


def one_each(given: object, batch: Sequence[Any], name: str) -> Sequence[Any]:
    each = given if isinstance(given, list | tuple) else [given] * len(batch)
    if len(each) != len(batch):
        raise InputError(f"there are {len(batch)} prompts but {len(each)} {name}")
    return each


def as_batch(prompts: Any) -> list[Any]:
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    batch = prompts.tolist() if isinstance(prompts, np.ndarray) else list(prompts)
    return [batch] if batch and isinstance(batch[0], Integral) else batch


def token_ids(prompt: Any) -> list[int] | None:
    """None unless it is a sequence of integers."""
    if not isinstance(prompt, bytes | Mapping):
        with suppress(TypeError):
            return [*map(operator.index, prompt)]
    return None


@contextmanager
def gathering(requests: list[Request]) -> Iterator[dict[str, Any]]:
    """Yields a dict to fill by request id. An error carries the finished ones as `outputs`."""
    by_id = dict.fromkeys(request.id for request in requests)
    try:
        yield by_id
    except (InputError, EngineError) as error:
        error.outputs = list(by_id.values())
        raise


def in_order(requests: list[Request], outputs: Iterable[RequestOutput]) -> list[RequestOutput]:
    with gathering(requests) as by_id:
        by_id.update((output.request_id, output) for output in outputs)
    return list(by_id.values())
