"""Cuts the LoRA that peft's `target_parameters` puts on a stack of experts into each expert's.

transformers holds a layer's experts as two 3-D parameters, `gate_up_proj` and `down_proj`. peft
wraps their module once for each that is targeted, so a tensor's name does not say whose it is: the
last parameter's is `experts.lora_A`, and the one before has `experts.base_layer.lora_A`.
A is [expert][rank][input], and B is [output][rank][expert].
"""

from collections.abc import Iterator, Sequence

from warmline.errors import LoadError
from warmline.lora.patch import Array
from warmline.lora.peft_config import PeftConfig
from warmline.program.ops import Experts


def unstack(
    key: str, values: Array, projections: Sequence[Experts], config: PeftConfig
) -> Iterator[tuple[str, Array, str]]:
    """Yields an expert's module, its part of `values`, and the name of the stacked parameter.

    `projections` are the mixture's, in order: the gate if it has one, up, and down.
    """
    wrapped, _, matrix = key.partition(".lora_")
    mixture, depth = wrapped.replace(".base_layer", ""), wrapped.count(".base_layer")
    *first, down = projections
    stacks = {"gate_up_proj" if first[1:] else "up_proj": first, "down_proj": [down]}
    targeted = [stack for stack in stacks if config.targets_parameter(f"{mixture}.{stack}")]
    if depth >= len(targeted):
        raise LoadError(f"target_parameters names too few of {', '.join(stacks)} for {key:.200}")
    stack = targeted[-1 - depth]
    modules, parameter = stacks[stack], f"{mixture}.{stack}"
    count, (rows, inputs), rank = down.count, modules[0].weight.shape, config.rank(parameter)

    is_a = matrix.startswith("A")
    expected = (count * rank, inputs) if is_a else (len(modules) * rows, rank * count)
    if values.shape != expected:
        raise LoadError(
            f"{key:.200} has shape {list(values.shape)}, where this model's {stack} implies "
            f"{list(expected)}; is it for another base model?"
        )
    for place, module in enumerate(modules):
        if is_a:
            each = values.reshape(count, rank, inputs)
        else:
            # Only gpt-oss's experts have biases, and it interleaves their gate and up rows.
            own = values[place :: len(modules)] if module.bias else values[place * rows :][:rows]
            each = own.reshape(rows, rank, count).transpose(2, 0, 1)
        for index, part in enumerate(each):
            yield module.name.replace("*", str(index)), part, parameter
