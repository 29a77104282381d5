"""The multi-token prediction (MTP) layer that a GGUF may hold after the model's own."""

import re
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from warmline.errors import LoadError
from warmline.models.family import Config
from warmline.weights.sources.gguf.architecture import Table
from warmline.weights.sources.gguf.file import FLOAT32, GGUFTensor
from warmline.weights.sources.gguf.placement import address

_OLLAMA_EXPERT = re.compile(r"mtp\.layers\.0\.mlp\.experts\.(\d+)\.(\w+)_proj\.weight")


def mtp_layer(
    tensors: Mapping[str, GGUFTensor], table: Table, config: Config
) -> dict[str, GGUFTensor]:
    """Its tensors, as llama.cpp's converter stores them."""
    prefix = f"blk.{config.size('num_hidden_layers')}."
    found = {name: tensor for name, tensor in tensors.items() if name.startswith(prefix)}
    return found or _from_ollamas(tensors, table, config, prefix)


def by_original_names(
    layer: Mapping[str, GGUFTensor], table: Table, config: Config
) -> dict[str, GGUFTensor]:
    """Enough to tell the head's layout: a stack of experts is listed as the first of them."""
    keys = (key if key.startswith("mtp.") else f"mtp.layers.0.{key}" for key in table)
    names = (key.replace("*", "0") + role for key in keys for role in (".weight", ".bias"))
    return {
        name: layer[parts[0]]
        for name in names
        if (at := address(table, config, name))
        for parts in at.choices
        if parts[0] in layer
    }


def _from_ollamas(
    tensors: Mapping[str, GGUFTensor], table: Table, config: Config, prefix: str
) -> dict[str, GGUFTensor]:
    """Ollama keeps Qwen3.5's under `mtp.`, with no 1 added to its norms and no experts stacked."""
    layer, stacks = {}, defaultdict[str, dict[int, GGUFTensor]](dict)
    for name, tensor in tensors.items():
        if expert := _OLLAMA_EXPERT.fullmatch(name):
            stacks[f"{prefix}ffn_{expert[2]}_exps.weight"][int(expert[1])] = tensor
        elif name.startswith("mtp."):
            at = address(table, config, name)
            usual = at.choices[0][0] if at else name.replace("mtp.layers.0.", prefix)
            layer[usual] = GGUFTensor(usual, tensor.format, tensor.blocks)
            if "norm" in name:
                values = (tensor.read() + np.float32(1))[..., None]
                layer[usual] = GGUFTensor(usual, FLOAT32, values.view(np.uint8))
    for name, experts in stacks.items():
        if len({(expert.format, expert.shape) for expert in experts.values()}) > 1:
            raise LoadError("the experts of its MTP layer differ in type or shape")
        blocks = np.stack([experts[index].blocks for index in sorted(experts)])
        layer[name] = GGUFTensor(name, experts[min(experts)].format, blocks)
    return layer
