"""PEFT's `trainable_token_indices`: new rows for a few tokens of an embedding or of the head."""

import numpy as np

from warmline.lora.patch import Array
from warmline.lora.peft_config import MAX_RANK
from warmline.program.ops import Embed, Module
from warmline.weights.checkpoint import Checkpoint


def replace_rows(
    module: Module, fields: dict[str, Array], ids: list[int], rows: Array, checkpoint: Checkpoint
) -> dict[str, Array]:
    """The fields of the module's `Patch`, once the tokens `ids` have these `rows`.

    Changing n rows is a LoRA of rank n: one matrix holds the differences, and the other, one-hot,
    says whose they are. So the adapter needs no copy of the whole table.
    """
    tensor = module.weight
    if fields or len(ids) > min(MAX_RANK, tensor.shape[1]):
        weight = np.array(fields["weight"] if "weight" in fields else checkpoint.read(tensor))
        weight[ids] = rows
        return fields | {"weight": weight}
    differences = rows - np.concatenate([checkpoint.read(tensor, slice(i, i + 1)) for i in ids])
    one_hot = np.zeros((tensor.shape[0], len(ids)), np.float32)
    one_hot[ids, range(len(ids))] = 1
    if isinstance(module, Embed):
        return {"down": one_hot, "up": differences.T}
    return {"down": differences, "up": one_hot}
