"""A model's own replies, with its hidden states over them."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from warmline.engine.request import RequestOptions
from warmline.models.family import Config
from warmline.outputs import RequestOutput
from warmline.program.ops import Value
from warmline.program.program import Program
from warmline.runtime.loaded_model import LoadedModel
from warmline.runtime.options import Options
from warmline.sampling_params import SamplingParams
from warmline.spec_decode.heads.eagle3 import layers_read
from warmline.spec_decode.heads.head import HIDDEN
from warmline.system.progress import track

_IN_PROCESS: dict[str, Any] = {
    "speculative_model": "none",
    "device": "cpu",
    "tensor_parallel_size": 1,
    "distributed_executor_backend": "mp",
    "disk_cache_bytes": 0,
}


@dataclass(frozen=True)
class Sample:
    tokens: Tensor
    prompt_length: int
    hidden: Tensor  # what the model's head reads, a row per token
    layers: Tensor  # the inputs that EAGLE-3 reads, side by side


def layer_ids(program: Program) -> list[int]:
    """The layers that EAGLE-3 usually reads, clamped for a model of few layers."""
    count = len(program.layer_inputs) - 1
    return [min(2, count - 1), count // 2, max(count - 3, 0)]


def with_hidden_states(
    model: str | Path, options: Options, replies: Sequence[RequestOutput]
) -> list[Sample]:
    def keeps(program: Program) -> dict[str, Value]:
        config = Config({"eagle_aux_hidden_state_layer_ids": layer_ids(program)})
        return {HIDDEN: program.hidden} | layers_read(config, program)

    samples = []
    with closing(LoadedModel(model, replace(options, **_IN_PROCESS), keeps=keeps)) as loaded:
        wanted = RequestOptions(hidden_states=tuple(keeps(loaded.plan.program)))
        for reply in track(replies, "Collecting hidden states"):
            tokens = reply.prompt_token_ids + reply.outputs[0].token_ids
            request = loaded.request(tokens, SamplingParams(max_tokens=0), wanted)
            list(loaded.run([request]))
            hidden, *layers = (
                torch.from_numpy(states.astype(np.float32)).bfloat16()
                for states in request.hidden_states.values()
            )
            prompt_length = len(reply.prompt_token_ids)
            samples.append(
                Sample(torch.tensor(tokens), prompt_length, hidden, torch.cat(layers, -1))
            )
    return samples
