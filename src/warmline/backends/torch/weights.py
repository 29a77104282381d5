"""A network's weights, as tensors on a device."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from warmline.backends.torch.quantized import QuantizedMatrix
from warmline.backends.torch.stored_formats import block_bytes_on_device, code_table, split_fields
from warmline.errors import LoadError
from warmline.lora.patch import row_runs
from warmline.program.ops import Experts, Module, Norm, Vector
from warmline.system.progress import track
from warmline.weights.formats.format import WeightFormat
from warmline.weights.network import Network
from warmline.weights.precision import stored_format


class Weight(NamedTuple):
    """A matrix is [expert][output][input], with one expert unless it is a mixture's."""

    values: Tensor
    scales: Tensor | None = None  # for int8: one per output channel
    bias: Tensor | None = None
    quantized: QuantizedMatrix | None = None  # for a stored format; `values` is then its codes


def _key(module: Module, network: Network) -> object:
    """The same for modules that are tied."""
    stored = network.checkpoint.stored_name(module.weight)
    return stored, module.weight.part, network.precision[module.name]


def weight_bytes(network: Network) -> int:
    distinct = {_key(module, network): module for module in network.modules}.values()
    return sum(len(m.weights) * m.weight.shape[0] * _row_bytes(m, network) for m in distinct)


def _row_bytes(module: Module, network: Network) -> int:
    """With room for a bias, and for int8's scale."""
    inputs = math.prod(module.weight.shape[1:])
    if format := stored_format(module, network.precision, network.checkpoint):
        return inputs // format.block_inputs * block_bytes_on_device(format) + 8
    return inputs * np.dtype(network.precision[module.name]).itemsize + 8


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


def _quantized(
    module: Module, network: Network, format: WeightFormat, device: torch.device
) -> QuantizedMatrix:
    checkpoint, (outputs, inputs) = network.checkpoint, module.weight.shape
    one_row = torch.zeros((1, format.row_bytes(inputs)), dtype=torch.uint8, device=device)
    fields = split_fields(format, one_row).map(
        lambda field: field.new_empty((len(module.weights), outputs, field.shape[1]))
    )
    for index, tensor in enumerate(module.weights):
        for run in row_runs(module):
            rows = torch.tensor(checkpoint.read_blocks(tensor, run), device=device)
            for whole, part in zip(fields, split_fields(format, rows), strict=True):
                if whole is not None and part is not None:
                    whole[index, run] = part
    orders, order = [*map(checkpoint.input_order, module.weights)], None
    if any(own is not None for own in orders):
        listed = [np.arange(inputs) if own is None else own for own in orders]
        order = torch.tensor(np.array(listed, np.int32), device=device)
    return QuantizedMatrix(fields, code_table(format).to(device), order)


def _matrix(module: Module, network: Network, device: torch.device) -> Weight:
    if format := stored_format(module, network.precision, network.checkpoint):
        matrix = _quantized(module, network, format, device)
        return Weight(matrix.fields.codes, quantized=matrix)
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
