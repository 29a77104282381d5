"""Cuts an adapter's tensors for a fused matrix, such as MLA's kv_b_proj, into its parts'."""

import numpy as np

from warmline.errors import LoadError
from warmline.lora.patch import Array
from warmline.program.ops import Module


def unfuse(key: str, role: str, values: Array, module: Module) -> tuple[str, Array]:
    """The role and the values that `module`, one of the parts, takes from this tensor."""
    fused = module.weight.fused_in
    assert fused
    if fused.transposed and role not in ("down", "up"):
        raise LoadError(
            f"{key:.200}: attention absorbs this matrix, so it takes a plain LoRA, but no DoRA "
            "and no new weights; merge the adapter instead"
        )
    if role != "down":  # all the others have an entry for each row
        if values.shape[:1] != (fused.rows.of,):
            raise LoadError(
                f"{key:.200} has shape {list(values.shape)}, where this model implies "
                f"{fused.rows.of} rows; is it for another base model?"
            )
        values = values[np.concatenate([*fused.rows.runs])]
    if fused.transposed:  # (B A)' = A' B'
        return ("up" if role == "down" else "down"), values.T
    return role, values
