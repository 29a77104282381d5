"""A model's own replies, with its hidden states over them."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from warmline.backends.native.backend import NativeBackend
from warmline.engine.step import Entry, Step
from warmline.errors import InputError
from warmline.models.family import Config
from warmline.outputs import RequestOutput
from warmline.program.ops import Value
from warmline.program.program import Program
from warmline.runtime.loader import ModelPlan
from warmline.runtime.options import Options
from warmline.runtime.startup import load_backend
from warmline.spec_decode.heads.eagle3 import layers_read
from warmline.spec_decode.heads.head import HIDDEN
from warmline.system.progress import track

_HERE: dict[str, Any] = {
    "speculative_model": "none",
    "device": "cpu",
    "tensor_parallel_size": 1,
    "distributed_executor_backend": "mp",
}


@dataclass(frozen=True)
class Sample:
    tokens: Tensor
    prompt_length: int
    hidden: Tensor  # what the model's head reads, a row a token
    layers: Tensor  # the inputs that EAGLE-3 reads, side by side


def layer_ids(program: Program) -> list[int]:
    """EAGLE-3's usual ones, kept within a model of few layers."""
    count = len(program.layer_inputs) - 1
    return [min(2, count - 1), count // 2, max(count - 3, 0)]


def with_hidden_states(
    model: str | Path, options: Options, replies: Sequence[RequestOutput]
) -> list[Sample]:
    def keeps(program: Program) -> dict[str, Value]:
        config = Config({"eagle_aux_hidden_state_layer_ids": layer_ids(program)})
        return {HIDDEN: program.hidden} | layers_read(config, program)

    plan = ModelPlan(model, replace(options, **_HERE), keeps)
    backend, rows, samples = load_backend(plan), options.max_num_batched_tokens, []
    if not isinstance(backend, NativeBackend):
        raise InputError("hidden states are read from the native backend; unset WARMLINE_BACKEND")
    for reply in track(replies, "Reading hidden states"):
        tokens = array("i", reply.prompt_token_ids + reply.outputs[0].token_ids)
        blocks, passing = plan.tables(len(tokens))
        for start in range(0, len(tokens), rows):
            backend.submit(
                Step.of(
                    [
                        Entry(
                            tokens,
                            blocks,
                            start,
                            min(start + rows, len(tokens)),
                            passing_blocks=passing,
                        )
                    ]
                )
            )
            backend.result()
        hidden, *layers = (
            torch.from_numpy(backend.read_store(store, blocks).astype(np.float32))[: len(tokens)]
            for store in keeps(plan.program)
        )
        features = hidden.bfloat16(), torch.cat(layers, -1).bfloat16()
        samples.append(Sample(torch.tensor(tokens), len(reply.prompt_token_ids), *features))
    return samples
