"""Reads a LoRA adapter that llama.cpp's convert_lora_to_gguf.py wrote, as peft would have saved it.

The converter has rearranged each update B A as it does the base weights: B's rows, and A's columns.
"""

import re
from pathlib import Path
from typing import Any

import numpy as np

from warmline.errors import LoadError
from warmline.lora.patch import Array
from warmline.models.family import Config
from warmline.program.ops import Embed, Norm, Tensor
from warmline.program.program import Program
from warmline.weights.sources.gguf.file import GGUFFile
from warmline.weights.sources.gguf.placement import Address, address
from warmline.weights.sources.gguf.source import read_architecture


def read_gguf_adapter(
    path: Path, program: Program, config: Config
) -> tuple[dict[str, Any], dict[str, Array]]:
    """The fields of its adapter_config.json, and its tensors. The rest are the base model's."""
    file = GGUFFile(path)
    _, architecture = read_architecture(file, "adapter")
    alpha, config = _alpha(file), _with_head_size(config)
    stored = {name: file.read(tensor) for name, tensor in file.tensors.items()}
    tensors: dict[str, Array] = {}
    ranks: dict[str, int] = {}
    used: set[str] = set()
    for module, weight in ((m, weight) for m in program.modules for weight in m.weights):
        name = weight.name.replace("language_model.", "").removesuffix(".weight")
        if (at := address(architecture.tensors, config, f"{name}.weight")) is None:
            continue
        if isinstance(module, Norm) and (norm := at.choices[0][0]) in stored:
            tensors[f"{name}.weight"] = stored[norm] - np.float32(weight.plus)
            used.add(norm)
        for names in at.choices:
            keys = [f"{part}.lora_{half}" for part in names for half in "ab"]
            if not all(key in stored for key in keys):
                continue
            used.update(keys)
            halves = [stored[key] for key in keys]
            if isinstance(module, Embed):
                down, up, roles = halves[0].T, halves[1], ("embedding_A", "embedding_B")
            else:
                (down, up), roles = _undone(halves, at, weight, config), ("A.weight", "B.weight")
            ranks[name] = len(down)
            # An alpha of 0 stands for a scaling of 1.
            tensors[f"{name}.lora_{roles[0]}"] = down
            tensors[f"{name}.lora_{roles[1]}"] = up if alpha else up * len(down)
    if unused := stored.keys() - used:
        raise LoadError(f"{min(unused):.200} matches no module; is it for another base model?")
    rank = max(ranks.values(), default=1)
    others = {re.escape(name): own for name, own in ranks.items() if own != rank}
    return {
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": alpha or 1,
        "rank_pattern": others,
    }, tensors


def _alpha(file: GGUFFile) -> Any:
    if (kind := file.metadata.get("adapter.type")) != "lora":
        raise LoadError(f"its adapter.type is {kind!r:.80}; only lora is supported")
    if file.metadata.get("adapter.alora.invocation_tokens"):
        raise LoadError("it is an activated LoRA (aLoRA), which is not supported")
    return file.metadata.get("adapter.lora.alpha", 0)


def _with_head_size(config: Config) -> Config:
    """A config.json may leave it out, and row orders go by it."""
    if config.get("head_dim") or not config.get("num_attention_heads"):
        return config
    size = config.size("hidden_size") // config.size("num_attention_heads")
    return Config({**config.fields, "head_dim": size})


def _undone(
    halves: list[Array], at: Address, weight: Tensor, config: Config
) -> tuple[Array, Array]:
    """`halves` are A and B of each GGUF tensor that the weight was cut into, which share A."""
    try:
        halves = halves if at.expert is None else [half[at.expert] for half in halves]
        down, up = halves[0], np.concatenate(halves[1::2])
        if not all(np.array_equal(down, other) for other in halves[2::2]):
            raise ValueError
        if at.entry.values or (len(up), down.shape[1]) != weight.shape:
            raise ValueError
        up = up[at.entry.rows(config, len(up))] if at.entry.rows else up
        down = down[:, at.entry.columns(config, down.shape[1])] if at.entry.columns else down
    except (ValueError, IndexError) as error:
        raise LoadError(
            f"its update to {weight.name} does not fit the shape {list(weight.shape)}; "
            "is it for another base model?"
        ) from error
    return down, up
