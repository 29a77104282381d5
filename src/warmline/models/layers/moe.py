"""Mixture-of-experts layers: a router, the routed experts, and a shared expert."""

from warmline.models.family import Config
from warmline.models.layers.decoder import Decoder
from warmline.program.ops import Routing, Value

# The names of an expert's gate, up and down projections. An ungated expert has no first.
Projections = tuple[str | None, str, str]
GATED: Projections = ("gate_proj", "up_proj", "down_proj")
NUMBERED: Projections = ("w1", "w3", "w2")
UNGATED: Projections = (None, "up_proj", "down_proj")


def router(
    decoder: Decoder,
    x: Value,
    name: str,
    routing: Routing,
    *,
    bias: bool = False,
    correction_bias: str | None = None,
) -> Value:
    """`name` is its linear's, and `correction_bias` the full name of that tensor."""
    t = decoder.t
    correction = t.vector(correction_bias, routing.experts) if correction_bias else None
    return t.route(t.linear(x, name, routing.experts, bias=bias), routing, correction)


def routed_experts(
    decoder: Decoder,
    x: Value,
    route: Value,
    name: str,
    count: int,
    width: int,
    projections: Projections = GATED,
    *,
    bias: bool = False,
) -> Value:
    """The weighted sum of the chosen experts' MLPs, which are `name`.experts.N."""
    t, (gate, up, down) = decoder.t, projections

    def project(x: Value, part: str, shape: tuple[int, int]) -> Value:
        return t.experts(x, route, f"{name}.experts.*.{part}", count, shape, bias)

    if gate:
        active = decoder.glu(project(x, gate, (width, x.width)), project(x, up, (width, x.width)))
    else:
        active = t.activate(project(x, up, (width, x.width)), decoder.activation)
    return t.combine_experts(project(active, down, (x.width, width)), route)


def moe_with_gated_shared_expert(decoder: Decoder, x: Value, name: str, routing: Routing) -> Value:
    """Qwen's: routed experts, plus one for every token, which a sigmoid gate weights."""
    t, config = decoder.t, decoder.config
    # Linears that read the same value run as one stage if they are traced together.
    logits = t.linear(x, f"{name}.gate", routing.experts)
    gate = t.linear(x, f"{name}.shared_expert_gate", 1)
    route, gate = t.route(logits, routing), t.activate(gate, "sigmoid")
    width = config.size("moe_intermediate_size")
    routed = routed_experts(decoder, x, route, name, routing.experts, width)
    shared = decoder.mlp(x, f"{name}.shared_expert", config.size("shared_expert_intermediate_size"))
    return t.add(routed, t.multiply(shared, gate))


def is_sparse_layer(config: Config, index: int) -> bool:
    """By Qwen's `mlp_only_layers` and `decoder_sparse_step`."""
    dense = config.get("mlp_only_layers", [])
    if not isinstance(dense, list):
        raise config.refuse("mlp_only_layers", "it must be a list of layers")
    return index not in dense and (index + 1) % config.size("decoder_sparse_step", 1) == 0


def read_groups(config: Config, experts: int, top_k: int, group_top_k: int) -> tuple[int, int]:
    """`Routing.groups` and `top_groups`, from `n_group` and `topk_group`."""
    groups = config.size("n_group", 1)
    if experts % groups or experts // groups < group_top_k:
        raise config.refuse("n_group", f"it must divide the {experts} experts into equal groups")
    top_groups = config.size("topk_group", 1, most=groups)
    if top_groups * experts // groups < top_k:
        raise config.refuse("topk_group", f"the chosen groups must hold at least {top_k} experts")
    return groups, top_groups
