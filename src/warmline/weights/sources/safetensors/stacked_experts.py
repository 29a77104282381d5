"""Lists each expert of a stacked tensor as a module of its own: `experts.N.up_proj.weight`."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from warmline.weights.sources.safetensors.files import NUMPY_TYPES, FileTensor

MAX_EXPERTS = 4096

# A stack's name within its mixture, and the projections that share each expert's rows.
_STACKS = {
    "experts.gate_up_proj": ("gate_proj", "up_proj"),
    "experts.up_proj": ("up_proj",),
    "experts.down_proj": ("down_proj",),
    "input_linear.weight": ("gate_proj", "up_proj"),  # Granite
    "output_linear.weight": ("down_proj",),
}
# What may follow that name: the name that it gets in each expert, and the stack's dimensions.
_SUFFIXES = {
    "": ("weight", 3),
    "_bias": ("bias", 2),
    "_blocks": ("weight_packed", 4),  # MXFP4
    "_scales": ("weight_scale", 3),
}
_NAME = re.compile(rf"(.+)\.({'|'.join(map(re.escape, _STACKS))})({'|'.join(_SUFFIXES)})")


def unstack_experts(tensors: Mapping[str, FileTensor]) -> dict[str, FileTensor]:
    return {view.name: view for tensor in tensors.values() for view in _views(tensor, tensors)}


def _views(stack: FileTensor, tensors: Mapping[str, FileTensor]) -> Iterator[FileTensor]:
    found = _NAME.fullmatch(stack.name)
    if not (found and _is_stack(stack, dimensions=_SUFFIXES[found[3]][1])):
        yield stack
        return
    mixture, projections, (role, _) = found[1], _STACKS[found[2]], _SUFFIXES[found[3]]
    # Only gpt-oss's experts have biases. It interleaves gate and up rows, where others put one
    # after the other, and it stores float weights as (inputs, outputs).
    is_gpt_oss = f"{mixture}.experts.gate_up_proj_bias" in tensors
    is_transposed, whole = is_gpt_oss and role == "weight", stack.shape[1:]
    if role == "weight_packed":
        whole = (whole[0], whole[1] * whole[2])
    rows, *columns = whole[::-1] if is_transposed else whole
    if rows % len(projections):
        raise stack.refuse(f"has {rows} rows per expert, which gate and up can't share equally")
    rows //= len(projections)
    expert_bytes = math.prod(whole) * np.dtype(NUMPY_TYPES[stack.dtype]).itemsize
    for expert in range(stack.shape[0]):
        for index, projection in enumerate(projections):
            yield replace(
                stack,
                name=f"{mixture}.experts.{expert}.{projection}.{role}",
                shape=(rows, *columns),
                offset=stack.offset + expert * expert_bytes,
                whole_shape=whole,
                is_transposed=is_transposed,
                rows=(index, len(projections)) if is_gpt_oss else (index * rows, 1),
            )


def _is_stack(tensor: FileTensor, dimensions: int) -> bool:
    """Granite's shared expert has a stack's name, but one dimension fewer."""
    shape = tensor.shape
    is_sound = all(shape) and tensor.dtype in NUMPY_TYPES
    return is_sound and len(shape) == dimensions and shape[0] <= MAX_EXPERTS
