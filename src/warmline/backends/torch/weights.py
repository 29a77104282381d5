"""A network's weights, as tensors on a device."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from warmline.errors import LoadError
from warmline.lora.patch import row_runs
from warmline.program.ops import Experts, Module, Norm, Vector
from warmline.system.progress import track
from warmline.weights.network import Network


class Weight(NamedTuple):
    """A matrix is [expert][output][input], with one expert unless it is a mixture's."""

    values: Tensor
    scales: Tensor | None = None  # for int8: one per output channel
    bias: Tensor | None = None


def _key(module: Module, network: Network) -> object:
    """The same for modules that are tied."""
    stored = network.checkpoint.stored_name(module.weight)
    return stored, module.weight.part, network.precision[module.name]


def weight_bytes(network: Network) -> int:
    distinct = {_key(module, network): module for module in network.modules}.values()
    element = {m.name: np.dtype(network.precision[m.name]).itemsize for m in distinct}
    return sum(
        len(m.weights) * m.weight.shape[0] * (math.prod(m.weight.shape[1:]) * element[m.name] + 8)
        for m in distinct
    )


def load_weights(network: Network, device: torch.device) -> dict[str, Weight]:
    loaded: dict[object, Weight] = {}
    weights, read = {}, network.checkpoint.read
    for module in track(network.modules, "Loading"):
        key = _key(module, network)
        if isinstance(module, Norm | Vector):
            loaded[key] = Weight(torch.tensor(read(module.weight), device=device).ravel())
        elif key not in loaded:
            loaded[key] = _matrix(module, network, device)
        biases = np.array([*map(read, module.biases)])
        bias = torch.tensor(biases, device=device) if module.bias else None
        bias = bias if bias is None or isinstance(module, Experts) else bias[0]
        weights[module.name] = loaded[key]._replace(bias=bias)
    return weights


def _matrix(module: Module, network: Network, device: torch.device) -> Weight:
    dtype = getattr(torch, network.precision[module.name])
    values = torch.empty((len(module.weights), *module.weight.shape), dtype=dtype, device=device)
    scales = torch.empty(values.shape[:2], device=device) if dtype == torch.int8 else None
    for index, tensor in enumerate(module.weights):
        for run in row_runs(module):
            rows = torch.tensor(network.checkpoint.read(tensor, run), device=device)
            if scales is not None:
                scales[index, run] = rows.abs().amax(1).clamp(min=1e-30) / 127
                rows = (rows / scales[index, run, None]).round()
            elif rows.abs().max() > torch.finfo(dtype).max:
                raise LoadError(
                    f"{module.name} has weights too large for float16; add it to keep_in_fp32"
                )
            values[index, run] = rows
    return Weight(values, scales)
